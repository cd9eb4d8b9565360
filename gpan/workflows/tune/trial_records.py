"""A search's trials as child runs in MLflow: written as they go, and read back when it resumes."""

import json
from collections.abc import Callable
from dataclasses import asdict

from gpan.catalog.models import model_class, task_of
from gpan.core.config import Value
from gpan.core.dataset import DataReport
from gpan.core.migrations import FORMAT
from gpan.ranking.model import RankedModel
from gpan.tracking.children import ChildRuns
from gpan.tracking.store import ERROR, Run
from gpan.training.checkpoint import History
from gpan.workflows.runs import FORMAT_TAG, format_of
from gpan.workflows.tune.trials import FAILED, FINISHED, PRUNED, Trial, Trials

NUMBER, SEARCHED, KIND = "gpan.trial", "gpan.searched", "gpan.kind"
HISTORY = "history.json"
STAGE = "gpan.stage"
"""In format 3 it is `screen` for a trial that had only a short training, which left no history."""
FIRST_FORMAT_WITH_RANKER = 4
SUGGESTIONS = 3


class TrialRecords:
    """Each trial is one run."""

    def __init__(self, parent: Run, trials: Trials, report: DataReport) -> None:
        """Adds to `trials` whatever earlier attempts have stored."""
        self._trials = trials
        self._report = report
        self._runs = ChildRuns(parent, "trial")
        inherited = ("version.", "hardware.", "mlflow.source.")
        self._tags = {k: v for k, v in parent.snapshot.data.tags.items() if k.startswith(inherited)}
        for run in self._runs.existing:
            self._restore(run)

    def run_id(self, trial: Trial) -> str:
        return self._runs[trial.name].id

    def begin(self, trial: Trial) -> None:
        tags = {NUMBER: str(trial.number), SEARCHED: json.dumps(trial.params)}
        tags[KIND] = str(self._trials.kinds.index(trial.kind))
        params = trial.kind.base.flat() | trial.params | {"seed": trial.seed}
        self._runs.begin(trial.name, self._tags | tags, params, self._report)

    def log_epochs(self, trial: Trial) -> None:
        """The objective is a run's first metric, in time and by name, so Compare opens on it."""
        assert trial.history
        metric, history = self._trials.metric, trial.history
        self._runs[trial.name].log({f"best/{metric}": history.best.metrics[metric]}, step=len(history.epochs))
        self._runs.record(trial.name, history)

    def end(self, trial: Trial, on_stored: Callable[[], object]) -> None:
        run = self._runs[trial.name]
        if trial.history and not trial.error:
            run.log({"best_epoch": trial.history.best.number}, tags={FORMAT_TAG: FORMAT})
            run.log_text(HISTORY, json.dumps(asdict(trial.history)))
        self._runs.end(trial.name, trial.outcome, trial.error, on_stored=on_stored)

    def close(self) -> None:
        """End the open runs as interrupted."""
        self._runs.close()

    def _restore(self, run: Run) -> None:
        tags = run.snapshot.data.tags
        kind = self._trials.kinds[int(tags.get(KIND, 0))]
        seed = int(run.snapshot.data.params.get("seed", kind.base.seed))
        trial = Trial(int(tags[NUMBER]), kind, json.loads(tags[SEARCHED]), seed)
        is_old = format_of(run) < FIRST_FORMAT_WITH_RANKER
        trial.is_outdated = is_old and issubclass(model_class(kind.base.qualified_name), RankedModel)
        if run.outcome in (FINISHED, PRUNED, FAILED):
            trial.outcome = run.outcome
        if run.outcome == FAILED:
            trial.error = tags.get(ERROR, "")
        if run.outcome in (FINISHED, PRUNED) and not (is_old and tags.get(STAGE) == "screen"):
            trial.history = History.of(run.read_json(HISTORY))
        self._trials.all.append(trial)
        self._runs.attach(trial.name, run)


def best_params(search: Run) -> list[dict[str, Value]]:
    """The searched settings of the best trials that an earlier search trained in full."""
    params = search.snapshot.data.params
    metric, sign = params["metric"], task_of(params).objectives[params["metric"]]
    finished = [
        run.snapshot.data
        for run in search.store.find(parent=search.id, role="trial")
        if run.outcome == FINISHED
    ]
    ranked = sorted(finished, key=lambda trial: -sign * trial.metrics[f"best/{metric}"])
    return [json.loads(trial.tags[SEARCHED]) for trial in ranked[:SUGGESTIONS]]
