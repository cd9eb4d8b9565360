"""What the benchmarks share: interleaved timing, peak memory, and a table with the hardware."""

import resource
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch


def medians(work: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Seconds for each piece of work, taken in turns so that a change in the machine hits all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(rounds + 1):
        for name, run in work.items():
            started = now()
            run()
            seconds[name].append(now() - started)
    return {name: statistics.median(taken[1:]) for name, taken in seconds.items()}


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cpu = torch.cpu.get_capabilities()
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_initialized() else ""
    print(f"\n{cpu['cpu_name']}, {cpu['num_physical_cores']} cores{gpu}; torch {torch.__version__}\n")
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
