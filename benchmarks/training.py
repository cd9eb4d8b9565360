"""Training speed as `fit` delivers it, batching included, on one worker or several."""

import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from timing import now
from torch import multiprocessing

from gpan.catalog.models import model_class
from gpan.core.config import RunConfig
from gpan.core.dataset import Dataset
from gpan.core.distributed_context import DistributedContext
from gpan.core.model import Model
from gpan.training.trainer import build_model, fit, steps_per_epoch

WARM_UP = 5


def examples_per_second(
    config: RunConfig, data: Dataset[Any], steps: int, group: DistributedContext | None = None
) -> float:
    return speed_of(with_statistics(config, data), data, steps, group or DistributedContext())


def with_statistics(config: RunConfig, data: Dataset[Any]) -> Model[Any]:
    model = build_model(model_class(config.name), config, data.sizes)
    model.fit_statistics(data.train)
    return model


def speed_of(model: Model[Any], data: Dataset[Any], steps: int, group: DistributedContext) -> float:
    """Examples a second, for a model `with_statistics`."""
    times = []

    def tick(done: int, total: int) -> None:
        if done in (WARM_UP, WARM_UP + steps):
            times.append(now())
        if len(times) == 2:
            raise InterruptedError

    with suppress(InterruptedError):
        list(fit(model, data, group, on_step=tick, has_statistics=True))
    examples = len(model.task.train_indices(model, data.train))
    batch = examples / steps_per_epoch(examples, model.config.train)
    return steps * batch / (times[1] - times[0])


def speeds_in_turns(
    cases: Sequence[tuple[Model[Any], Dataset[Any]]], steps: int, rounds: int, group: DistributedContext
) -> list[list[float]]:
    """For each case, the median examples a second of rank 0 alone and of the whole `group`.

    They take turns, so that a change in the machine hits all alike.
    """
    found = np.zeros((rounds, len(cases), 2))
    for speeds in found:
        for own, (model, data) in zip(speeds, cases, strict=True):
            if group.rank == 0:
                own[0] = speed_of(model, data, steps, DistributedContext())
            dist.barrier()
            own[1] = speed_of(model, data, steps, group)
    return np.median(found, 0).tolist()


def on_workers(size: int, work: Callable[..., Any], *arguments: object) -> Any:
    """What rank 0 of `size` fresh one-thread processes gets from `work(*arguments, group)`."""
    with tempfile.TemporaryDirectory() as folder:
        multiprocessing.spawn(_worker, (size, Path(folder), work, arguments), nprocs=size)
        return torch.load(Path(folder, "result"))


def _worker(rank: int, size: int, folder: Path, work: Callable[..., Any], arguments: tuple[object]) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "rendezvous").as_uri(), rank=rank, world_size=size)
    result = work(*arguments, DistributedContext(rank, size))
    if rank == 0:
        torch.save(result, folder / "result")
    dist.destroy_process_group()
