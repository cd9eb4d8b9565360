"""A model's figures, and those of the no-training baselines on the same split."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from gpan.catalog.data import Data, load
from gpan.catalog.models import model_kind
from gpan.core.config import Value
from gpan.core.contracts import Metrics, Model, Source, Task
from gpan.core.dataset import Dataset
from gpan.core.errors import InputError
from gpan.core.group import Group
from gpan.core.holdout import unseen
from gpan.core.trainer import build, fit
from gpan.ops.progress import Progress
from gpan.ops.references import load_recommender
from gpan.ops.resources import free_cores


@dataclass(frozen=True)
class Result:
    """What `train`, `tune` and `evaluate` return, and print with --json."""

    run_id: str
    config: dict[str, Value]
    metrics: Metrics
    baselines: dict[str, Metrics]
    seconds: float
    model: str
    """Where the saved model is; `gpan.load` takes it."""
    model_uri: str | None = None
    """Its `runs:/` address in MLflow."""
    name: str | None = None
    examples_per_second: float | None = None
    trials: list[dict[str, Any]] = field(default_factory=list)
    """A search's leaderboard, best first."""
    winner: str | None = None
    """Where a search's best config is, as a file that --config takes."""


@torch.no_grad()
def measure(model: Model[Any], data: Dataset[Any], parts: Iterable[str] = ("test",)) -> Metrics:
    present = {name: part for name in parts if (part := getattr(data, name))}
    return {
        f"{name}/{k}": v for name, part in present.items() for k, v in model.evaluate(part, Group()).items()
    }


def fit_baseline(name: str, data: Dataset[Any]) -> tuple[Model[Any], Metrics]:
    """A no-training model with its default settings, and its validation metrics."""
    kind = model_kind(name)
    model = build(kind, kind.defaults, data.sizes)
    *_, last = fit(model, data)
    return model.eval(), last.history.best.metrics


def baseline(name: str, data: Dataset[Any]) -> Metrics:
    model, validated = fit_baseline(name, data)
    return validated | measure(model, data)


def baselines(task: Task, data: Dataset[Any]) -> dict[str, Metrics]:
    return {name: baseline(name, data) for name in task.baselines}


def flat_baselines(rivals: Mapping[str, Metrics]) -> Metrics:
    return {f"baseline/{name}/{k}": v for name, metrics in rivals.items() for k, v in metrics.items()}


def evaluate(ref: str, data: Data, test: Data | None, columns: str | None, progress: Progress) -> Result:
    """Test a saved model on `data`, prepared with the model's own settings."""
    started = time.perf_counter()
    saved = load_recommender(ref)
    config = saved.model.config
    cut = saved.trained_on.get("cut") if test is None else None
    source: Source = (log := load(data, config, test=test, columns=columns, keep_times=bool(cut)))
    if cut:  # a retrained model has learned from most of the usual test part
        source = held = unseen(log, cut["count"], None, saved.trained_on)
        if not held.cut.examples:
            raise InputError("The data has no event later than those the model trained on. Give newer data.")
    own, known = source.split(config), source.split(config, saved.vocabularies)
    if not known.test:
        raise InputError(f"{own.report.source} has no test part. Give one with --test FILE.")
    progress.data(own.report)
    same = own.report.fingerprint == saved.trained_on["fingerprint"]
    if not (same or cut):
        progress.say(
            f"The model was trained on other data ({saved.trained_on['source']}). "
            "Its figures hold only if it has not seen these test events."
        )
    torch.set_num_threads(free_cores())
    metrics = measure(saved.model, known, ("val", "test") if same else ("test",))
    rivals = baselines(saved.model.task, own)
    return Result(
        saved.trained_on["run_id"], config.flat(), metrics, rivals, time.perf_counter() - started, ref
    )
