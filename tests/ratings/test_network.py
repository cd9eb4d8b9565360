"""What only the trained models promise: no input holds its answer, and workers change only the speed."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from gpan.catalog.models import configure
from gpan.core.distributed_context import DistributedContext
from gpan.models.rating.network import GAT
from gpan.tasks.demos import generated_ratings
from gpan.tasks.ratings.log import RatingLog
from gpan.training.checkpoint import Checkpoint
from gpan.training.trainer import build_model, fit
from tests.ddp import on_workers
from tests.ratings.toys import log_of, settings, table, trained
from tests.toys import loss_of

SAMPLED = {"train__sample_above": 0, "train__neighbours": 5}
VARIANTS = {
    "default": settings("gat", model__dropout=0),
    "sampled": settings("gat", model__dropout=0, model__update="attention", **SAMPLED),
    "paper": settings("gat", "paper", model__dropout=0, **SAMPLED),
    "gcn, in turns": settings("gcn", model__dropout=0, model__update="static", train__batch_size=5000),
    "mf": settings("mf"),
}


@pytest.mark.parametrize("sampled", [{}, SAMPLED])
def test_a_training_prediction_does_not_depend_on_its_own_rating(sampled):
    """The loss is then (prediction - rating)^2 plus a constant, whose second derivative is exactly 2."""
    model, data, _ = trained(settings("gat", train__l2=0, **sampled))
    model.standardize = lambda rating: rating - 3.5  # the global mean and deviation do see every rating

    def loss(example, rating):
        train = replace(data.train, rating=data.train.rating.index_fill(0, example, rating))
        model.fit_statistics(train)
        return (loss_of(model, train, example, slice(0, 1)) / model.spread**2).item()

    for example in torch.arange(0, len(data.train), 97).split(1):
        assert loss(example, 1) - 2 * loss(example, 3) + loss(example, 5) == pytest.approx(2 * 2**2, abs=1e-4)


def test_shuffled_ratings_teach_nothing():
    rows = generated_ratings()
    shuffled = rows.with_columns(rating=np.random.default_rng(0).permutation(rows.ratings))
    model, data, history = trained(configure("gat", {"train.epochs": 4}), RatingLog.of("noise", shuffled))
    assert model.evaluate(data.test).metrics["auc"] == pytest.approx(0.5, abs=0.03)
    assert history.epochs[-1].metrics["train/loss"] > 0.95 * rows.ratings.var()


def test_a_sampled_step_touches_only_its_batch_and_a_bounded_neighbourhood():
    config = settings("gat", **SAMPLED)
    data = RatingLog.of("demo", generated_ratings()).split(config)
    model, aggregated = build_model(GAT, config, data.sizes), []
    model.fit_statistics(data.train)
    for layer in model.layers:
        layer.register_forward_pre_hook(lambda _, inputs: aggregated.append(len(inputs[1].edges.source)))
    loss_of(model, data.train, torch.tensor([5, 900, 7000, 20000]), slice(0, 2))
    assert len(model.ids.taken[0]) <= 2 * 4
    assert aggregated[1] <= 2 * 2 * 5 and aggregated[0] <= 2 * 2 * (1 + 5) * 2


@pytest.mark.parametrize("preset", [None, "paper"])
@pytest.mark.parametrize(
    "change",
    [
        {"model__update": "static"},
        {"model__update": "attention"},
        {"model__layers": 1},
        {"model__dropout": 0.6},
        {"train__l2": 0},
        {"train__lr_decay": 1},
        {"train__precision": "bf16"},
    ],
)
def test_each_studied_setting_acts_and_f1_is_known_by_epoch(preset, change):
    usual, changed = (trained(settings("gat", preset, **c))[2] for c in ({}, change))
    assert changed.epochs[-1].metrics["val/rmse"] != usual.epochs[-1].metrics["val/rmse"]
    assert changed.epochs[-1].metrics["val/rmse"] == pytest.approx(
        usual.epochs[-1].metrics["val/rmse"], rel=0.2
    )
    assert all(0 < epoch.metrics["val/f1"] <= 1 for epoch in changed.epochs)


@pytest.mark.parametrize("variant", ["sampled", "mf"])
def test_a_resumed_run_ends_where_an_unbroken_one_does(variant, tmp_path):
    config = VARIANTS[variant]
    unbroken, data, _ = trained(config)
    first, second = (build_model(type(unbroken), config, data.sizes) for _ in range(2))
    next(fit(first, data)).save(tmp_path / "checkpoint")
    list(fit(second, data, resume=Checkpoint.load(tmp_path / "checkpoint")))
    torch.testing.assert_close(second.state_dict(), unbroken.state_dict(), atol=0, rtol=0)


def outcomes(group):
    runs = {name: trained(config, log_of(table()), group) for name, config in VARIANTS.items()}
    return {
        name: (model.state_dict(), history.best.metrics["val/rmse"])
        for name, (model, _, history) in runs.items()
    }


def test_two_workers_end_where_one_does(tmp_path):
    alone = outcomes(DistributedContext())
    for result in on_workers(outcomes, 2, tmp_path):
        torch.testing.assert_close(result, alone, atol=1e-4, rtol=1e-3)
