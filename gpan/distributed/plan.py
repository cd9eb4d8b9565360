"""One training, ready to run wherever its resources are."""

from collections.abc import Generator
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
from gpan.distributed.resources import Resources
from gpan.training.checkpoint import Checkpoint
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
