"""The CPUs, GPUs and workers that a run requests."""

import math
from dataclasses import dataclass

import joblib
import psutil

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
