"""Joining or starting Ray, and finding out whether a run can ever be placed on it."""

import json
import logging
import os
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlsplit

import psutil
import ray
from ray._private import ray_constants
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.experimental.internal_kv import _internal_kv_get
from ray.util import placement_group, remove_placement_group

from gpan.core.errors import InputError, TrainingError
from gpan.core.redaction import redacted
from gpan.ops.loopback import LOOPBACK, USER_HOME, ray_environment
from gpan.ops.progress import Progress
from gpan.ops.resources import MAX_THREADS, Resources
from gpan.ops.storage import Storage

LAUNCH_SECONDS = 20
"""An autoscaler that has launched nothing by then is absent or at its limit."""
WAIT_SECONDS = 15 * 60
LOOK_SECONDS = 10
RESTARTS = 3
KEEPS_DYING = f"Its process died {RESTARTS + 1} times: out of memory, or gpan is missing on its node."

_RAY_SETTINGS = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the newer reporter prints a banner even when told to be silent
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "300",
}


@dataclass(frozen=True)
class Cluster:
    own: bool
    """Started by this process, and so unable to grow."""

    @property
    def nodes(self) -> list[Mapping[str, float]]:
        return [node["Resources"] for node in ray.nodes() if node["Alive"]]

    def workers_that_fit(self, resources: Resources) -> int:
        needs = resources.bundle.items()
        return sum(min(int(node.get(kind, 0) / n + 1e-6) for kind, n in needs) for node in self.nodes)

    def provide(self, asked: Resources, progress: Progress, *, side_by_side: bool) -> Resources:
        """`asked` with its gaps filled from the hardware, once the cluster has room for it."""
        if asked.gpus is None:
            asked = replace(asked, gpus=float(any(node.get("GPU") for node in self.nodes)))
        if self.workers_that_fit(asked) < asked.workers:
            self._await_nodes(asked, progress)
        elif not self.own and _in_use(asked):
            progress.say("The cluster is busy; this run starts when there is room for it.")
        if asked.cpus is None and not side_by_side:
            fits = (replace(asked, cpus=cpus) for cpus in range(MAX_THREADS, 0, -1))
            return next(wide for wide in fits if self.workers_that_fit(wide) >= asked.workers)
        return asked

    def _await_nodes(self, asked: Resources, progress: Progress) -> None:
        reason = "" if self.own else self._wait(asked, progress)
        if self.workers_that_fit(asked) < asked.workers:
            has = " and ".join(f"{sum(n.get(k, 0) for n in self.nodes):g} {k}s" for k in ("CPU", "GPU"))
            raise InputError(
                f"Cannot place {asked}: {'this machine' if self.own else 'the cluster'} has {has}{reason}. "
                "Lower --workers, --cpus or --gpus."
            )

    def _wait(self, asked: Resources, progress: Progress) -> str:
        """Show the demand to the autoscaler, if there is one. Returns why waiting ended, if in vain."""
        progress.say(f"Asking for {asked}; nodes that launch are awaited for {WAIT_SECONDS // 60} minutes.")
        demand = placement_group([asked.bundle] * asked.workers)
        started = last_launch = time.monotonic()
        try:
            while self.workers_that_fit(asked) < asked.workers:
                if _is_launching():
                    last_launch = time.monotonic()
                if time.monotonic() - last_launch > LAUNCH_SECONDS:
                    return ", and is launching no node"
                if time.monotonic() - started > WAIT_SECONDS:
                    return f" after {WAIT_SECONDS // 60} minutes of waiting"
                time.sleep(1)
        finally:
            remove_placement_group(demand)
        return ""


class Room:
    """Ray would wait for ever for nodes that are gone."""

    def __init__(self, cluster: Cluster, resources: Resources) -> None:
        self.cluster, self.resources = cluster, resources
        self.looked = self.had_room = time.monotonic()

    def check(self) -> None:
        if (now := time.monotonic()) - self.looked > LOOK_SECONDS:
            self.looked = now
            if self.cluster.workers_that_fit(self.resources) >= self.resources.workers:
                self.had_room = now
            elif now - self.had_room > WAIT_SECONDS:
                raise TrainingError(
                    f"The cluster has lost the nodes for {self.resources}. Resume when they are back."
                )


def within_reach(storage: Storage, driver: str) -> Storage | None:
    """`storage`, if this node can use it: it is shared, or this is the node `driver`."""
    return storage if storage.shared or ray.get_runtime_context().get_node_id() == driver else None


def _in_use(asked: Resources) -> bool:
    free = ray.available_resources()
    return any(free.get(kind, 0) < amount * asked.workers for kind, amount in asked.bundle.items())


def _is_launching() -> bool:
    """Whether nodes are on their way. Ray's two autoscalers say so in different places."""
    if is_autoscaler_v2():
        status = vars(get_cluster_status(ray.get_runtime_context().gcs_address))
    else:
        report = _internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS)
        status = json.loads(report or "{}").get("autoscaler_report", {})
    return bool(status.get("pending_launches") or status.get("pending_nodes"))


@contextmanager
def connect() -> Iterator[Cluster]:
    """The cluster that this process is in or was submitted to, else a local one for the block."""
    address = os.environ.get("RAY_ADDRESS") or "local"
    with ExitStack() as stack:
        stack.enter_context(_environment(_RAY_SETTINGS))
        if ray.is_initialized():
            yield Cluster(own=False)
            return
        options: dict[str, Any] = {}
        if address == "local":
            options = {"include_dashboard": False, "_node_ip_address": LOOPBACK}
            stack.enter_context(_environment(ray_environment()))
        else:
            _check_answers(address)
        if address == "local" or _only_on_loopback(address):
            # Else Ray swaps 127.0.0.1 for the outward address. It reads this switch when it is imported,
            # which the user's program may have done already.
            stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
            ray_constants.ENABLE_RAY_CLUSTER = False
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
        yield Cluster(own=address == "local")


def _check_answers(address: str) -> None:
    """Ray itself would keep trying for a quarter of an hour."""
    if address.startswith("http"):
        raise InputError(
            "RAY_ADDRESS names a job server. Submit a job to it, or move it to RAY_API_SERVER_ADDRESS."
        )
    try:
        place = urlsplit(address if "://" in address else f"//{address}")
        if place.port:  # `auto` has none
            socket.create_connection((place.hostname, place.port), timeout=10).close()
    except (OSError, ValueError) as error:
        raise _no_cluster(address) from error


def _only_on_loopback(address: str) -> bool:
    host, _, port = address.rpartition(":")
    if host not in (LOOPBACK, "localhost"):
        return False
    listening = [c.laddr for c in psutil.net_connections() if c.status == psutil.CONN_LISTEN]
    return any(place and str(place[1]) == port and place[0].endswith(LOOPBACK) for place in listening)


def _no_cluster(address: str) -> InputError:
    return InputError(redacted(f"No Ray cluster answers at RAY_ADDRESS={address}. Start it, or unset that."))


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
