"""Loading a log, with its remote files parsed on the cluster where there is one."""

import copy
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gpan.catalog.data import Data, load
from gpan.core.config import RunConfig
from gpan.core.errors import InputError, TrainingError
from gpan.events.log import Log
from gpan.ingest.files import File
from gpan.ingest.forgotten import Forgotten
from gpan.ingest.parsed import Parsed

FILES_AHEAD = 32
"""Parsed before the driver has taken them. More would only wait in the object store."""


def in_cluster() -> bool:
    return bool(
        os.environ.get("RAY_ADDRESS") or ("ray" in sys.modules and sys.modules["ray"].is_initialized())
    )


def load_log(
    data: Data,
    config: RunConfig,
    *,
    test: Data | None = None,
    columns: str | None = None,
    forgotten: Forgotten | None = None,
) -> Log:
    remote_map = _on_ray if in_cluster() else None
    return load(data, config, test=test, columns=columns, remote_map=remote_map, forgotten=forgotten)


def _on_ray(parse: Callable[[File], Parsed], files: Sequence[File]) -> Iterator[Parsed]:
    """A task a file. Each node fetches its files itself."""
    import ray  # a local read never pays for importing it
    from ray.exceptions import RayError

    from gpan.distributed.cluster import connect

    def work(file: File) -> Parsed | InputError:
        try:
            parsed = parse(file)
        except InputError as error:
            return error
        parsed.facts.notes.append(["parsed on", f"Ray node {ray.get_runtime_context().get_node_id()[:8]}"])
        return parsed

    with connect() as cluster:
        if not any(node.get("CPU") for node in cluster.nodes):  # scaled to zero, and not worth a node's start
            yield from map(parse, files)
            return
        task: Any = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(work)
        ahead = max(FILES_AHEAD, 2 * int(ray.cluster_resources()["CPU"]))
        running, waiting = deque(task.remote(file) for file in files[:ahead]), deque(files[ahead:])
        try:
            while running:
                if isinstance(parsed := ray.get(running.popleft()), InputError):
                    raise parsed
                running.extend([task.remote(waiting.popleft())] if waiting else [])
                yield copy.deepcopy(parsed)  # out of the object store, which goes with the connection
        except RayError as error:
            raise TrainingError(f"Parsing on the cluster failed: {error}") from None
        finally:
            for reference in running:
                ray.cancel(reference)
