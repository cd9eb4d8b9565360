"""One training, ready to run wherever its resources are."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpan.catalog.models import model_kind
from gpan.core.checkpoint import Checkpoint
from gpan.core.config import RunConfig
from gpan.core.contracts import Model
from gpan.core.dataset import Dataset
from gpan.core.group import Group
from gpan.core.trainer import OnStep, build, fit
from gpan.ops.resources import Resources
from gpan.ops.storage import Storage


@dataclass(frozen=True)
class Plan:
    config: RunConfig
    data: Dataset[Any]
    metric: str
    resources: Resources
    on_workers: bool
    """Whether Ray Train runs it, and not the calling process."""
    initial: dict[str, Tensor] | None = None
    """Weights to start from, in place of random ones."""
    only: Tensor | None = None
    """The training examples that an update learns from."""

    def __post_init__(self) -> None:
        assert self.data.test is None, "training never sees the test part"

    def model(self) -> Model[Any]:
        model = build(model_kind(self.config.name), self.config, self.data.sizes)
        if self.initial:
            model.load_state_dict(self.initial)
        return model

    def fit(self, group: Group, resume: Checkpoint | None, on_step: OnStep | None) -> Generator[Checkpoint]:
        torch.set_num_threads(self.resources.threads)
        model = self.model()
        return fit(
            model, self.data, group, metric=self.metric, resume=resume, on_step=on_step, only=self.only
        )


def epochs(plan: Plan, storage: Storage | None, on_step: OnStep | None = None) -> Generator[Checkpoint]:
    """Each epoch's checkpoint, saved before it is yielded. A run that `storage` holds goes on from there."""
    resume = storage.load() if storage else None
    if resume and resume.history.finished:
        yield resume
        return
    if plan.on_workers:
        from gpan.ops.workers import fit_on_workers  # a lone worker never pays for importing Ray Train

        stream = fit_on_workers(plan, resume, on_step)
    else:
        stream = plan.fit(
            Group(device=torch.device("cuda" if plan.resources.gpus else "cpu")), resume, on_step
        )
    with closing(stream):
        for checkpoint in stream:
            if storage:
                storage.save(checkpoint)
            yield checkpoint
