"""The Ray Tune Trainable that runs a trial, one epoch per step, and its messages to and from the driver."""

import base64
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, cast

import ray
import torch
from ray import cloudpickle, tune

from gpan.core.config import RunConfig
from gpan.core.errors import describe_error
from gpan.core.model import Model
from gpan.core.task import Evaluation
from gpan.distributed.checkpoint_store import CheckpointStore
from gpan.distributed.cluster import reachable_store
from gpan.distributed.plan import TrainingPlan
from gpan.distributed.resources import Resources
from gpan.distributed.training import run_epochs
from gpan.training.checkpoint import History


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
        plan = TrainingPlan(
            spec.model_class,
            spec.config,
            data.without_test(),
            shared.metric,
            resources,
            resources.workers > 1,
        )
        checkpoints = reachable_store(shared.checkpoints.child(spec.name), shared.driver_node)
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
