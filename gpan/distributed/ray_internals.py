"""Every use of Ray's private API. tests/distributed/test_ray_internals.py checks each against a real Ray."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray._private import ray_constants, state
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.core.generated import gcs_pb2
from ray.experimental.internal_kv import _internal_kv_get
from ray.util.placement_group import PlacementGroup, remove_placement_group


def node_address_option(address: str) -> dict[str, Any]:
    """The keyword of `ray.init` that binds a new cluster to `address`."""
    return {"_node_ip_address": address}


@contextmanager
def keeping_loopback() -> Iterator[None]:
    """Stop Ray from swapping 127.0.0.1 for the outward address.

    Its public switch is a variable that it reads on import, which the user's program may have done already.
    """
    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before


def is_launching_nodes() -> bool:
    """Whether nodes are on their way. Ray's two autoscalers say so in different places."""
    if is_autoscaler_v2():
        status = vars(get_cluster_status(ray.get_runtime_context().gcs_address))
    else:
        report = _internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS)
        status = json.loads(report or "{}").get("autoscaler_report", {})
    return bool(status.get("pending_launches") or status.get("pending_nodes"))


def actor_cleanup(tune_controller: Any) -> Callable[[], None]:
    """A function that ends a Tune run's actors. After Ctrl-C, Tune would leave them holding the cluster."""
    cleanup: Callable[[], None] = tune_controller._tune_controller._actor_manager.cleanup
    return cleanup


def release_orphaned_workers() -> None:
    """Free the CPUs and GPUs that Ray Train reserved, in this job, for a process that has since died.

    Ray Train's own cleaner asks the dashboard, which a cluster may not have. The reservation then lasts as
    long as the job, and the run that should go on waits for ever.
    """
    controllers = _train_controllers("DEAD")
    if not controllers:
        return
    for entry in state.state._connect_and_get_accessor().get_placement_group_table():
        group = gcs_pb2.PlacementGroupTableData.FromString(entry)  # type: ignore[attr-defined]
        if group.creator_actor_id.hex() in controllers and group.state != group.REMOVED:
            remove_placement_group(PlacementGroup(ray.PlacementGroupID(group.placement_group_id)))


def release_workers_of_killed_trials(seconds: float = 10) -> None:
    """`release_orphaned_workers`, once the controllers of just killed trials have died with them."""
    deadline = time.monotonic() + seconds
    while _train_controllers("ALIVE") and time.monotonic() < deadline:
        time.sleep(0.2)
    release_orphaned_workers()


def _train_controllers(actor_state: str) -> set[str]:
    actors = state.actors(
        job_id=ray.get_runtime_context().worker.current_job_id, actor_state_name=actor_state
    )
    return {actor_id for actor_id, actor in actors.items() if actor["ActorClassName"] == "TrainController"}
