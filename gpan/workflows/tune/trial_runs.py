"""Decides what a search runs next on Ray Tune, and takes in the results."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpan.catalog.models import model_class
from gpan.core.config import DataConfig, Value
from gpan.core.dataset import Dataset
from gpan.core.errors import InputError
from gpan.core.metrics import metric_label
from gpan.core.progress import Progress
from gpan.core.task import Evaluation
from gpan.distributed.checkpoint_store import CheckpointStore
from gpan.distributed.trial_actor import EpochReport, TrialSpec
from gpan.workflows.tune.sampling import propose, should_prune
from gpan.workflows.tune.screening import FINALIST_COST, MIN_FINALISTS, finalists, screening_spec
from gpan.workflows.tune.trial_records import FULL, SCREEN, TrialRecords, seed_name
from gpan.workflows.tune.trials import FAILED, FINISHED, PRUNED, RUNNING, Measurement, Trial, Trials

SEEDS = 3
MIN_AT_A_TIME, MIN_WAVES = 4, 3


@dataclass(frozen=True)
class Budget:
    """How far a search goes: to `count` configs, and with nothing started after the `deadline`."""

    count: int
    deadline: float

    def at_a_time(self, room: int) -> int:
        """How many trials to run at once. With all at once, no proposal could learn from a result."""
        return min(room, max(MIN_AT_A_TIME, self.count // MIN_WAVES))


class TrialRuns:
    """The TrialSource of a search: the start in full, its other seeds, the configs, then the finalists."""

    def __init__(
        self,
        records: TrialRecords,
        trials: Trials,
        datasets: Mapping[DataConfig, Dataset[Any]],
        suggestions: Sequence[Mapping[str, Value]],
        budget: Budget,
        storage: CheckpointStore,
        progress: Progress,
    ) -> None:
        self._records, self._trials, self._datasets = records, trials, datasets
        self._suggestions, self._budget, self._storage = suggestions, budget, storage
        self._progress, self._model = progress, model_class(trials.base.qualified_name)
        has_winner = any(trial.outcome == FINISHED for trial in trials.all)
        for trial in trials.all[:1] if has_winner else trials.all:  # retry: the cause may be fixed by now
            if trial.outcome == FAILED:
                trial.outcome, trial.error = RUNNING, ""
        if not trials.all:
            propose(trials)
        self._unfinished = [trial for trial in trials.all if trial.outcome == RUNNING]
        self._running: dict[str, Trial | int] = {}
        """By the name of its TrialSpec: a trial, or the offset of one of the start's seeds."""
        self._note_own_seed()
        wanted = range(not trials.screens, SEEDS) if trials.repeats_start and budget.count > 1 else ()
        self._seeds = [offset for offset in wanted if offset not in trials.seeds]
        self._begun_in_full: set[int] = set()
        self._first_proposal: float | None = None

    def has_work(self) -> bool:
        return bool(self._unfinished or self._seeds or self._may_propose() or self._waiting_finalists())

    def next_trial(self) -> TrialSpec | None:
        while (job := self._next_job()) is not None:
            name, settings, stage = self._begin_seed(job) if isinstance(job, int) else self._begin(job)
            self._running[name] = job
            self._show_progress()
            try:
                return self._spec(name, settings, stage, measured=stage == FULL or isinstance(job, int))
            except InputError as error:  # values that are valid alone, but not together
                self._end(name, FAILED, str(error))
        return None

    def on_epoch(self, spec: TrialSpec, report: EpochReport) -> bool:
        trial, history = self._running[spec.name], report.history
        measurement = self._measure(report.evaluation) if report.evaluation else None
        if isinstance(trial, int):
            if measurement:
                self._trials.seeds[trial] = measurement
                self._end(spec.name, FINISHED)
        elif spec.screen:
            trial.screened = history.best.metrics[self._trials.metric]
            trial.screen_seconds = sum(epoch.seconds + epoch.validation_seconds for epoch in history.epochs)
            self._records.log_screening(trial, history.best.metrics)
            self._end(spec.name, PRUNED)
        else:
            trial.history, trial.measurement = history, measurement
            self._records.log_epochs(trial)
            if history.finished:
                self._end(spec.name, FINISHED)
            elif should_prune(self._trials, trial) or self._is_out_of_time(trial):
                self._end(spec.name, PRUNED)
        self._show_progress()
        return spec.name in self._running

    def on_failure(self, spec: TrialSpec, error: str) -> None:
        self._end(spec.name, FAILED, error)
        self._show_progress()

    def _next_job(self) -> Trial | int | None:
        if self._unfinished:
            return self._unfinished.pop(0)
        if time.monotonic() > self._budget.deadline:
            return None
        if self._seeds:
            return self._seeds.pop(0)
        if self._may_propose():
            self._first_proposal = self._first_proposal or time.monotonic()
            return propose(self._trials, self._suggestions)
        return next(iter(self._waiting_finalists()), None)

    def _begin(self, trial: Trial) -> tuple[str, Mapping[str, Value], str]:
        """Open its run. Returns the name of its TrialSpec, its settings and its stage."""
        stage = SCREEN if self._trials.screens and trial.number and trial.screened is None else FULL
        trial.outcome = RUNNING
        if stage == FULL:
            self._begun_in_full.add(trial.number)
        self._records.begin(trial, stage)
        return trial.name if stage == FULL else f"{trial.name}-screen", trial.params, stage

    def _begin_seed(self, offset: int) -> tuple[str, Mapping[str, Value], str]:
        settings = {"seed": (self._trials.base.seed + offset) % 2**32}
        self._records.begin_seed(offset, self._trials.base.flat() | settings)
        return seed_name(offset), settings, SCREEN if self._trials.screens else FULL

    def _spec(self, name: str, settings: Mapping[str, Value], stage: str, *, measured: bool) -> TrialSpec:
        base = self._trials.base
        cheaper = {key: value for key, value in self._model.trial_overrides.items() if key in base.flat()}
        config = base.override({**settings, **cheaper})
        dataset = list(self._datasets).index(config.data)
        spec = TrialSpec(name, self._model, config, dataset, "val" if measured else None)
        return spec if stage == FULL else screening_spec(spec, self._trials, self._datasets[base.data])

    def _may_propose(self) -> bool:
        """Whether there is room for another config. A time budget keeps up to half its rest for finalists."""
        budget, history, reserve = self._budget, self._trials.all[0].history, 0.0
        if self._trials.screens and history and self._first_proposal:
            epoch = history.epochs[-1].seconds + history.epochs[-1].validation_seconds
            final = MIN_FINALISTS * FINALIST_COST * epoch * self._trials.base.train.epochs
            reserve = min(final, (budget.deadline - self._first_proposal) / 2)
        return len(self._trials.all) < budget.count and time.monotonic() < budget.deadline - reserve

    def _waiting_finalists(self) -> list[Trial]:
        """None while screening still runs, since its results may change the choice."""
        is_screening = any(
            isinstance(t, int) or t.number not in self._begun_in_full for t in self._running.values()
        )
        chosen = (
            finalists(self._trials, self._suggestions) if self._trials.screens and not is_screening else []
        )
        return [
            trial for trial in chosen if trial.outcome == PRUNED and trial.number not in self._begun_in_full
        ]

    def _is_out_of_time(self, trial: Trial) -> bool:
        """Whether the time budget stops this trial.

        The earliest trial that can finish always does. So does the best finalist, which screening is for.
        """
        if time.monotonic() <= self._budget.deadline:
            return False
        earliest = min(t.number for t in self._trials.all if t.outcome in (RUNNING, FINISHED))
        best = finalists(self._trials, ())[:1] if self._trials.screens else []
        return trial.number not in (earliest, *(finalist.number for finalist in best))

    def _measure(self, evaluation: Evaluation) -> Measurement:
        name, default = (key.removeprefix("val/") for key in (self._trials.metric, self._model.task.metric))
        return Measurement(
            evaluation.metrics[name], evaluation.per_example.get(name) or evaluation.per_example[default]
        )

    def _note_own_seed(self) -> None:
        """Without screening, the start's own run is the first of its seeds."""
        if not self._trials.screens and (own := self._trials.all[0].measurement):
            self._trials.seeds[0] = own

    def _end(self, name: str, outcome: str, error: str = "") -> None:
        trial, clear = self._running.pop(name), self._storage.child(name).try_clear
        if isinstance(trial, int):
            self._records.end_seed(trial, error, clear)
            if self._trials.screens:
                self._records.log_first_round(self._trials.all[0])
            return
        trial.outcome, trial.error = outcome, error
        self._records.end(trial, clear)
        self._note_own_seed()
        settings = " ".join(
            f"{k}={v:.3g}" if type(v) is float else f"{k}={v}" for k, v in trial.params.items()
        )
        result = error or f"{metric_label(self._trials.metric)} {self._trials.value(trial):.4f}"
        self._progress.message(f"Trial {trial.number} {trial.status}: {result}  ({settings})")

    def _show_progress(self) -> None:
        done = sum(trial.outcome != RUNNING for trial in self._trials.all)
        self._progress.advance("Trials", done, self._budget.count)
