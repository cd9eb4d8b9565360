"""The arguments that only a search has."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpan.core.config import Value
from gpan.core.errors import InputError
from gpan.workflows.request import parse_duration

MAX_TRIALS = 10_000
DEFAULT_NETWORKS, MAX_NETWORKS = 3, 8


@dataclass(frozen=True)
class SearchOptions:
    """The arguments that only `tune` has."""

    trials: int | None = None
    time_budget: str | float | None = None
    space: str | Path | Mapping[str, Any] | None = None
    parallel: int | None = None
    networks: int | None = None
    any_model: bool = False
    """Whether no model was named, so that other kinds of network may be tried."""
    suggestions: Sequence[Mapping[str, Value]] = ()
    """Settings to try before any are sampled. A retraining passes the best of its last search."""

    def __post_init__(self) -> None:
        for flag, value in (("--trials", self.trials), ("--parallel", self.parallel)):
            if value is not None and not 1 <= value <= MAX_TRIALS:
                raise InputError(f"{flag} must be from 1 to {MAX_TRIALS:,}, not {value}.")
        if self.networks is not None and not 1 <= self.networks <= MAX_NETWORKS:
            raise InputError(f"--networks must be from 1 to {MAX_NETWORKS}, not {self.networks}.")

    def seconds(self) -> float:
        """The time budget in seconds; infinite if there is none."""
        return math.inf if self.time_budget is None else parse_duration(self.time_budget, "--time-budget")
