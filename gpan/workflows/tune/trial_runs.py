"""Decides what a search runs next on Ray Tune, and takes in the results."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpan.catalog.models import model_class
from gpan.core.config import DataConfig, Value
from gpan.core.errors import InputError
from gpan.core.metrics import metric_label
from gpan.distributed.checkpoint_store import CheckpointStore
from gpan.distributed.trials import EpochReport, TrialSpec
from gpan.training.progress import Progress
from gpan.workflows.tune.combination import shortlist
from gpan.workflows.tune.sampling import openers, propose, should_prune
from gpan.workflows.tune.trial_records import TrialRecords
from gpan.workflows.tune.trials import FAILED, FINISHED, PRUNED, RUNNING, Trial, Trials

MIN_AT_A_TIME, MIN_WAVES = 4, 3


@dataclass(frozen=True)
class Budget:
    """How far a search goes. No trial starts after `count`, the `deadline`, or the cost of `trainings`."""

    count: int
    deadline: float = math.inf
    trainings: float = math.inf
    networks: int = 1
    """The most that are combined afterwards."""

    def at_a_time(self, room: int) -> int:
        """How many trials to run at once. With all at once, no proposal could learn from a result."""
        return min(room, max(MIN_AT_A_TIME, self.count // MIN_WAVES))


class TrialRuns:
    """The TrialSource of a search."""

    def __init__(
        self,
        records: TrialRecords,
        trials: Trials,
        datasets: Sequence[DataConfig],
        suggestions: Sequence[Mapping[str, Value]],
        budget: Budget,
        storage: CheckpointStore,
        progress: Progress,
    ) -> None:
        self._records = records
        self._trials = trials
        self._datasets = datasets
        self._suggestions = suggestions
        self._budget = budget
        self._storage = storage
        self._progress = progress
        if not trials.all:
            propose(trials)
        self._waiting = [trial for trial in trials.all if self._must_run(trial)]
        for trial in self._waiting:
            trial.outcome = RUNNING
        self._running: dict[str, Trial] = {}
        self._with_checkpoints: list[Trial] = []

    def has_work(self) -> bool:
        return bool(self._waiting) or self._may_propose()

    def next_trial(self) -> TrialSpec | None:
        while self.has_work():
            trial = self._waiting.pop(0) if self._waiting else propose(self._trials, self._suggestions)
            trial.error = ""
            trial.is_outdated = False
            self._running[trial.name] = trial
            self._records.begin(trial)
            self._show_progress()
            try:
                config = trial.config
            except InputError as error:  # values that are valid alone, but not together
                self._end(trial, FAILED, str(error))
                continue
            dataset = self._datasets.index(config.data)
            return TrialSpec(trial.name, model_class(config.qualified_name), config, dataset)
        return None

    def on_epoch(self, spec: TrialSpec, report: EpochReport) -> bool:
        trial = self._running[spec.name]
        trial.history = report.history
        self._records.log_epochs(trial)
        if report.history.finished:
            self._end(trial, FINISHED)
        elif should_prune(self._trials, trial) or self._is_out_of_time(trial):
            self._end(trial, PRUNED)
        self._show_progress()
        return spec.name in self._running

    def on_failure(self, spec: TrialSpec, error: str) -> None:
        self._end(self._running[spec.name], FAILED, error)
        self._show_progress()

    def _must_run(self, trial: Trial) -> bool:
        """Whether a stored trial runs again, or goes on."""
        trials = self._trials
        if trial.outcome == FAILED:  # the cause may be fixed by now
            return trial.number == 0 or trials.ranked()[0].outcome != FINISHED
        if trial.outcome == FINISHED and trial.is_outdated:
            return trial.number == 0 or (trial is trials.ranked()[0] and not trials.contenders())
        return trial.outcome == RUNNING

    def _may_propose(self) -> bool:
        trials, budget = self._trials, self._budget
        if len(trials.all) >= budget.count or time.monotonic() > budget.deadline:
            return False
        if budget.trainings == math.inf:
            return True
        # With so few trials, none may be spent around a start that another opener is about to beat.
        first = openers(trials, self._suggestions)
        begun = [trial for trial in trials.all if (trial.kind, trial.params) in first]
        if any(opener not in [(trial.kind, trial.params) for trial in begun] for opener in first):
            return True
        is_undecided = len(begun) > 1 and any(trial.outcome == RUNNING for trial in begun)
        return trials.spent < budget.trainings and not is_undecided

    def _is_out_of_time(self, trial: Trial) -> bool:
        """Whether the time budget stops this trial. The earliest that can finish always does."""
        able = (t for t in self._trials.all if t.outcome in (RUNNING, FINISHED))
        return time.monotonic() > self._budget.deadline and trial is not next(able)

    def _end(self, trial: Trial, outcome: str, error: str = "") -> None:
        del self._running[trial.name]
        trial.outcome = outcome
        trial.error = error
        ended = [*self._with_checkpoints, trial]
        self._with_checkpoints = shortlist(self._trials, self._budget.networks)
        spare = [self._storage.child(own.name) for own in ended if own not in self._with_checkpoints]
        self._records.end(trial, lambda: list(map(CheckpointStore.try_clear, spare)))
        shown = {"model": trial.kind.base.name} if len(self._trials.kinds) > 1 else {}
        settings = " ".join(
            f"{k}={v:.3g}" if type(v) is float else f"{k}={v}" for k, v in (shown | trial.params).items()
        )
        result = error or f"{metric_label(self._trials.metric)} {self._trials.value(trial):.4f}"
        self._progress.message(f"Trial {trial.number} {outcome}: {result}  ({settings})")

    def _show_progress(self) -> None:
        trials, budget = self._trials, self._budget
        done = sum(trial.outcome != RUNNING for trial in trials.all)
        affordable = len(trials.all) + max(0.0, budget.trainings - trials.spent)
        self._progress.advance("Trials", done, math.ceil(min(budget.count, affordable)))
