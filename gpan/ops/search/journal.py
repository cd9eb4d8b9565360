"""A search's trials as MLflow child runs. MLflow is also what a search resumes from."""

import json
from dataclasses import asdict

from gpan.core.checkpoint import History
from gpan.core.dataset import Report
from gpan.ops.progress import Progress
from gpan.ops.search.trials import Trial, Trials
from gpan.ops.storage import Storage
from gpan.ops.tracking import ERROR, PARENT, ROLE, Run

NUMBER, SEARCHED, HISTORY = "gpan.trial", "gpan.searched", "history.json"
ENDED = ("finished", "pruned", "failed")


class Journal:
    def __init__(
        self, parent: Run, trials: Trials, report: Report, storage: Storage, progress: Progress
    ) -> None:
        self.parent, self.trials, self.storage = parent, trials, storage
        self._report, self._progress = report, progress
        self._runs: dict[int, Run] = {}
        inherited = ("version.", "hardware.", "data.", "mlflow.source.")
        self._tags = {k: v for k, v in parent.found.data.tags.items() if k.startswith(inherited)}
        for run in parent.store.find(parent=parent.id):
            if run.found.data.tags[ROLE] == "trial":
                self._restore(run)
            elif run.outcome is None:
                run.end("interrupted")
        if not any(trial.outcome == "finished" for trial in trials.all):  # the cause may have been mended
            for trial in trials.all:
                trial.outcome, trial.error = "running", ""

    def run_id(self, trial: Trial) -> str:
        return self._runs[trial.number].id

    def begin(self, trial: Trial) -> None:
        if run := self._runs.get(trial.number):
            run.reopen()
        else:
            own = {PARENT: self.parent.id, NUMBER: str(trial.number), SEARCHED: json.dumps(trial.params)}
            run = self.parent.store.start(f"trial-{trial.number}", "trial", self._tags | own)
            self._runs[trial.number] = run
        run.log(params=self.trials.base.flat() | trial.params)
        run.log_dataset(self._report)

    def record(self, trial: Trial, history: History) -> None:
        trial.history = history
        self._runs[trial.number].log_epochs(history.epochs)

    def end(self, trial: Trial, outcome: str, error: str = "") -> None:
        trial.outcome, trial.error = outcome, error
        run, value, metric = self._runs[trial.number], self.trials.value(trial), self.trials.metric
        if trial.history and value is not None and not error:
            run.log({f"best/{metric}": value, "best_epoch": trial.history.best.number})
            run.log_text(HISTORY, json.dumps(asdict(trial.history)))
        run.end(outcome, error)
        run.store.if_whole(self.storage.child(f"trial-{trial.number}").forget)
        settings = " ".join(
            f"{k}={v:.3g}" if type(v) is float else f"{k}={v}" for k, v in trial.params.items()
        )
        self._progress.say(
            f"Trial {trial.number} {outcome}: {error or f'{metric} {value:.4f}'}  ({settings})"
        )

    def interrupt(self) -> None:
        """Close the runs of trials that have not ended. They go on when the search does."""
        for trial in self.trials.all:
            if trial.outcome == "running" and (run := self._runs.get(trial.number)):
                run.end("interrupted")

    def _restore(self, run: Run) -> None:
        tags = run.found.data.tags
        trial = Trial(int(tags[NUMBER]), json.loads(tags[SEARCHED]))
        if run.outcome in ENDED:
            trial.outcome, trial.error = run.outcome, tags.get(ERROR, "")
        if run.outcome in ("finished", "pruned"):
            trial.history = History.of(run.read_json(HISTORY))
        self.trials.all.append(trial)
        self._runs[trial.number] = run
