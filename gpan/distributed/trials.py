"""Runs many trainings concurrently on Ray Tune. Searches and studies both go through `run_trials`."""

import base64
import logging
import tempfile
import time
import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Protocol, cast

import ray
import torch
from ray import cloudpickle, tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from gpan.core.config import RunConfig
from gpan.core.dataset import Dataset
from gpan.core.errors import TrainingError, describe_error
from gpan.core.model import Model
from gpan.core.task import Evaluation
from gpan.distributed.checkpoint_store import CheckpointStore
from gpan.distributed.cluster import (
    MAX_RESTARTS,
    TOO_MANY_RESTARTS,
    WAIT_SECONDS,
    Cluster,
    pickle_by_value,
)
from gpan.distributed.plan import TrainingPlan, run_epochs
from gpan.distributed.ray_internals import actor_cleanup, release_workers_of_killed_trials
from gpan.distributed.resources import Resources
from gpan.training.checkpoint import History

CAPACITY_CHECK_SECONDS = 10


@dataclass(frozen=True)
class TrialSpec:
    """What one trial trains."""

    name: str
    """Unique among its siblings. It also names the trial's checkpoint."""
    model_class: type[Model[Any]]
    config: RunConfig
    dataset: int = 0
    """Its index among the shared datasets."""
    is_tested: bool = False
    """Whether to score the test split at the end, example by example."""
    network_alone: bool = False
    """Whether the evaluation also has the figures without a ranker, as `network_*`."""


@dataclass(frozen=True)
class EpochReport:
    """What a trial sends to the driver after each epoch."""

    history: History
    evaluation: Evaluation | None = None
    """Only in the last report, and only if the trial `is_tested`."""


@dataclass(frozen=True)
class TrialContext:
    """What all trials share."""

    datasets: Sequence[Any]
    """References into Ray's object store, so that each dataset is sent once, and only where it is used."""
    metric: str
    resources: Resources
    checkpoints: CheckpointStore
    driver_node: str


def encode_message(message: object) -> str:
    """Serialise a message between our own processes. Tune's configs and results must be plain JSON."""
    return base64.b64encode(cloudpickle.dumps(message)).decode()


def decode_message(text: str) -> Any:
    return cloudpickle.loads(base64.b64decode(text))


class TrialActor(tune.Trainable):
    """Trains in its own process, or starts Ray Train workers. Tune reuses it from trial to trial."""

    def setup(self, config: dict[str, Any], shared: TrialContext) -> None:  # type: ignore[override]
        self._shared, self._dataset = shared, lru_cache(1)(lambda number: ray.get(shared.datasets[number]))
        self._reports = self._run(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._reports.close()
        self._reports = self._run(new_config)
        return True

    def step(self) -> dict[str, Any]:
        """Run an epoch. An error is returned as a result, so that Tune retries only actors that die."""
        try:
            return {"report": encode_message(next(self._reports))}
        except Exception as error:
            return {"failure": describe_error(error)}

    def cleanup(self) -> None:
        self._reports.close()

    def _run(self, config: dict[str, Any]) -> Generator[EpochReport]:
        spec, shared = cast(TrialSpec, decode_message(config["spec"])), self._shared
        data, resources = self._dataset(spec.dataset), shared.resources
        on_workers = resources.workers > 1
        plan = TrainingPlan(
            spec.model_class,
            spec.config,
            data.without_test(),
            shared.metric,
            resources,
            on_workers,
            is_trial=True,
        )
        on_driver = ray.get_runtime_context().get_node_id() == shared.driver_node
        checkpoints = shared.checkpoints.child(spec.name) if shared.checkpoints.shared or on_driver else None
        with closing(run_epochs(plan, checkpoints)) as stream:
            for checkpoint in stream:
                if checkpoint.history.finished and spec.is_tested:
                    break
                yield EpochReport(checkpoint.history)
        torch.set_num_threads(resources.threads)
        model, context = replace(plan, initial=checkpoint.best_weights).model().eval(), plan.local_context
        test = data.test.to(context.device)
        evaluation = model.to(context.device).evaluate(test, context)
        if spec.network_alone:
            model.drop_ranker()
            alone = model.evaluate(test, context) if model.has_ranker else evaluation
            evaluation = evaluation.beside("network_", alone)
        yield EpochReport(checkpoint.history, evaluation)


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
                    callbacks=[_CapacityWatchdog(cluster, resources)],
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


class _CapacityWatchdog(tune.Callback):
    """Fails a run whose nodes have been gone for WAIT_SECONDS; Ray itself would wait for ever."""

    def __init__(self, cluster: Cluster, resources: Resources) -> None:
        self.cluster, self.resources = cluster, resources
        self.last_check = self.last_had_capacity = time.monotonic()

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        if (now := time.monotonic()) - self.last_check > CAPACITY_CHECK_SECONDS:
            self.last_check = now
            if self.cluster.workers_that_fit(self.resources) >= self.resources.workers:
                self.last_had_capacity = now
            elif now - self.last_had_capacity > WAIT_SECONDS:
                raise TrainingError(
                    f"The cluster has lost the nodes for {self.resources}. Resume when they are back."
                )
