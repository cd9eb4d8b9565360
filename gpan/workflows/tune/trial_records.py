"""A search's trials as child runs in MLflow: written as they go, and read back when it resumes."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict

from gpan.catalog.models import task_of
from gpan.core.checkpoint import History
from gpan.core.config import Value
from gpan.core.dataset import DataReport
from gpan.tracking.children import ChildRuns
from gpan.tracking.store import ERROR, Run
from gpan.workflows.tune.trials import FAILED, FINISHED, PRUNED, Measurement, Trial, Trials

NUMBER, SEARCHED, SEED, STAGE = "gpan.trial", "gpan.searched", "gpan.seed_offset", "gpan.stage"
HISTORY, MEASUREMENT, SCREEN_SECONDS = "history.json", "validation.json", "screen/seconds"
SCREEN, FULL = "screen", "full"
SUGGESTIONS = 3


class TrialRecords:
    """A trial is one run, through screening and full training. The start's seeds have runs of their own."""

    def __init__(self, parent: Run, trials: Trials, report: DataReport) -> None:
        """Adds to `trials` whatever earlier attempts have stored."""
        self.parent, self._trials, self._report = parent, trials, report
        self._runs, self._seeds = ChildRuns(parent, "trial"), ChildRuns(parent, "seed")
        inherited = ("version.", "hardware.", "mlflow.source.")
        self._tags = {k: v for k, v in parent.snapshot.data.tags.items() if k.startswith(inherited)}
        for run in self._runs.existing:
            self._restore(run)
        for run in self._seeds.existing:
            offset = int(run.snapshot.data.tags[SEED])
            self._seeds.attach(seed_name(offset), run)
            if run.outcome == FINISHED:
                trials.seeds[offset] = Measurement.of(run.read_json(MEASUREMENT))

    def run_id(self, trial: Trial) -> str:
        return self._runs[trial.name].id

    def begin(self, trial: Trial, stage: str) -> None:
        tags = {NUMBER: str(trial.number), SEARCHED: json.dumps(trial.params)}
        self._runs.begin(trial.name, self._tags | tags, self._trials.base.flat() | trial.params, self._report)
        self._runs[trial.name].log(tags={STAGE: stage})

    def log_epochs(self, trial: Trial) -> None:
        assert trial.history
        self._log_objective(trial, len(trial.history.epochs))
        self._runs.record(trial.name, trial.history)

    def log_screening(self, trial: Trial, metrics: Mapping[str, float]) -> None:
        """Its metrics are step 0, before the epochs of any full run."""
        self._log_objective(trial, 0)
        self._runs[trial.name].log({**metrics, SCREEN_SECONDS: trial.screen_seconds})
        self.log_first_round(trial)

    def log_first_round(self, trial: Trial) -> None:
        if (value := self._trials.first_round_value(trial)) is not None:
            self._runs[trial.name].log({f"screen/{self._trials.metric}": value})

    def end(self, trial: Trial, on_stored: Callable[[], object]) -> None:
        run = self._runs[trial.name]
        if trial.history and not trial.error:
            run.log({"best_epoch": trial.history.best.number})
            run.log_text(HISTORY, json.dumps(asdict(trial.history)))
        if trial.measurement:
            run.log_text(MEASUREMENT, trial.measurement.as_json())
        self._runs.end(trial.name, trial.outcome, trial.error, on_stored=on_stored)

    def begin_seed(self, offset: int, params: Mapping[str, object]) -> None:
        self._seeds.begin(seed_name(offset), self._tags | {SEED: str(offset)}, params, self._report)

    def end_seed(self, offset: int, error: str, on_stored: Callable[[], object]) -> None:
        name = seed_name(offset)
        if not error:
            self._seeds[name].log({self._trials.metric: self._trials.seeds[offset].value})
            self._seeds[name].log_text(MEASUREMENT, self._trials.seeds[offset].as_json())
        self._seeds.end(name, FAILED if error else FINISHED, error, on_stored=on_stored)

    def close(self) -> None:
        """End the open runs as interrupted."""
        self._runs.close()
        self._seeds.close()

    def _log_objective(self, trial: Trial, step: int) -> None:
        """It is a run's first metric, in time and by name, and so the one that Compare opens on."""
        if (value := self._trials.value(trial)) is not None:
            self._runs[trial.name].log({f"best/{self._trials.metric}": value}, step=step)

    def _restore(self, run: Run) -> None:
        tags, metrics = run.snapshot.data.tags, run.snapshot.data.metrics
        trial = Trial(int(tags[NUMBER]), json.loads(tags[SEARCHED]))
        if SCREEN_SECONDS in metrics:
            trial.screened = metrics.get(f"screen/{self._trials.metric}")
            trial.screen_seconds = metrics[SCREEN_SECONDS]
        if run.outcome in (FINISHED, PRUNED, FAILED):
            trial.outcome, trial.error = run.outcome, tags.get(ERROR, "") if run.outcome == FAILED else ""
        if run.outcome in (FINISHED, PRUNED) and tags.get(STAGE) != SCREEN:
            trial.history = History.of(run.read_json(HISTORY))
        if run.outcome == FINISHED and self._trials.has_verdict:
            trial.measurement = Measurement.of(run.read_json(MEASUREMENT))
        self._trials.all.append(trial)
        self._runs.attach(trial.name, run)


def seed_name(offset: int) -> str:
    return f"start-seed-{offset}"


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
