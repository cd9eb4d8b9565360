"""Graph-attention recommenders: `gpan.train`, `gpan.tune`, `gpan.study` and `gpan.load`.

Each imports what it needs when it is called, so that importing gpan costs nothing.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gpan.core.errors import InputError, TrainingError

if TYPE_CHECKING:
    from collections.abc import Sequence
    from pathlib import Path

    from gpan.catalog.data import Data
    from gpan.ops.evaluate import Result
    from gpan.ops.study import StudyResult
    from gpan.recommender import Recommender

__version__ = "0.3.0"
__all__ = ["InputError", "TrainingError", "load", "study", "train", "tune"]


def load(ref: str | Path) -> Recommender:
    """Open a saved folder, the model of an MLflow run id, or `models:/NAME@champion`."""
    from gpan.ops.references import load_recommender

    return load_recommender(ref)


def train(model: str, data: Data = "demo", **options: Any) -> Result:
    """`gpan train`. `data` is a name, a path or a DataFrame; `overrides={KEY: VALUE}` is --set.

    The other options are named as the flags are: test, columns, config, preset, seed, metric, workers,
    cpus, gpus, name, out, storage.
    """
    from gpan.ops import train as ops
    from gpan.ops.progress import Progress
    from gpan.ops.request import Request

    return ops.train(Request(model, data, **options), Progress())


def tune(
    model: str,
    data: Data = "demo",
    *,
    trials: int | None = None,
    time_budget: str | float | None = None,
    space: str | Path | None = None,
    parallel: int | None = None,
    **options: Any,
) -> Result:
    """`gpan tune`. It also takes the options of `train`."""
    from gpan.ops import tune as ops
    from gpan.ops.progress import Progress
    from gpan.ops.request import Request, Search

    return ops.tune(Request(model, data, **options), Search(trials, time_budget, space, parallel), Progress())


def study(
    study: str,
    data: Data = "demo",
    *,
    task: str | None = None,
    seeds: int = 1,
    only: Sequence[str] | None = None,
    parallel: int | None = None,
    **options: Any,
) -> StudyResult:
    """`gpan study`. It also takes the options of `train`."""
    from gpan.ops import study as ops
    from gpan.ops.progress import Progress
    from gpan.ops.request import Request

    chosen = ops.choose(study, task, data, options.get("columns"))
    scope = ops.Scope(seeds, only.split(",") if isinstance(only, str) else only, parallel)
    return ops.study(chosen, Request(chosen.model, data, **options), scope, Progress())
