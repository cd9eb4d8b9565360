"""The CPUs, GPUs and workers that a run requests, and those that this machine can give it."""

import math
import re
import warnings
from dataclasses import dataclass

import joblib
import psutil
import torch

from gpan.core.errors import InputError

MAX_THREADS = 8
"""A batch's matrices are too small to keep more threads busy."""


@dataclass(frozen=True)
class Resources:
    """`workers` DDP workers, each with `cpus` cores and `gpus` GPUs. None is chosen from the hardware."""

    workers: int = 1
    cpus: float | None = None
    gpus: float | None = None

    def __post_init__(self) -> None:
        if self.workers < 1:
            raise InputError(f"--workers must be at least 1, not {self.workers}.")
        if self.cpus is not None and not (0.01 <= self.cpus < 1 or (self.cpus >= 1 and self.cpus % 1 == 0)):
            raise InputError(f"--cpus must be a whole number or a fraction of one core, not {self.cpus:g}.")
        if self.gpus is not None and not (self.gpus == 0 or 0.01 <= self.gpus <= 1):
            raise InputError(
                f"--gpus is for each worker and must be 0, a fraction or 1, not {self.gpus:g}. "
                "For several GPUs give --gpus 1 --workers N."
            )
        if self.workers > 1 and self.gpus and self.gpus < 1:
            raise InputError("DDP workers cannot share a GPU. Give --gpus 1, or --workers 1.")

    @property
    def threads(self) -> int:
        return math.ceil(self.cpus or 1)

    @property
    def bundle(self) -> dict[str, float]:
        """One worker's resources, as a Ray placement group bundle."""
        return {"CPU": self.cpus or 1} | ({"GPU": self.gpus} if self.gpus else {})

    def __str__(self) -> str:
        each = " and ".join(
            f"{amount:g} {resource}{'s' * (amount > 1)}" for resource, amount in self.bundle.items()
        )
        return f"1 worker with {each}" if self.workers == 1 else f"{self.workers} workers with {each} each"


def free_cores() -> int:
    """The number of idle cores that this process may use. Oversubscribed threads slow training badly."""
    idle = psutil.cpu_count() * (1 - psutil.cpu_percent(interval=0.3) / 100)  # type: ignore[operator]
    return max(1, min(int(joblib.cpu_count(only_physical_cores=True)), round(idle), MAX_THREADS))


def gpu_problem() -> str | None:
    """Why torch cannot train on a GPU here, or None if it can. It allocates nothing on the GPU."""
    with warnings.catch_warnings(record=True) as caught:  # torch gives an old driver's details as a warning
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
    if not is_available:
        if not (torch.version.cuda or torch.version.hip):
            return f"torch {torch.__version__} was built without CUDA"
        cause = str(caught[0].message).partition(" (Triggered")[0] if caught else "no device is visible"
        return f"torch {torch.__version__} cannot start CUDA {torch.version.cuda} ({cause})"
    built_for = [
        int(found[1]) for arch in torch.cuda.get_arch_list() if (found := re.match(r"sm_(\d+)", arch))
    ]
    for device in range(torch.cuda.device_count()) if built_for else ():
        major, minor = torch.cuda.get_device_capability(device)
        if 10 * major + minor < min(built_for):
            return (
                f"torch {torch.__version__} needs compute capability {min(built_for) / 10:.1f}, "
                f"and the GPU has {major}.{minor}"
            )
    return None
