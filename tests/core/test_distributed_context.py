"""The number of workers changes speed only."""

from dataclasses import replace

import pytest
import torch

from gpan.catalog.models import configure
from gpan.core.distributed_context import DistributedContext
from gpan.training.trainer import fit
from tests.ddp import on_workers
from tests.toys import SMALL, new_model, toy_log


def outcomes(group):
    found = {}
    cases = ("gru4rec", 20, "adamw"), ("fpmc", 20, "adam"), ("gpan", 0, "adamw"), ("gpan", 20, "adamw")
    for name, negatives, optimizer in cases:  # the first two have two tables
        changes = {"model.dropout": 0, "train.negatives": negatives, "train.batch_size": 101}
        changes["train.optimizer"] = optimizer
        config = configure(name, SMALL | changes | ({"model.layers": 2} if name == "gpan" else {}))
        data = toy_log().split(config)
        model = new_model(config, data).double()  # so that a real difference cannot hide in rounding
        *_, last = fit(model, data, group)
        found[f"{name} {negatives}"] = {"weights": model.state_dict(), "metrics": last.history.best.metrics}
    test = data.test
    for count in (101, 2):
        columns = {
            name: getattr(test, name)[:count] for name in ("prefixes", "targets", "repeated", "session")
        }
        assert len(columns["targets"]) == count
        found[f"{count} examples"] = model.evaluate(replace(test, **columns), group).metrics
    return found


@pytest.mark.parametrize("size", [2, 3])
def test_every_worker_ends_where_a_lone_one_does(tmp_path, size):
    alone = outcomes(DistributedContext())
    for result in on_workers(outcomes, size, tmp_path):
        torch.testing.assert_close(result, alone, rtol=1e-6, atol=1e-7)
