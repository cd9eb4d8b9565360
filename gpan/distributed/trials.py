"""Runs many trainings concurrently on Ray Tune. Searches and studies both go through `run_trials`."""

import logging
import tempfile
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from gpan.core.dataset import Dataset
from gpan.distributed.checkpoint_store import CheckpointStore
from gpan.distributed.cluster import (
    MAX_RESTARTS,
    TOO_MANY_RESTARTS,
    CapacityWatchdog,
    Cluster,
    pickle_by_value,
)
from gpan.distributed.ray_internals import actor_cleanup, release_workers_of_killed_trials
from gpan.distributed.resources import Resources
from gpan.distributed.trial_actor import (
    EpochReport,
    TrialActor,
    TrialContext,
    TrialSpec,
    decode_message,
    encode_message,
)


class TrialSource(Protocol):
    """Decides what to run and records what happens. It is the only state: Tune's snapshots are not used."""

    def next_trial(self) -> TrialSpec | None:
        """The trial to start now. After None it is asked again, until no trial is running."""

    def on_epoch(self, spec: TrialSpec, report: EpochReport) -> bool:
        """Record an epoch, and say whether an unfinished trial should go on."""

    def on_failure(self, spec: TrialSpec, error: str) -> None: ...


def run_trials(
    source: TrialSource,
    datasets: Sequence[Dataset[Any]],
    *,
    max_concurrent: int,
    metric: str,
    checkpoints: CheckpointStore,
    cluster: Cluster,
    resources: Resources,
) -> None:
    """Run the source's trials, each on `resources`. A killed trial is resumed."""
    searcher = _SourceSearcher(source)
    scheduler = _SourceScheduler(searcher)
    # A trial that only starts workers must hold no CPU, or it could take the one that they wait for.
    bundle = {"memory": 1e6} if resources.workers > 1 else resources.bundle
    node = ray.get_runtime_context().get_node_id()
    shared = TrialContext([ray.put(data) for data in datasets], metric, resources, checkpoints, node)
    actor = tune.with_parameters(TrialActor, shared=shared)
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)  # the source reports what matters
    try:
        with tempfile.TemporaryDirectory(prefix="gpan-tune-") as scratch, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="ray")
            tune.Tuner(
                tune.with_resources(actor, tune.PlacementGroupFactory([bundle])),
                tune_config=tune.TuneConfig(
                    search_alg=searcher,
                    scheduler=scheduler,
                    num_samples=-1,
                    max_concurrent_trials=max_concurrent,
                    reuse_actors=True,
                    trial_dirname_creator=lambda trial: trial.trial_id,
                ),
                run_config=tune.RunConfig(
                    storage_path=scratch,
                    verbose=0,
                    callbacks=[_CapacityCallback(CapacityWatchdog(cluster, resources))],
                    failure_config=tune.FailureConfig(max_failures=MAX_RESTARTS),
                    checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                ),
            ).fit()
    finally:
        scheduler.free_actors()
        if resources.workers > 1:
            release_workers_of_killed_trials()


class _SourceSearcher(Searcher):
    """Adapts a TrialSource to Tune's Searcher: hands out its trials, and reports their results to it."""

    def __init__(self, source: TrialSource) -> None:
        super().__init__()
        self.source = source
        self.running: dict[str, TrialSpec] = {}

    def suggest(self, trial_id: str) -> Any:
        if not (spec := self.source.next_trial()):
            return None if self.running else Searcher.FINISHED
        self.running[trial_id] = spec
        pickle_by_value(spec.model_class)
        return {"spec": encode_message(spec)}

    def should_continue(self, trial_id: str, result: dict[str, Any]) -> bool:
        spec = self.running.pop(trial_id)
        if "failure" in result:
            self.source.on_failure(spec, result["failure"])
        elif (
            self.source.on_epoch(spec, report := decode_message(result["report"]))
            and not report.history.finished
        ):
            self.running[trial_id] = spec
        return trial_id in self.running

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        if spec := self.running.pop(trial_id, None):
            self.source.on_failure(spec, TOO_MANY_RESTARTS)

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        """Nothing is saved, since the source is the state."""


class _SourceScheduler(FIFOScheduler):
    """Stops a trial when the TrialSource says so."""

    def __init__(self, searcher: _SourceSearcher) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.searcher = searcher
        self.free_actors: Callable[[], None] = lambda: None

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        self.free_actors = actor_cleanup(tune_controller)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        return self.CONTINUE if self.searcher.should_continue(trial.trial_id, result) else self.STOP

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _CapacityCallback(tune.Callback):
    def __init__(self, watchdog: CapacityWatchdog) -> None:
        self.watchdog = watchdog

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        self.watchdog.check()
