"""Runs `fit` on Ray Train DDP workers, and yields the same checkpoints as a single-process `fit`."""

import tempfile
import threading
import time
import uuid
from collections.abc import Generator
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import ray
import ray.train
import torch
from ray.exceptions import RayActorError
from ray.train.torch import TorchTrainer, get_device
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from gpan.core.distributed_context import DistributedContext
from gpan.core.errors import TrainingError
from gpan.core.memory import trim_heap
from gpan.distributed.checkpoint_channel import CheckpointChannel
from gpan.distributed.checkpoint_message import pack, unpack
from gpan.distributed.cluster import MAX_RESTARTS, pickle_by_value
from gpan.distributed.plan import TrainingPlan
from gpan.distributed.ray_internals import release_orphaned_workers
from gpan.distributed.rendezvous import process_group
from gpan.training.checkpoint import Checkpoint
from gpan.training.trainer import OnStep

POLL_SECONDS = 0.5
STOP_SECONDS = 30


def fit_on_workers(
    plan: TrainingPlan, resume: Checkpoint | None, on_step: OnStep | None
) -> Generator[Checkpoint]:
    """Train on DDP workers, and yield each epoch's checkpoint.

    Workers pause after an epoch until the next is requested, so closing the generator stops them at once.
    """
    trim_heap()  # this process only waits from here on, and the workers may need what it has freed
    pickle_by_value(plan.model_class)
    this_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    start = pack(resume) if resume else None
    channel: Any = (
        ray.remote(CheckpointChannel).options(num_cpus=0, scheduling_strategy=this_node).remote(start)
    )
    ended: Future[None] = Future()
    # The plan holds the data, and reaches the workers through the object store.
    thread = threading.Thread(target=_run_torch_trainer, args=(plan, channel, ended), daemon=True)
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
            if message:
                checkpoint, message = unpack(message), None  # which frees Ray's copy
                between_epochs = True
                yield checkpoint
                if checkpoint.history.finished:
                    return
                between_epochs = False
                channel.resume_training.remote()
            elif had_ended:
                raise TrainingError(f"The workers failed: {ended.exception()}")
    finally:
        ray.kill(channel)
        thread.join(STOP_SECONDS if between_epochs else 0)


def _run_torch_trainer(plan: TrainingPlan, channel: Any, ended: Future[None]) -> None:
    resources = plan.resources
    try:
        with tempfile.TemporaryDirectory(prefix="gpan-train-", ignore_cleanup_errors=True) as scratch:
            TorchTrainer(
                partial(_worker_loop, [ray.put(plan)], channel),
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


def _worker_loop(plan_ref: list[Any], channel: Any) -> None:
    """One DDP worker's training. `plan_ref` is a list of one ObjectRef, which Ray leaves unresolved."""
    context = ray.train.get_context()
    ddp = DistributedContext(context.get_world_rank(), context.get_world_size(), get_device())
    try:
        resume = unpack(message) if (message := ray.get(channel.latest.remote())) else None
    except RayActorError:
        return
    plan: TrainingPlan = ray.get(plan_ref[0])
    is_rank_zero, last_report = ddp.rank == 0, 0.0

    def report_steps(done: int, total: int) -> None:
        nonlocal last_report
        if is_rank_zero and (time.monotonic() - last_report > POLL_SECONDS or done == total):
            last_report = time.monotonic()
            channel.report_steps.remote(done, total)

    try:
        for checkpoint in plan.fit(ddp, resume, report_steps):
            stop = is_rank_zero and not _send_checkpoint(channel, checkpoint)
            if ddp.sum_(torch.tensor(int(stop), device=ddp.device)):
                return
    except TrainingError as error:
        ray.get(channel.fail.remote(error))
        raise  # the others may be waiting for this worker; the restart that follows finds the channel gone


def _send_checkpoint(channel: Any, checkpoint: Checkpoint) -> bool:
    """Send a checkpoint to the driver and wait. Returns False if the driver has closed the channel."""
    try:
        ray.get(channel.send.remote(pack(checkpoint)))
    except RayActorError:
        return False
    return True
