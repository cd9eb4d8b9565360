"""A search's trials. They are its only state, so a search that resumes has nothing else to restore."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from gpan.core.checkpoint import History
from gpan.core.config import RunConfig, Value
from gpan.core.intervals import PerExampleMetric
from gpan.workflows.tune.cost import relative_cost
from gpan.workflows.tune.space import Space, contains, size_of

RUNNING, FINISHED, PRUNED, FAILED = "running", "finished", "pruned", "failed"


@dataclass(frozen=True)
class Measurement:
    """A trained model's objective on validation, with what its uncertainty is worked out from."""

    value: float
    per_example: PerExampleMetric
    """The objective example by example; for one that has no such form, the task's default objective."""

    def as_json(self) -> str:
        return json.dumps(
            {"value": self.value, "per_example": self.per_example.as_dict()}, separators=(",", ":")
        )

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> Self:
        """The reverse of `as_json`, once parsed."""
        return cls(saved["value"], PerExampleMetric.of(saved["per_example"]))


@dataclass
class Trial:
    """One set of hyper-parameters, and how its training went."""

    number: int
    params: dict[str, Value]
    outcome: str = RUNNING
    """A trial that was only screened is PRUNED."""
    screened: float | None = None
    """The objective after screening."""
    history: History | None = None
    """Of its full run."""
    measurement: Measurement | None = None
    """Of its full run, once that has finished."""
    screen_seconds: float = 0.0
    error: str = ""

    @property
    def name(self) -> str:
        return f"trial-{self.number}"

    @property
    def status(self) -> str:
        """Its outcome as messages and reports spell it."""
        return "screened" if self.outcome == PRUNED and not self.history else self.outcome


@dataclass
class Trials:
    """The state of a search: its base config, its space, its objective and the trials so far."""

    base: RunConfig
    space: Space
    metric: str
    sign: int
    """1 if more of the metric is better, -1 if less is."""
    share: float = 1.0
    """How much of a full training a config gets in the first round."""
    has_verdict: bool = True
    """False for a search begun in format 1 or 2, which ran all trials in full and kept no measurements."""
    prunes: bool = True
    """False for a search begun before format 4, whose first trials' epochs were measured with the ranker."""
    repeats_start: bool = False
    """Whether the start also runs with other seeds, to measure what they change."""
    default: dict[str, Value] | None = None
    """The model's default, as a trial's params."""
    all: list[Trial] = field(default_factory=list)
    seeds: dict[int, Measurement] = field(default_factory=dict)
    """The start's first-round figure with each of a few seeds, by their offset from its own."""

    @property
    def screens(self) -> bool:
        """Whether configs are first screened, so that only the start and the finalists run in full."""
        return self.share < 1

    @property
    def start(self) -> dict[str, Value]:
        return {key: self.base.flat()[key] for key in self.space}

    @property
    def distinct_configs(self) -> float:
        """How many there are to try, the start included."""
        return size_of(self.space) + any(
            not contains(self.space[k], value) for k, value in self.start.items()
        )

    def with_start(self, settings: Mapping[str, Value]) -> dict[str, Value]:
        """A trial's params: those of `settings` that lie in the space, and for the other keys the start's."""
        searched = settings.keys() & self.space.keys()
        return self.start | {
            key: settings[key] for key in searched if contains(self.space[key], settings[key])
        }

    def add(self, params: dict[str, Value]) -> Trial:
        self.all.append(trial := Trial(max((t.number for t in self.all), default=-1) + 1, params))
        return trial

    def cost(self, trial: Trial) -> float:
        return relative_cost(trial.params, self.start)

    def value(self, trial: Trial) -> float | None:
        """The objective at the best epoch of the trial's full run; without one, after screening."""
        return trial.history.best.metrics[self.metric] if trial.history else trial.screened

    def first_round_value(self, trial: Trial) -> float | None:
        """The figure on which the trial compares with all the others."""
        if not self.screens:
            return self.value(trial)
        if trial.number == 0 and 0 in self.seeds:  # the seed that all trials have, so that its luck cancels
            return self.seeds[0].value
        return trial.screened

    def epochs_to_refit(self, trial: Trial, tolerance: float) -> int:
        """The trial's last epoch whose metric is within the relative `tolerance` of its best.

        An early epoch often leads by chance, and a refit of that length would be undertrained.
        """
        assert trial.history
        best = trial.history.best.metrics[self.metric]
        gaps = {e.number: self.sign * (best - e.metrics[self.metric]) for e in trial.history.epochs}
        return max(number for number, gap in gaps.items() if gap <= tolerance * abs(best))

    def ranked(self) -> list[Trial]:
        """Finished trials first, each group from best to worst, the earlier trial winning a tie."""

        def order(trial: Trial) -> tuple[bool, bool, float, int]:
            value = self.value(trial) or 0
            return trial.outcome != FINISHED, trial.outcome == FAILED, -self.sign * value, trial.number

        return sorted(self.all, key=order)

    def row(self, trial: Trial) -> dict[str, Any]:
        """The trial's row of the leaderboard."""
        epochs = trial.history.epochs if trial.history else ()
        screened = {f"screen/{self.metric}": self.first_round_value(trial)} if self.screens else {}
        return {
            "trial": trial.number,
            "outcome": trial.outcome,
            self.metric: self.value(trial),
            **screened,
            **trial.params,
            "epochs": len(epochs),
            "seconds": trial.screen_seconds + sum(e.seconds + e.validation_seconds for e in epochs),
            "error": trial.error,
        }
