"""A search's trials. They are its only state, so a search that resumes has nothing else to restore."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpan.catalog.models import model_class
from gpan.core.config import RunConfig, Value
from gpan.core.task import Task
from gpan.training.checkpoint import History
from gpan.training.trainer import of_network
from gpan.workflows.tune.cost import relative_cost
from gpan.workflows.tune.space import Space, contains, size_of

RUNNING, FINISHED, PRUNED, FAILED = "running", "finished", "pruned", "failed"
COST_PENALTY = 0.25
"""What a model must gain to be worth twice the time, as a share of the task's margin."""


@dataclass(frozen=True)
class Kind:
    """A kind of model in a search: the config that it starts from, and its space."""

    base: RunConfig
    space: Space

    @property
    def start(self) -> dict[str, Value]:
        return {key: self.base.flat()[key] for key in self.space}

    @property
    def distinct_configs(self) -> float:
        """How many there are to try, the start included."""
        is_outside = any(not contains(self.space[key], value) for key, value in self.start.items())
        return size_of(self.space) + is_outside

    def with_start(self, settings: Mapping[str, Value]) -> dict[str, Value]:
        """A trial's params: those of `settings` that lie in the space, and for the other keys the start's."""
        searched = settings.keys() & self.space.keys()
        return self.start | {
            key: settings[key] for key in searched if contains(self.space[key], settings[key])
        }


@dataclass
class Trial:
    """One set of hyper-parameters, and how its training went."""

    number: int
    kind: Kind
    params: dict[str, Value]
    seed: int
    outcome: str = RUNNING
    history: History | None = None
    error: str = ""
    is_outdated: bool = False
    """Whether an earlier release trained it, without today's ranker. Its figures then decide nothing."""

    @property
    def name(self) -> str:
        return f"trial-{self.number}"

    @property
    def config(self) -> RunConfig:
        """The config that it trains."""
        config = self.kind.base.override(self.params | {"seed": self.seed})
        cheaper = model_class(config.qualified_name).trial_overrides
        return config.override({key: value for key, value in cheaper.items() if key in config.flat()})

    @property
    def planned_epochs(self) -> int:
        return int(self.params.get("train.epochs", self.kind.base.train.epochs))

    @property
    def cost(self) -> float:
        """Of all its epochs, where the start of its kind costs 1."""
        return relative_cost(self.params, self.kind.start)


@dataclass
class Trials:
    """The state of a search: its kinds of model, of which the first is the start's, and the trials so far."""

    kinds: Sequence[Kind]
    metric: str
    sign: int
    """1 if more of the metric is better, -1 if less is."""
    may_be_combined: bool = False
    """Each then has a seed of its own, since with the same one their networks would err alike."""
    all: list[Trial] = field(default_factory=list)

    @property
    def task(self) -> Task[Any, Any]:
        return model_class(self.kinds[0].base.qualified_name).task

    @property
    def searched(self) -> list[str]:
        """The keys in which trials may differ."""
        keys = dict.fromkeys(key for kind in self.kinds for key in kind.space)
        return ["model"] * (len(self.kinds) > 1) + list(keys)

    @property
    def spent(self) -> float:
        """What they cost in all, in trainings. One that has ended counts by the epochs that it ran."""

        def share(trial: Trial) -> float:
            epochs = len(trial.history.epochs) if trial.history else 0
            return 1 if trial.outcome == RUNNING else epochs / trial.planned_epochs

        return sum(trial.cost * share(trial) for trial in self.all)

    def add(self, kind: Kind, params: dict[str, Value]) -> Trial:
        number = max((trial.number for trial in self.all), default=-1) + 1
        trial = Trial(number, kind, params, (kind.base.seed + number * self.may_be_combined) % 2**32)
        self.all.append(trial)
        return trial

    def value(self, trial: Trial) -> float | None:
        """The objective at its best epoch: with the ranker if it has finished, and else without."""
        return trial.history.best.metrics[self.metric] if trial.history else None

    def curve(self, trial: Trial) -> list[float]:
        """The objective after each epoch, by the network alone."""
        epochs = trial.history.epochs if trial.history else ()
        return [epoch.metrics.get(of_network(self.metric), epoch.metrics[self.metric]) for epoch in epochs]

    def merit(self, value: float, cost: float) -> float:
        """A figure of the objective, where more is better, less a penalty for the cost of its model."""
        return self.sign * value - COST_PENALTY * self.task.margin * abs(value) * math.log2(cost)

    def merits(self) -> dict[int, float]:
        """Those of the trials that can win, by their numbers."""
        return {
            trial.number: self.merit(trial.history.best.metrics[self.metric], trial.cost)
            for trial in self.all
            if trial.history and trial.outcome == FINISHED and not trial.is_outdated
        }

    def contenders(self) -> list[Trial]:
        """The trials that can win, best first. Of two that are as good, the cheaper comes first."""
        merits = self.merits()
        return sorted((t for t in self.all if t.number in merits), key=lambda t: -merits[t.number])

    def epochs_to_refit(self, trial: Trial) -> int:
        """Its last epoch that is within half the task's margin of its best.

        An early epoch often leads by chance, and a refit of that length would be undertrained.
        """
        curve = [self.sign * value for value in self.curve(trial)]
        bar = max(curve) - self.task.margin / 2 * abs(max(curve))
        return max(number for number, value in enumerate(curve, 1) if value >= bar)

    def ranked(self) -> list[Trial]:
        """Finished trials first, each group from best to worst, the earlier trial winning a tie."""

        def order(trial: Trial) -> tuple[bool, bool, bool, float]:
            value = self.sign * (self.value(trial) or 0)
            return trial.outcome != FINISHED, trial.outcome == FAILED, not trial.history, -value

        return sorted(self.all, key=order)

    def row(self, trial: Trial) -> dict[str, Any]:
        """The trial's row of the leaderboard."""
        epochs = trial.history.epochs if trial.history else ()
        settings = trial.kind.base.flat() | trial.params
        return {
            "trial": trial.number,
            "outcome": trial.outcome,
            self.metric: self.value(trial),
            **{key: settings.get(key) for key in self.searched},
            "epochs": len(epochs),
            "seconds": sum(epoch.seconds + epoch.validation_seconds for epoch in epochs),
            "error": trial.error,
        }
