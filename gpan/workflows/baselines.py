"""A model's metrics on a dataset, and those of the no-training baselines on the same split."""

from collections.abc import Iterable, Mapping
from typing import Any

from gpan.catalog.models import configure, model_class
from gpan.core.dataset import Dataset
from gpan.core.metrics import Metrics
from gpan.core.model import Model
from gpan.core.task import Task
from gpan.core.trainer import build_model, fit


def measure(model: Model[Any], data: Dataset[Any], parts: Iterable[str] = ("test",)) -> Metrics:
    present = {name: part for name in parts if (part := getattr(data, name))}
    return {
        f"{name}/{k}": v for name, part in present.items() for k, v in model.evaluate(part).metrics.items()
    }


def fit_baseline(name: str, data: Dataset[Any]) -> tuple[Model[Any], Metrics]:
    """A no-training model with its default settings, and its validation metrics."""
    model = build_model(model_class(name), configure(name), data.sizes)
    *_, last = fit(model, data)
    return model.eval(), last.history.best.metrics


def baseline(name: str, data: Dataset[Any]) -> Metrics:
    model, validated = fit_baseline(name, data)
    return validated | measure(model, data)


def baselines(task: Task[Any, Any], data: Dataset[Any]) -> dict[str, Metrics]:
    return {name: baseline(name, data) for name in task.baselines}


def flat_baselines(rivals: Mapping[str, Metrics]) -> Metrics:
    return {f"baseline/{name}/{k}": v for name, metrics in rivals.items() for k, v in metrics.items()}
