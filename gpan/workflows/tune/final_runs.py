"""The runs that follow a search's trials, one at a time. Each is stored, so a resumed search repeats none."""

import json
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gpan.catalog.models import model_class
from gpan.core.config import RunConfig
from gpan.core.dataset import Dataset
from gpan.distributed.checkpoint_store import CheckpointStore
from gpan.distributed.plan import TrainingPlan, run_epochs
from gpan.distributed.resources import Resources
from gpan.tracking.store import Run
from gpan.training.progress import Progress
from gpan.workflows.runs import active_run, config_identity, resume_or_create_run
from gpan.workflows.train import RESULT


@dataclass(frozen=True)
class FinalRuns:
    """Where they train, and where they are recorded."""

    parent: Run
    metric: str
    resources: Resources
    on_workers: bool
    storage: CheckpointStore
    progress: Progress

    def plan(self, config: RunConfig, data: Dataset[Any]) -> TrainingPlan:
        torch.set_num_threads(self.resources.threads)
        own_class = model_class(config.qualified_name)
        return TrainingPlan(
            own_class, config, data.without_test(), self.metric, self.resources, self.on_workers
        )

    def weights(self, name: str, config: RunConfig, data: Dataset[Any]) -> dict[str, Tensor]:
        """Those of the checkpoint `name`, which is trained first unless it is there and finished."""
        on_step = partial(self.progress.advance, "Training")
        plan = replace(self.plan(config, data), is_trial=True)
        (last,) = deque(run_epochs(plan, self.storage.child(name), on_step), maxlen=1)
        return last.best_weights

    def child(self, role: str, label: str, config: RunConfig, data: Dataset[Any]) -> Run:
        """The run of this config, or else a new one."""
        digest = config_identity(config)
        name, fingerprint = f"{role}-{label}-{digest[:6]}", data.report.fingerprint
        return resume_or_create_run(
            self.parent.store, name, role, fingerprint, digest, config.flat(), self.parent
        )

    def once(
        self, role: str, label: str, config: RunConfig, data: Dataset[Any], work: Callable[[Run], Any]
    ) -> Any:
        """What `work` returns for the `child` run, or returned in an earlier attempt. It must fit JSON."""
        run = self.child(role, label, config, data)
        if run.outcome == "finished":
            return run.read_json(RESULT)
        with active_run(run, config.flat(), data.report, config.flat()):
            result = work(run)
            run.log_text(RESULT, json.dumps(result))
        return result
