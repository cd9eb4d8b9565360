"""What the benchmarks measure with: the time and memory of a tree of processes, and figures as text."""

import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

import numpy as np
import psutil

from gpan.core.intervals import Gain
from gpan.core.metrics import Metrics, metric_label

ROOT = Path(__file__).resolve().parents[1]
SAMPLE_SECONDS = 0.25


class Usage:
    """What this process's descendants use during a `with` block, and `with_own` this process too.

    It samples, since Ray's workers are not waited for, and so the system adds their time to nobody's.
    """

    def __init__(self, *, with_own: bool = True) -> None:
        self.peak_gb = 0.0
        self._with_own = with_own
        self._used: dict[psutil.Process, float] = {}
        self._times: list[float] = []
        self._totals: list[float] = []
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def __enter__(self) -> Self:
        self._sample(0)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()

    @property
    def cpu_seconds(self) -> float:
        return self._totals[-1] - self._totals[0]

    @property
    def wall_seconds(self) -> float:
        return self._times[-1] - self._times[0]

    def cpu_seconds_at(self, timestamp: float) -> float:
        return float(np.interp(timestamp, self._times, self._totals)) - self._totals[0]

    def _follow(self) -> None:
        while not self._ended.wait(SAMPLE_SECONDS):
            self._sample(time.thread_time())
        self._sample(time.thread_time())

    def _sample(self, sampling_seconds: float) -> None:
        own, private, shared = psutil.Process(), 0, 0
        for process in [own] * self._with_own + own.children(recursive=True):
            with suppress(psutil.Error):  # it has just ended
                times, memory = process.cpu_times(), process.memory_info()
                self._used[process] = times.user + times.system - sampling_seconds * (process is own)
                private += memory.rss - memory.shared
                shared = max(shared, memory.shared)  # libraries and Ray's object store count once
        self.peak_gb = max(self.peak_gb, (private + shared) / 1e9)
        self._times.append(time.time())
        self._totals.append(sum(self._used.values()))


def variables_for(checkout: Path, home: Path) -> dict[str, str]:
    """The environment of a process that runs that checkout of gpan on one thread, with a store in `home`."""
    return os.environ | store_in(home) | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}


def store_in(home: Path) -> dict[str, str]:
    home.mkdir(exist_ok=True)
    return {"GPAN_HOME": str(home), "MLFLOW_TRACKING_URI": f"sqlite:///{home}/mlflow.db"}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def show(text: str) -> None:
    """At once, even into a file: a benchmark may run for an hour."""
    print(text, flush=True)


def figures_text(metrics: Metrics) -> str:
    return ", ".join(f"{metric_label(name)} {value:.4f}" for name, value in metrics.items())


def gain_text(gain: Gain) -> str:
    return f"{gain.value:+.4f} ({gain.low:+.4f} to {gain.high:+.4f})"
