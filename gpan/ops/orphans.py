"""Freeing the CPUs and GPUs that were reserved for the workers of a process that has died.

Ray Train has a cleaner of its own, but it asks the dashboard, which a cluster may not have. The reservation
then lasts as long as the job, and the run that should go on waits for ever.
"""

import ray
from ray._private import state
from ray.core.generated import gcs_pb2
from ray.util.placement_group import PlacementGroup, remove_placement_group


def release_orphans() -> None:
    """Only this job's, and only Ray Train's: the user's program may have reservations too."""
    dead = state.actors(job_id=ray.get_runtime_context().worker.current_job_id, actor_state_name="DEAD")
    controllers = {number for number, actor in dead.items() if actor["ActorClassName"] == "TrainController"}
    if not controllers:
        return
    for entry in state.state._connect_and_get_accessor().get_placement_group_table():
        group = gcs_pb2.PlacementGroupTableData.FromString(entry)  # type: ignore[attr-defined]
        if group.creator_actor_id.hex() in controllers and group.state != group.REMOVED:
            remove_placement_group(PlacementGroup(ray.PlacementGroupID(group.placement_group_id)))
