"""The arguments that only a search has."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpan.core.config import Value
from gpan.core.errors import InputError
from gpan.workflows.request import parse_duration

DEFAULT_TRIALS, MAX_TRIALS = 24, 10_000
DEFAULT_TRIALS_BEFORE_FORMAT_3 = 12


@dataclass(frozen=True)
class SearchOptions:
    """The arguments that only `tune` has."""

    trials: int | None = None
    time_budget: str | float | None = None
    space: str | Path | Mapping[str, Any] | None = None
    parallel: int | None = None
    suggestions: Sequence[Mapping[str, Value]] = ()
    """Settings to try before any are sampled. A retraining passes the best of its last search."""

    def __post_init__(self) -> None:
        for flag, value in (("--trials", self.trials), ("--parallel", self.parallel)):
            if value is not None and not 1 <= value <= MAX_TRIALS:
                raise InputError(f"{flag} must be from 1 to {MAX_TRIALS:,}, not {value}.")

    def count(self, distinct_configs: float, *, has_verdict: bool) -> int:
        """How many trials to run. A search from before verdicts keeps the default that it began with."""
        default = DEFAULT_TRIALS if has_verdict else DEFAULT_TRIALS_BEFORE_FORMAT_3
        return self.trials or int(min(distinct_configs, default if self.time_budget is None else MAX_TRIALS))

    def seconds(self) -> float:
        """The time budget in seconds; infinite if there is none."""
        return math.inf if self.time_budget is None else parse_duration(self.time_budget, "--time-budget")
