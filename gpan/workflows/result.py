"""What `train`, `tune` and `evaluate` return."""

from dataclasses import dataclass, field
from typing import Any

from gpan.catalog.models import task_of
from gpan.core.config import Value
from gpan.core.metrics import Metrics, metric_label


@dataclass(frozen=True, repr=False)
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
    members: list[dict[str, Any]] = field(default_factory=list)
    """The networks that a search tried under one ranker, each with its `gain` and whether it was `kept`."""
    winner: str | None = None
    """Where a search's best config is, as a file that --config takes."""
    figures: str | None = None
    """A sentence on which model the metrics belong to: the saved one, or the one before the update."""
    update: dict[str, Any] | None = None
    """How the saved model was brought up to the end of the log, if it was."""
    versus_baseline: dict[str, Any] | None = None
    """Whether the model `beats` its best `baseline` on the test part's `metric`: the `gain`, its interval
    from `low` to `high`, and a `text`."""
    live: dict[str, Any] | None = None
    """Where sessions have times: the test figures of the `frozen` model, of the `live` one, which counts
    events every `delay_seconds`, and of `trending`, on so many `examples`; `frozen_loses`, and a `text`."""
    verdict: dict[str, Any] | None = None
    """What a search found: `improved`, the `gain` from `low` to `high`, the winning `trial`, and a `text`."""
    report: str | None = None
    """Where a search's report is."""
    compare: str | None = None
    """The address of MLflow's comparison of a search's trials."""
    rules: dict[str, Any] | None = None
    """From `evaluate` with rules: the metrics of the lists `without` and `with` them, and a `text`."""

    def __repr__(self) -> str:
        headline = task_of(self.config).headline[:2]
        keys = [
            key
            for split in ("test", "val")
            for name in headline
            if (key := f"{split}/{name}") in self.metrics
        ]
        scores = "".join(f", {metric_label(key)} {self.metrics[key]:.4f}" for key in keys[:2])
        found = ("no clear gain, ", "improved, ")[self.verdict["improved"]] if self.verdict else ""
        return f"<Result {self.config['model']}, {found}run {self.run_id}{scores}>"
