"""Ray Tune, asking the journal what to run and telling it what happened."""

import json
import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from gpan.core.checkpoint import History
from gpan.ops.cluster import KEEPS_DYING, RESTARTS, Cluster, Room
from gpan.ops.plan import Plan
from gpan.ops.progress import Progress
from gpan.ops.search.journal import Journal
from gpan.ops.search.trainable import TrialActor
from gpan.ops.search.trials import Trial


class _Search(Searcher):
    def __init__(self, journal: Journal, count: int, deadline: float, progress: Progress) -> None:
        super().__init__()
        self.journal, self.trials, self.progress = journal, journal.trials, progress
        self.count, self.deadline = count, deadline
        self.unfinished = [trial for trial in self.trials.all if trial.outcome == "running"]
        self.live: dict[str, Trial] = {}

    def out_of_time(self, trial: Trial) -> bool:
        """However short its budget, a search takes its earliest trial that has not failed to the end."""
        earliest = min(t.number for t in self.trials.all if t.outcome in ("running", "finished"))
        return time.monotonic() > self.deadline and trial.number != earliest

    def suggest(self, trial_id: str) -> Any:
        if self.unfinished:
            trial = self.unfinished.pop(0)
        elif len(self.trials.all) >= self.count or (self.trials.all and time.monotonic() > self.deadline):
            return Searcher.FINISHED
        else:
            trial = self.trials.propose()
        self.live[trial_id] = trial
        self.journal.begin(trial)
        self._show()
        return {"number": trial.number, "params": json.dumps(trial.params)}

    def goes_on(self, trial_id: str, result: dict[str, Any]) -> bool:
        trial = self.live[trial_id]
        if "failure" in result:
            self.journal.end(trial, "failed", result["failure"])
        else:
            self.journal.record(trial, history := History.of(json.loads(result["history"])))
            if history.finished:
                self.journal.end(trial, "finished")
            elif self.trials.is_weak(trial) or self.out_of_time(trial):
                self.journal.end(trial, "pruned")
        self._show()
        return trial.outcome == "running"

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        if (trial := self.live.pop(trial_id)).outcome == "running":
            self.journal.end(trial, "failed", KEEPS_DYING)

    def _show(self) -> None:
        self.progress.advance("Trials", sum(t.outcome != "running" for t in self.trials.all), self.count)

    def __getstate__(self) -> dict[str, Any]:
        """Tune's snapshots need nothing of this: the journal is the state."""
        return {}

    def save(self, checkpoint_path: str) -> None:
        """As `__getstate__`."""


class _Pruner(FIFOScheduler):
    def __init__(self, search: _Search) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.search = search
        self.free_actors: Callable[[], None] = lambda: None

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        # Interrupted, Tune would leave its actors holding the cluster for as long as this process lives.
        self.free_actors = tune_controller._tune_controller._actor_manager.cleanup

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        return self.CONTINUE if self.search.goes_on(trial.trial_id, result) else self.STOP


class _Room(tune.Callback):
    def __init__(self, room: Room) -> None:
        self.room = room

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        self.room.check()


def run_trials(
    journal: Journal,
    plan: Plan,
    cluster: Cluster,
    count: int,
    at_once: int,
    deadline: float,
    progress: Progress,
) -> None:
    """Bring the journal to `count` ended trials, or as many as start before `deadline`."""
    search = _Search(journal, count, deadline, progress)
    pruner = _Pruner(search)
    remaining = len(search.unfinished) + max(0, count - len(journal.trials.all))
    if not remaining:
        return
    # A trial that only starts workers must hold no CPU, or it could take the one that they wait for.
    needs = {"memory": 1e6} if plan.on_workers else plan.resources.bundle
    driver = ray.get_runtime_context().get_node_id()
    actor = tune.with_parameters(TrialActor, plan=plan, storage=journal.storage, driver=driver)
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)  # the journal reports what matters
    try:
        with tempfile.TemporaryDirectory(prefix="gpan-tune-") as scratch, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="ray")
            tune.Tuner(
                tune.with_resources(actor, tune.PlacementGroupFactory([needs])),
                tune_config=tune.TuneConfig(
                    search_alg=search,
                    scheduler=pruner,
                    num_samples=remaining,
                    max_concurrent_trials=at_once,
                    reuse_actors=True,
                ),
                run_config=tune.RunConfig(
                    storage_path=scratch,
                    verbose=0,
                    callbacks=[_Room(Room(cluster, plan.resources))],
                    failure_config=tune.FailureConfig(max_failures=RESTARTS),
                    checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                ),
            ).fit()
    finally:
        journal.interrupt()
        pruner.free_actors()
