"""A study's runs as Ray tasks. Each trains, sending its history epoch by epoch, and then tests once."""

from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import ray
import torch
from ray.exceptions import RayError

from gpan.core.checkpoint import History
from gpan.core.config import RunConfig
from gpan.core.dataset import Dataset
from gpan.core.errors import explained
from gpan.ops.cluster import KEEPS_DYING, LOOK_SECONDS, RESTARTS, Cluster, Room, within_reach
from gpan.ops.plan import Plan, epochs
from gpan.ops.resources import Resources
from gpan.ops.storage import Storage
from gpan.ops.studying.children import Child
from gpan.studies.summary import Finished

Split = Callable[[RunConfig], Dataset[Any]]
News = History | Finished | str | None
"""None when a run starts, its history after an epoch, and at last its result or why it failed."""


def run_children(
    children: Sequence[Child],
    split: Split,
    metric: str,
    storage: Storage,
    cluster: Cluster,
    resources: Resources,
    at_once: int,
) -> Generator[tuple[Child, News]]:
    """Closing this stops the runs that are under way."""
    # A task that only starts workers must hold no CPU, or it could take the one that they wait for.
    needs = resources.bundle if resources.workers == 1 else {}
    # Asked for GPUs here, and not in `options`, Ray gives every task a fresh process with its own device.
    task: Any = ray.remote(num_cpus=needs.get("CPU", 0), num_gpus=needs.get("GPU", 0), max_retries=0)(_run)
    driver, room = ray.get_runtime_context().get_node_id(), Room(cluster, resources)
    waiting, deaths = deque(children), Counter[str]()
    live: dict[Any, Child] = {}
    try:
        while waiting or live:
            while waiting and len(live) < at_once:
                child = waiting.popleft()
                live[task.remote(child, split(child.config), metric, resources, storage, driver)] = child
                yield child, None
            ready: list[Any] = ray.wait(list(live), timeout=LOOK_SECONDS)[0]
            for stream in ready:
                child = live[stream]
                try:
                    news: Any = ray.get(next(stream))
                except RayError:  # its process or its node; it goes on from its checkpoint
                    deaths[child.name] += 1
                    if deaths[child.name] <= RESTARTS:
                        waiting.appendleft(live.pop(stream))
                        continue
                    news = KEEPS_DYING
                if not isinstance(news, History):
                    del live[stream]
                yield child, news
            room.check()
    finally:
        for stream in live:
            ray.cancel(stream, force=resources.workers == 1)  # killed, it could not release its workers


def _run(
    child: Child, data: Dataset[Any], metric: str, resources: Resources, storage: Storage, driver: str
) -> Iterator[News]:
    plan = Plan(child.config, data.without_test(), metric, resources, resources.workers > 1)
    try:
        with closing(epochs(plan, within_reach(storage.child(child.folder), driver))) as stream:
            for checkpoint in stream:
                yield checkpoint.history
        model = replace(plan, initial=checkpoint.best_weights).model().eval()
        torch.set_num_threads(resources.threads)
        with torch.no_grad():
            tested = model.examine(data.test)
        yield Finished(child.variant, child.config, checkpoint.history, *tested)
    except Exception as error:
        yield explained(error)
