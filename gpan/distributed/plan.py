"""One training, and running it in this process or on DDP workers with a checkpoint after each epoch."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpan.core.config import RunConfig
from gpan.core.dataset import Dataset
from gpan.core.distributed_context import DistributedContext
from gpan.core.errors import InputError
from gpan.core.memory import memory_limit
from gpan.core.model import Model
from gpan.distributed.checkpoint_store import CheckpointStore
from gpan.distributed.resources import Resources
from gpan.ranking.upgrade import upgraded_checkpoint
from gpan.training.checkpoint import FORMAT, Checkpoint
from gpan.training.trainer import OnStep, build_model, fit


@dataclass(frozen=True)
class TrainingPlan:
    """Everything that one training needs: model class, config, data and resources. It is sent to workers."""

    model_class: type[Model[Any]]
    config: RunConfig
    data: Dataset[Any]
    metric: str
    resources: Resources
    on_workers: bool
    """Whether it runs on Ray Train workers instead of in the calling process."""
    initial: dict[str, Tensor] | None = None
    """Weights to start from, in place of random ones."""
    only: Tensor | None = None
    """Indices of the training examples to use; None means all. An update sets it."""
    is_trial: bool = False

    def __post_init__(self) -> None:
        assert self.data.test is None, "training never sees the test part"

    @property
    def local_context(self) -> DistributedContext:
        """For work in the calling process, which has the GPU unless workers do."""
        has_gpu = self.resources.gpus and not self.on_workers
        return DistributedContext(device=torch.device("cuda" if has_gpu else "cpu"))

    def check_memory(self) -> None:
        """Refuse a model that cannot be trained in this process's memory."""
        self.model_class.check_sizes(self.data.sizes)
        needed = self.model_class.training_memory(self.config, self.data)
        limit = memory_limit()
        if needed > limit:
            ids = " and ".join(f"{self.data.sizes[name]:,} {name}" for name in self.data.vocabularies)
            narrower = "Set a lower model.dim, use" if hasattr(self.config.model, "dim") else "Use"
            raise InputError(
                f"Training {self.config.name} on {len(self.data.train):,} examples of {ids} takes about "
                f"{needed / 2**30:,.1f} GiB, and this process may use {limit / 2**30:,.1f}. "
                f"{narrower} less data, or give it more memory."
            )

    def model(self) -> Model[Any]:
        model = build_model(self.model_class, self.config, self.data.sizes)
        model.use_features(self.data.features)
        model.is_trial = self.is_trial
        if self.initial:
            model.load_state_dict(self.initial)
        return model

    def fit(
        self, context: DistributedContext, resume: Checkpoint | None, on_step: OnStep | None
    ) -> Generator[Checkpoint]:
        torch.set_num_threads(self.resources.threads)
        self.check_memory()
        model = self.model()
        return fit(
            model, self.data, context, metric=self.metric, resume=resume, on_step=on_step, only=self.only
        )


def run_epochs(
    plan: TrainingPlan, storage: CheckpointStore | None, on_step: OnStep | None = None
) -> Generator[Checkpoint]:
    """Yield each epoch's checkpoint after saving it. Resumes from the one in `storage`, if there is one."""
    resume = storage.load() if storage else None
    if resume and resume.format < FORMAT:
        resume = upgraded_checkpoint(plan.model(), resume, plan.data)
    if resume and resume.history.finished:
        yield resume
        return
    if plan.on_workers:
        from gpan.distributed.ddp import fit_on_workers  # a lone worker never pays for importing Ray Train

        stream = fit_on_workers(plan.fit, plan.model_class, plan.resources, resume, on_step)
    else:
        stream = plan.fit(plan.local_context, resume, on_step)
    with closing(stream):
        for checkpoint in stream:
            if storage:
                storage.save(checkpoint)
            yield checkpoint
