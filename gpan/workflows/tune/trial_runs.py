"""Feeds a search's trials to Ray Tune, prunes them, and keeps each as a child run in MLflow."""

import json
import time
from dataclasses import asdict

from gpan.catalog.models import model_class
from gpan.core.checkpoint import History
from gpan.core.dataset import DataReport
from gpan.core.errors import InputError
from gpan.core.metrics import metric_label
from gpan.core.progress import Progress
from gpan.distributed.checkpoint_store import CheckpointStore
from gpan.distributed.trial_actor import EpochReport, TrialSpec
from gpan.tracking.children import ChildRuns
from gpan.tracking.store import ERROR, Run
from gpan.workflows.tune.trials import Trial, Trials

NUMBER, SEARCHED, HISTORY = "gpan.trial", "gpan.searched", "history.json"
ENDED = ("finished", "pruned", "failed")


class TrialRuns:
    """The TrialSource of a search. It ends at `count` trials, and starts none after `deadline`."""

    def __init__(
        self,
        parent: Run,
        trials: Trials,
        report: DataReport,
        storage: CheckpointStore,
        count: int,
        deadline: float,
        progress: Progress,
    ) -> None:
        self.parent, self.trials, self.storage, self.children = (
            parent,
            trials,
            storage,
            ChildRuns(parent, "trial"),
        )
        self._report, self._count, self._deadline, self._progress = report, count, deadline, progress
        inherited = ("version.", "hardware.", "mlflow.source.")
        self._tags = {k: v for k, v in parent.snapshot.data.tags.items() if k.startswith(inherited)}
        for run in self.children.existing:
            self._restore(run)
        if not any(
            trial.outcome == "finished" for trial in trials.all
        ):  # retry: the cause may be fixed by now
            for trial in trials.all:
                trial.outcome, trial.error = "running", ""
        self._unfinished = [trial for trial in trials.all if trial.outcome == "running"]

    def run_id(self, trial: Trial) -> str:
        return self.children[trial.name].id

    def remaining(self) -> int:
        return len(self._unfinished) + max(0, self._count - len(self.trials.all))

    def next_trial(self) -> TrialSpec | None:
        if self._unfinished:
            trial = self._unfinished.pop(0)
        elif not self.remaining() or (self.trials.all and time.monotonic() > self._deadline):
            return None
        else:
            trial = self.trials.propose()
        base, tags = self.trials.base, {NUMBER: str(trial.number), SEARCHED: json.dumps(trial.params)}
        self.children.begin(trial.name, self._tags | tags, base.flat() | trial.params, self._report)
        self._show_progress()
        try:
            model = model_class(base.qualified_name)
            cheaper = {key: value for key, value in model.trial_overrides.items() if key in base.flat()}
            return TrialSpec(trial.name, model, base.override(trial.params | cheaper))
        except InputError as error:  # values that are valid alone, but not together
            self._end(trial, "failed", str(error))
            return self.next_trial()

    def on_epoch(self, spec: TrialSpec, report: EpochReport) -> bool:
        trial = self._trial_named(spec.name)
        trial.history = report.history
        self.children.record(trial.name, report.history)
        if report.history.finished:
            self._end(trial, "finished")
        elif self.trials.should_prune(trial) or self._is_out_of_time(trial):
            self._end(trial, "pruned")
        self._show_progress()
        return trial.outcome == "running"

    def on_failure(self, spec: TrialSpec, error: str) -> None:
        self._end(self._trial_named(spec.name), "failed", error)
        self._show_progress()

    def _trial_named(self, name: str) -> Trial:
        return next(trial for trial in self.trials.all if trial.name == name)

    def _is_out_of_time(self, trial: Trial) -> bool:
        """Whether the time budget stops this trial. The earliest trial that can finish always does."""
        earliest = min(t.number for t in self.trials.all if t.outcome in ("running", "finished"))
        return time.monotonic() > self._deadline and trial.number != earliest

    def _end(self, trial: Trial, outcome: str, error: str = "") -> None:
        trial.outcome, trial.error = outcome, error
        run, value, metric = self.children[trial.name], self.trials.value(trial), self.trials.metric
        if trial.history and value is not None and not error:
            run.log({f"best/{metric}": value, "best_epoch": trial.history.best.number})
            run.log_text(HISTORY, json.dumps(asdict(trial.history)))
        self.children.end(trial.name, outcome, error, on_stored=self.storage.child(trial.name).try_clear)
        settings = " ".join(
            f"{k}={v:.3g}" if type(v) is float else f"{k}={v}" for k, v in trial.params.items()
        )
        result = error or f"{metric_label(metric)} {value:.4f}"
        self._progress.message(f"Trial {trial.number} {outcome}: {result}  ({settings})")

    def _show_progress(self) -> None:
        self._progress.advance("Trials", sum(t.outcome != "running" for t in self.trials.all), self._count)

    def _restore(self, run: Run) -> None:
        """Rebuild a trial from its child run of an earlier attempt."""
        tags = run.snapshot.data.tags
        trial = Trial(int(tags[NUMBER]), json.loads(tags[SEARCHED]))
        if run.outcome in ENDED:
            trial.outcome, trial.error = run.outcome, tags.get(ERROR, "")
        if run.outcome in ("finished", "pruned"):
            trial.history = History.of(run.read_json(HISTORY))
        self.trials.all.append(trial)
        self.children.attach(trial.name, run)
