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
    """On a loopback Ray they meet in a file: torch's own store listens on every interface and asks DNS."""
    if gpus:
        return TorchConfig(backend="nccl")
    alone = [node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]] == [LOOPBACK]
    return _ThroughFile(backend="gloo", folder=scratch) if alone else TorchConfig(backend="gloo")


class _FileBackend(Backend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        meeting, size = (backend_config.folder / uuid.uuid4().hex).as_uri(), len(worker_group)
        joining = (worker_group.execute_single_async(r, _join, meeting, r, size) for r in range(size))
        ray.get(list(joining))


@dataclass
class _ThroughFile(TorchConfig):
    folder: Path = Path()

    @property
    def backend_cls(self) -> type[Backend]:
        return _FileBackend


def _join(meeting: str, rank: int, size: int) -> None:
    dist.init_process_group("gloo", meeting, rank=rank, world_size=size)
