"""`fit` on Ray Train workers, seen from outside as the same stream of checkpoints."""

import pickle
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

from gpan.core.checkpoint import Checkpoint
from gpan.core.distributed_context import DistributedContext
from gpan.core.errors import TrainingError
from gpan.core.trainer import OnStep
from gpan.distributed.checkpoint_channel import CheckpointChannel
from gpan.distributed.cluster import RESTARTS, ship_by_value
from gpan.distributed.plan import TrainingPlan
from gpan.distributed.ray_internals import release_orphaned_workers
from gpan.distributed.rendezvous import process_group

POLL_SECONDS = 0.5
STOP_SECONDS = 30


def fit_on_workers(
    plan: TrainingPlan, resume: Checkpoint | None, on_step: OnStep | None
) -> Generator[Checkpoint]:
    """Workers wait after each epoch until the next is asked for, so closing this stops them at once."""
    ship_by_value(plan.model_class)
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    start = pickle.dumps(resume) if resume else None
    channel: Any = ray.remote(CheckpointChannel).options(num_cpus=0, scheduling_strategy=here).remote(start)
    ended: Future[None] = Future()
    # The plan holds the data, and reaches the workers through the object store.
    thread = threading.Thread(target=_launch, args=(plan, channel, ended), daemon=True)
    thread.start()
    stops_soon = False
    try:
        while True:
            was_over = ended.done()
            letter, steps = ray.get(channel.read.remote(POLL_SECONDS))
            if not steps[1]:  # no worker has begun
                release_orphaned_workers()
            elif on_step:
                on_step(*steps)
            if isinstance(letter, Exception):
                raise letter
            if letter:
                checkpoint: Checkpoint = pickle.loads(letter)
                stops_soon = True
                yield checkpoint
                if checkpoint.history.finished:
                    return
                stops_soon = False
                channel.resume_training.remote()
            elif was_over:
                raise TrainingError(f"The workers failed: {ended.exception()}")
    finally:
        ray.kill(channel)
        thread.join(STOP_SECONDS if stops_soon else 0)


def _launch(plan: TrainingPlan, channel: Any, ended: Future[None]) -> None:
    resources = plan.resources
    try:
        with tempfile.TemporaryDirectory(prefix="gpan-train-", ignore_cleanup_errors=True) as scratch:
            TorchTrainer(
                partial(_work, [ray.put(plan)], channel),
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
                        max_failures=RESTARTS, controller_failure_limit=RESTARTS
                    ),
                ),
            ).fit()
        ended.set_result(None)
    except Exception as error:
        ended.set_exception(error)


def _work(boxed_plan: list[Any], channel: Any) -> None:
    context = ray.train.get_context()
    ddp = DistributedContext(context.get_world_rank(), context.get_world_size(), get_device())
    try:
        resume = ray.get(channel.latest.remote())
    except RayActorError:
        return
    plan: TrainingPlan = ray.get(boxed_plan[0])
    leads, counted = ddp.rank == 0, 0.0

    def count(done: int, total: int) -> None:
        nonlocal counted
        if leads and (time.monotonic() - counted > POLL_SECONDS or done == total):
            counted = time.monotonic()
            channel.count.remote(done, total)

    try:
        for checkpoint in plan.fit(ddp, pickle.loads(resume) if resume else None, count):
            stop = leads and not _hand_over(channel, checkpoint)
            if ddp.sum_(torch.tensor(int(stop), device=ddp.device)):
                return
    except TrainingError as error:
        ray.get(channel.fail.remote(error))
        raise  # the others may be waiting for this worker; the restart that follows finds no mailbox


def _hand_over(channel: Any, checkpoint: Checkpoint) -> bool:
    try:
        ray.get(channel.send.remote(pickle.dumps(checkpoint)))
    except RayActorError:
        return False
    return True
