"""How DDP workers find each other: NCCL on GPUs, gloo on CPUs."""

import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import torch.distributed as dist
from ray.train.backend import Backend
from ray.train.torch import TorchConfig

from gpan.core.environment import LOOPBACK


def process_group(gpus: bool, scratch: Path) -> TorchConfig:
    """The process group's config.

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
