"""Connects to Ray or starts it, and checks that the cluster has the capacity for a run."""

import logging
import os
import socket
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlsplit

import psutil
import ray
from ray.exceptions import RayError
from ray.util import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from gpan.catalog.plugins import source_of
from gpan.core.environment import LOOPBACK, environment
from gpan.core.errors import InputError, redacted
from gpan.core.version import PACKAGE
from gpan.distributed.local import USER_HOME, ray_environment
from gpan.distributed.ray_internals import is_launching_nodes, keeping_loopback, node_address_option
from gpan.distributed.resources import MAX_THREADS, Resources, gpu_problem
from gpan.training.progress import Progress

LAUNCH_SECONDS = 20
"""How long to wait for a node launch before concluding that no autoscaler can add one."""
WAIT_SECONDS = 15 * 60
PROCESS_BYTES = 500_000_000
"""What a worker takes with torch loaded and no data."""
MAX_RESTARTS = 3
TOO_MANY_RESTARTS = (
    f"Its process died {MAX_RESTARTS + 1} times: out of memory, or gpan is missing on its node."
)

_RAY_SETTINGS = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the newer reporter prints a banner even when told to be silent
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "RAY_DATA_USAGE_DISABLED": "1",  # its usage report would query a Prometheus server
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "300",
}
_started_here: list[bool] = []
"""Has an entry while this process runs a Ray of its own, so that a nested `connect` knows."""


@dataclass(frozen=True)
class Cluster:
    """The Ray cluster that this process is connected to."""

    is_local: bool
    """Started by this process, and so unable to grow."""

    @property
    def nodes(self) -> list[Mapping[str, float]]:
        return [node["Resources"] for node in ray.nodes() if node["Alive"]]

    def workers_that_fit(self, resources: Resources, memory: int = 0) -> int:
        """How many such workers the live nodes could hold, ignoring what is in use. `memory` is in bytes."""
        needs = (resources.bundle | ({"memory": memory} if memory else {})).items()
        return sum(min(int(node.get(resource, 0) / n + 1e-6) for resource, n in needs) for node in self.nodes)

    def runs_that_fit(self, resources: Resources, training_memory: int) -> int:
        """How many runs to have at a time. Never none, since the memory is only an estimate."""
        return max(1, self.workers_that_fit(resources, PROCESS_BYTES + training_memory) // resources.workers)

    def resolve_resources(
        self, requested: Resources, progress: Progress, *, concurrent_runs: bool
    ) -> Resources:
        """Fill in the CPUs and GPUs left unset, after waiting for the cluster to scale up if it must.

        A single run gets as many cores as fit. With `concurrent_runs`, each worker keeps the default of one.
        """
        asked, had_gpus = requested, bool(self._gpu_nodes())
        requested = self._with_gpus(asked, progress)
        if self.workers_that_fit(requested) < requested.workers:
            self._require_capacity(requested, progress)
            if not had_gpus and self._gpu_nodes():  # the cluster was scaled to zero
                return self.resolve_resources(asked, progress, concurrent_runs=concurrent_runs)
        elif not self.is_local and _is_busy(requested):
            progress.message("The cluster is busy; this run starts when there is room for it.")
        if requested.cpus is None and not concurrent_runs:
            candidates = (replace(requested, cpus=cpus) for cpus in range(MAX_THREADS, 0, -1))
            return next(
                candidate for candidate in candidates if self.workers_that_fit(candidate) >= requested.workers
            )
        return requested

    def _gpu_nodes(self) -> list[str]:
        return [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]

    def _with_gpus(self, requested: Resources, progress: Progress) -> Resources:
        """`requested` with `gpus` set: by default 1 if the live nodes have GPUs that torch can use."""
        if requested.gpus == 0 or not (nodes := self._gpu_nodes()):
            return replace(requested, gpus=requested.gpus or 0.0)
        if not (problem := gpu_problem() if self.is_local else _gpu_problem_on(nodes)):
            return replace(requested, gpus=requested.gpus or 1.0)
        if requested.gpus:
            raise InputError(
                f"Ray counts a GPU, but {problem}. Install a torch that fits it, or give --gpus 0."
            )
        progress.message(f"Using CPUs: Ray counts a GPU, but {problem}.")
        return replace(requested, gpus=0.0)

    def _require_capacity(self, requested: Resources, progress: Progress) -> None:
        reason = "" if self.is_local else self._wait_for_autoscaler(requested, progress)
        if self.workers_that_fit(requested) < requested.workers:
            available = " and ".join(f"{sum(n.get(k, 0) for n in self.nodes):g} {k}s" for k in ("CPU", "GPU"))
            where = "this machine" if self.is_local else "the cluster"
            raise InputError(
                f"Cannot place {requested}: {where} has {available}{reason}. "
                "Lower --workers, --cpus or --gpus."
            )

    def _wait_for_autoscaler(self, requested: Resources, progress: Progress) -> str:
        """Request the resources and wait for nodes. Returns why it gave up, or an empty string."""
        progress.message(
            f"Asking for {requested}; nodes that launch are awaited for {WAIT_SECONDS // 60} minutes."
        )
        demand = placement_group([requested.bundle] * requested.workers)
        started = last_launch = time.monotonic()
        try:
            while self.workers_that_fit(requested) < requested.workers:
                if is_launching_nodes():
                    last_launch = time.monotonic()
                if time.monotonic() - last_launch > LAUNCH_SECONDS:
                    return ", and is launching no node"
                if time.monotonic() - started > WAIT_SECONDS:
                    return f" after {WAIT_SECONDS // 60} minutes of waiting"
                time.sleep(1)
        finally:
            remove_placement_group(demand)
        return ""


def _gpu_problem_on(nodes: list[str]) -> str | None:
    """The first reason why torch cannot use the GPUs of one of `nodes`.

    The tasks reserve nothing, so they run on a busy node too, and Ray hides no GPU from them.
    """
    task: Any = ray.remote(num_cpus=0, max_calls=1)(gpu_problem)
    answers = [
        task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote()
        for node in nodes
    ]
    for answer in answers:
        with suppress(RayError):  # a node that has just gone is no reason to leave the others' GPUs idle
            if problem := ray.get(answer):
                return str(problem)
    return None


def _is_busy(requested: Resources) -> bool:
    free = ray.available_resources()
    return any(
        free.get(resource, 0) < amount * requested.workers for resource, amount in requested.bundle.items()
    )


@contextmanager
def connect() -> Iterator[Cluster]:
    """Connect to the current or RAY_ADDRESS cluster, or else start a local one for the block."""
    address = os.environ.get("RAY_ADDRESS") or "local"
    with ExitStack() as stack:
        stack.enter_context(environment(_RAY_SETTINGS))
        if ray.is_initialized():
            yield Cluster(is_local=bool(_started_here))
            return
        options: dict[str, Any] = {}
        if address == "local":
            options = {"include_dashboard": False, **node_address_option(LOOPBACK)}
            stack.enter_context(environment(ray_environment()))
            _started_here.append(True)
            stack.callback(_started_here.clear)
        else:
            _check_reachable(address)
        if address == "local" or _only_on_loopback(address):
            stack.enter_context(keeping_loopback())
        real_home = {"HOME": os.environ[USER_HOME]} if USER_HOME in os.environ else {}
        stack.callback(ray.shutdown)
        try:
            ray.init(
                address,
                runtime_env={"env_vars": real_home} if real_home else None,
                log_to_driver=False,
                logging_level=logging.ERROR,
                **options,
            )
        except ConnectionError as error:
            raise _no_cluster(address) from error
        os.environ.update(real_home)  # for cloud credentials
        yield Cluster(is_local=address == "local")


def _check_reachable(address: str) -> None:
    """Fail at once if nothing listens at `address`; Ray itself would retry for 15 minutes."""
    if address.startswith("http"):
        raise InputError(
            "RAY_ADDRESS names a job server. Submit a job to it, or move it to RAY_API_SERVER_ADDRESS."
        )
    try:
        endpoint = urlsplit(address if "://" in address else f"//{address}")
        if endpoint.port:  # `auto` has none
            socket.create_connection((endpoint.hostname, endpoint.port), timeout=10).close()
    except (OSError, ValueError) as error:
        raise _no_cluster(address) from error


def _only_on_loopback(address: str) -> bool:
    host, _, port = address.rpartition(":")
    if host not in (LOOPBACK, "localhost"):
        return False
    listening = [c.laddr for c in psutil.net_connections() if c.status == psutil.CONN_LISTEN]
    return any(
        endpoint and str(endpoint[1]) == port and endpoint[0].endswith(LOOPBACK) for endpoint in listening
    )


def _no_cluster(address: str) -> InputError:
    return InputError(redacted(f"No Ray cluster answers at RAY_ADDRESS={address}. Start it, or unset that."))


def pickle_by_value(model_class: type) -> None:
    """Have Ray send a user's model code to the workers, which can import only installed packages."""
    source = source_of(model_class)
    if source and source != PACKAGE.resolve() and "site-packages" not in source.parts:
        module = sys.modules.get(
            model_class.__module__.partition(".")[0], sys.modules[model_class.__module__]
        )
        ray.cloudpickle.register_pickle_by_value(module)
