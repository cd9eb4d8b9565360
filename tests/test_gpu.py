"""Run with `make test-gpu`. These need only the core's dependencies, and pytest."""

from types import SimpleNamespace

import pytest
import torch

from gpan.catalog.models import configure
from gpan.catalog.names import MODELS, qualified
from gpan.core import index
from gpan.core.distributed_context import DistributedContext
from gpan.ranking import network
from gpan.tasks.demos import generated_ratings
from gpan.tasks.ratings.log import RatingLog
from gpan.tasks.topn.task import TOPN
from gpan.training.checkpoint import Checkpoint
from gpan.training.trainer import fit
from tests.toys import new_model, small, toy_log, trained, with_random_features

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
LOGS = {
    "sessions": toy_log,
    "ratings": lambda: RatingLog.of("toy", generated_ratings(3000, 150, 60)),
    "topn": TOPN.demo,
}
GPU = DistributedContext(device=torch.device("cuda"))


@pytest.mark.parametrize("negatives", [0, 20])
def test_fp32_on_a_gpu_follows_the_cpu(negatives):
    config = small(model__dropout=0, train__negatives=negatives)
    _, data, on_cpu = trained(config)
    *_, last = fit(new_model(config, data), data, GPU)
    assert last.history.best.metrics["train/loss"] == pytest.approx(
        on_cpu.best.metrics["train/loss"], rel=1e-2
    )


@pytest.mark.parametrize(
    ("task", "name"), [(task, name) for task, models in MODELS.items() for name in models]
)
def test_a_model_trained_on_a_gpu_scores_the_same_on_a_cpu(task, name):
    config = configure(qualified(name, task), {"train.epochs": 1})
    if config.train.precision == "auto":  # which would be fp32 for a narrow model
        config = config.override({"train.precision": "bf16"})
    data = LOGS[task]().split(config)
    *_, last = fit(new_model(config, data), data, GPU)
    model = new_model(config, data)
    model.load_state_dict(last.best_weights)
    metric = model.task.metric
    with torch.no_grad():
        on_cpu = model.eval().evaluate(data.val).metrics[metric.removeprefix("val/")]
    assert on_cpu == pytest.approx(last.history.best.metrics[metric], abs=0.02)
    (moved := new_model(config, data)).load_state_dict(last.best_weights)
    on_gpu = moved.eval().to(GPU.device).evaluate(data.val.to(GPU.device), GPU).metrics
    assert on_gpu[metric.removeprefix("val/")] == pytest.approx(on_cpu, abs=0.02)


@pytest.mark.parametrize("name", ["gpan", "sasrec", "topn/sasrec", "topn/gat"])
def test_captured_steps_learn_what_plain_ones_do(name):
    def losses(capture):
        settings = {"train.epochs": 2, "train.min_steps": 60, "model.dropout": 0, "train.precision": "fp32"}
        config = configure(name, settings | {"train.capture": capture})
        data = LOGS["topn" if "/" in name else "sessions"]().split(config)
        *_, last = fit(new_model(config, data), data, GPU)
        return [epoch.metrics["train/loss"] for epoch in last.history.epochs]

    assert losses(True) == pytest.approx(losses(False), rel=1e-3)


def test_a_run_resumes_on_a_gpu(tmp_path):
    config = small(model__dropout=0)
    data = toy_log().split(config)
    run = fit(new_model(config, data), data, GPU)
    next(run).save(tmp_path / "checkpoint")
    (resumed,) = fit(new_model(config, data), data, GPU, resume=Checkpoint.load(tmp_path / "checkpoint"))
    losses = [c.history.epochs[-1].metrics["train/loss"] for c in (resumed, next(run))]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


@pytest.mark.parametrize(
    ("task", "name", "most_exact"),
    [("sessions", "gpan", 10), ("sessions", "gpan", 9999), ("topn", "gat", 9999), ("ratings", "gat", 9999)],
)
def test_item_features_are_fitted_and_scored_on_a_gpu_as_on_a_cpu(task, name, most_exact, monkeypatch):
    monkeypatch.setattr(index, "MIN_VALUES", 16 * most_exact)
    monkeypatch.setattr(network, "ItemIndex", SimpleNamespace(pays_for=lambda _: False))  # a GPU has none
    config = configure(qualified(name, task), {"train.epochs": 1})
    data = with_random_features(LOGS[task]().split(config))
    list(fit(model := new_model(config, data), data, GPU))
    on_gpu = model.evaluate(data.test.to(GPU.device), GPU).metrics
    assert "content" in (model.ranker if task == "ratings" else model).ranker.value.groups
    assert model.cpu().evaluate(data.test).metrics == pytest.approx(on_gpu, abs=0.02)
