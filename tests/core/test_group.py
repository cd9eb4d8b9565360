"""The number of workers changes speed only."""

import os
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import multiprocessing

from gpan.core.group import Group
from gpan.core.trainer import fit
from tests.toys import new_model, small, toy_log


def outcomes(group):
    found = {}
    for negatives in (0, 20):
        config = small(model__dropout=0, model__layers=2, train__negatives=negatives, train__batch_size=101)
        data = toy_log().split(config)
        model = new_model(config, data).double()  # so that a real difference cannot hide in rounding
        model.scorer = as_fp32(model.scorer)
        *_, last = fit(model, data, group)
        found[negatives] = {"weights": model.state_dict(), "metrics": last.history.best.metrics}
    test = data.test
    for count in (101, 2):
        columns = {
            name: getattr(test, name)[:count] for name in ("prefixes", "targets", "repeated", "session")
        }
        assert len(columns["targets"]) == count
        found[f"{count} examples"] = model.evaluate(replace(test, **columns), group)
    return found


def as_fp32(scorer):
    return lambda: lambda queries: (piece.float() for piece in scorer()(queries))


def work(rank, size, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=size)
    torch.save(outcomes(Group(rank, size)), folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.parametrize("size", [2, 3])
def test_every_worker_ends_where_a_lone_one_does(tmp_path, size):
    multiprocessing.spawn(work, (size, tmp_path), nprocs=size)
    alone = outcomes(Group())
    for rank in range(size):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), alone, rtol=1e-6, atol=1e-7)
