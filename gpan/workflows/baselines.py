"""A model's metrics on a dataset, and those of the no-training baselines on the same split."""

from collections.abc import Mapping
from typing import Any

from gpan.catalog.models import configure, in_task, model_class
from gpan.core.dataset import Dataset, Split
from gpan.core.intervals import MIN_UNITS, Gain, PerExampleMetric, paired_gain
from gpan.core.metrics import Metrics, metric_label
from gpan.core.model import Model
from gpan.core.task import Task
from gpan.training.trainer import build_model, fit


def prefixed_metrics(model: Model[Any], examples: Split | None, prefix: str = "test") -> Metrics:
    """The model's metrics under keys such as `test/mrr_at_20`; none without examples."""
    metrics = model.evaluate(examples).metrics if examples else {}
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def fit_baseline(name: str, data: Dataset[Any]) -> tuple[Model[Any], Metrics]:
    """Fit a baseline of `data`'s task with its default settings. Returns it and its val metrics."""
    name = in_task(name, data.report.task)
    model = build_model(model_class(name), configure(name), data.sizes)
    *_, last = fit(model, data)
    return model.eval(), last.history.best.metrics


def evaluate_baseline(name: str, data: Dataset[Any]) -> Metrics:
    """Fit a baseline, and return its validation and test metrics."""
    model, val_metrics = fit_baseline(name, data)
    return val_metrics | prefixed_metrics(model, data.test)


def evaluate_baselines(task: Task[Any, Any], data: Dataset[Any]) -> dict[str, Metrics]:
    return {name: evaluate_baseline(name, data) for name in task.baselines}


def versus_best_baseline(
    metric: str, sign: int, model: PerExampleMetric, baselines: Mapping[str, PerExampleMetric]
) -> dict[str, Any]:
    """Whether a model beat the baseline with the best test figure, as `Result.versus_baseline` has it."""
    name = max(baselines, key=lambda name: sign * baselines[name].metric)
    gain = paired_gain(model, baselines[name], sign)
    scores = format_gain(metric, model, baselines[name], gain)
    enough = model.unit_count >= MIN_UNITS
    if not enough:
        text = (
            f"The test part has {model.unit_count} sessions or users, too few to tell whether the model "
            f"beats its best baseline, {name}."
        )
    elif gain.low > 0:
        text = f"The model beats its best baseline, {name}: test {scores}."
    elif gain.high < 0:
        text = f"The model is worse than its best baseline, {name}: test {scores}."
    else:
        text = f"The model does not clearly beat its best baseline, {name}: test {scores}."
    return {
        "baseline": name,
        "metric": metric,
        "beats": enough and gain.low > 0,
        "gain": gain.value,
        "low": gain.low if enough else None,
        "high": gain.high if enough else None,
        "text": text,
    }


def format_gain(metric: str, model: PerExampleMetric, reference: PerExampleMetric, gain: Gain) -> str:
    return (
        f"{metric_label(metric)} {model.metric:.4f} against {reference.metric:.4f}, "
        f"a gain of {gain.value:+.4f} (95% interval {gain.low:+.4f} to {gain.high:+.4f})"
    )


def flatten_baseline_metrics(baseline_metrics: Mapping[str, Metrics]) -> Metrics:
    """The baselines' metrics under MLflow keys, `baseline/NAME/METRIC`."""
    return {
        f"baseline/{name}/{k}": v for name, metrics in baseline_metrics.items() for k, v in metrics.items()
    }
