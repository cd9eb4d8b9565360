"""Runs `fit` on Ray Train DDP workers, and yields the same checkpoints as a single-process `fit`."""

import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ray
import ray.train
import torch
import torch.distributed as dist
from ray.exceptions import RayActorError
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer, get_device
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from gpan.core.distributed_context import DistributedContext
from gpan.core.environment import LOOPBACK
from gpan.core.errors import TrainingError
from gpan.core.memory import trim_heap
from gpan.distributed.checkpoint_channel import PART_BYTES, CheckpointChannel
from gpan.distributed.cluster import MAX_RESTARTS, pickle_by_value
from gpan.distributed.ray_internals import release_orphaned_workers
from gpan.distributed.resources import Resources
from gpan.training.checkpoint import Checkpoint
from gpan.training.trainer import OnStep

POLL_SECONDS = 0.5
STOP_SECONDS = 30

Fit = Callable[[DistributedContext, Checkpoint | None, OnStep | None], Generator[Checkpoint]]


def fit_on_workers(
    fit: Fit, model_class: type, resources: Resources, resume: Checkpoint | None, on_step: OnStep | None
) -> Generator[Checkpoint]:
    """Train on DDP workers, and yield each epoch's checkpoint.

    Workers pause after an epoch until the next is requested, so closing the generator stops them at once.
    """
    trim_heap()  # this process only waits from here on, and the workers may need what it has freed
    pickle_by_value(model_class)
    this_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    channel: Any = ray.remote(CheckpointChannel).options(num_cpus=0, scheduling_strategy=this_node).remote()
    if resume:
        put_checkpoint(channel, resume)
    ended: Future[None] = Future()
    # `fit` holds the data, and reaches the workers through the object store.
    thread = threading.Thread(target=_run_torch_trainer, args=(fit, resources, channel, ended), daemon=True)
    thread.start()
    between_epochs = False
    try:
        while True:
            had_ended = ended.done()
            message, steps = ray.get(channel.read.remote(POLL_SECONDS))
            if not steps[1]:  # no worker has begun
                release_orphaned_workers()
            elif on_step:
                on_step(*steps)
            if isinstance(message, Exception):
                raise message
            if message and (checkpoint := get_checkpoint(channel)):
                between_epochs = True
                yield checkpoint
                if checkpoint.history.finished:
                    return
                for tensors in (checkpoint.weights, checkpoint.optimizer, checkpoint.earlier_best):
                    tensors.clear()  # the caller would hold them for an epoch
                between_epochs = False
                channel.resume_training.remote()
            elif had_ended:
                raise TrainingError(f"The workers failed: {ended.exception()}")
    finally:
        ray.kill(channel)
        thread.join(STOP_SECONDS if between_epochs else 0)


def _run_torch_trainer(fit: Fit, resources: Resources, channel: Any, ended: Future[None]) -> None:
    try:
        with tempfile.TemporaryDirectory(prefix="gpan-train-", ignore_cleanup_errors=True) as scratch:
            TorchTrainer(
                partial(_worker_loop, [ray.put(fit)], channel),
                torch_config=process_group(bool(resources.gpus), Path(scratch)),
                scaling_config=ray.train.ScalingConfig(
                    num_workers=resources.workers,
                    use_gpu=bool(resources.gpus),
                    resources_per_worker=resources.bundle,
                ),
                run_config=ray.train.RunConfig(
                    name=uuid.uuid4().hex,
                    storage_path=scratch,
                    failure_config=ray.train.FailureConfig(  # type: ignore[call-arg]
                        max_failures=MAX_RESTARTS, controller_failure_limit=MAX_RESTARTS
                    ),
                ),
            ).fit()
        ended.set_result(None)
    except Exception as error:
        ended.set_exception(error)


def _worker_loop(fit_ref: list[Any], channel: Any) -> None:
    """One DDP worker's training. `fit_ref` is a list of one ObjectRef, which Ray leaves unresolved."""
    context = ray.train.get_context()
    ddp = DistributedContext(context.get_world_rank(), context.get_world_size(), get_device())
    try:
        resume = get_checkpoint(channel)
    except RayActorError:
        return
    fit: Fit = ray.get(fit_ref[0])
    is_rank_zero, last_report = ddp.rank == 0, 0.0

    def report_steps(done: int, total: int) -> None:
        nonlocal last_report
        if is_rank_zero and (time.monotonic() - last_report > POLL_SECONDS or done == total):
            last_report = time.monotonic()
            channel.report_steps.remote(done, total)

    try:
        # A worker may have died between handing in the last checkpoint and saying so.
        for checkpoint in [resume] if resume and resume.history.finished else fit(ddp, resume, report_steps):
            stop = is_rank_zero and not _send_checkpoint(channel, checkpoint)
            if ddp.sum_(torch.tensor(int(stop), device=ddp.device)):
                return
            del checkpoint  # else it would hold the optimiser's state during the ranker's fit
    except TrainingError as error:
        ray.get(channel.fail.remote(error))
        raise  # the others may be waiting for this worker; the restart that follows finds the channel gone


def _send_checkpoint(channel: Any, checkpoint: Checkpoint) -> bool:
    """Send a checkpoint to the driver and wait. Returns False if the driver has closed the channel."""
    try:
        put_checkpoint(channel, checkpoint)
        ray.get(channel.end_epoch.remote())
    except RayActorError:
        return False
    return True


def put_checkpoint(channel: Any, checkpoint: Checkpoint) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint.save(path := Path(scratch, "checkpoint"))
        file, size = path.open("rb"), path.stat().st_size
    with file:
        for start in range(0, size, PART_BYTES):
            ray.get(channel.put_part.remote(start, file.read(PART_BYTES), size))


def get_checkpoint(channel: Any) -> Checkpoint | None:
    """The channel's latest, if it has one."""
    with tempfile.NamedTemporaryFile() as file:
        while part := ray.get(channel.get_part.remote(file.tell())):
            file.write(part)
        file.flush()
        return Checkpoint.load(Path(file.name)) if file.tell() else None


def process_group(gpus: bool, scratch: Path) -> TorchConfig:
    """How the workers find each other: by NCCL on GPUs, by gloo on CPUs.

    A loopback-only Ray uses a file store, since torch's TCP store listens on every interface and queries DNS.
    """
    if gpus:
        return TorchConfig(backend="nccl")
    loopback_only = [node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]] == [LOOPBACK]
    return _FileStoreConfig(backend="gloo", folder=scratch) if loopback_only else TorchConfig(backend="gloo")


class _FileStoreBackend(Backend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        init_method, world_size = (backend_config.folder / uuid.uuid4().hex).as_uri(), len(worker_group)
        pending = (
            worker_group.execute_single_async(r, _init_process_group, init_method, r, world_size)
            for r in range(world_size)
        )
        ray.get(list(pending))


@dataclass
class _FileStoreConfig(TorchConfig):
    folder: Path = Path()

    @property
    def backend_cls(self) -> type[Backend]:
        return _FileStoreBackend


def _init_process_group(init_method: str, rank: int, world_size: int) -> None:
    dist.init_process_group("gloo", init_method, rank=rank, world_size=world_size)
