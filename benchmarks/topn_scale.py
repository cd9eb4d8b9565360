"""The whole of `gpan train` for lists on generated long-tailed events: its peak memory and CPU seconds.

    python benchmarks/topn_scale.py [--events 10000000] [--items 500000] [FLAGS OF gpan train]

It reads, counts, trains, calibrates, validates, updates, tests and saves, on one thread a worker. Unless
`--full`, the schedule is two epochs of four steps, each of the default size. Validation and test have about
2,000 events each, so that nearly all the events are trained on. It needs Linux.
"""

import argparse
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

EVENTS_A_USER, HELD_OUT = 20, 2000
SHORT = ("train.epochs=2", "train.passes=1", "train.min_steps=4")


def write_log(events: int, items: int, folder: Path) -> None:
    import pandas as pd

    from gpan.tasks.topn.demo import generated

    rows = generated(events + 2 * HELD_OUT, events // EVENTS_A_USER, items)
    seconds = 1_500_000_000 + 7 * pd.RangeIndex(len(rows))
    table = pd.DataFrame({"user": rows.owners, "item": rows.items, "time": seconds})
    table[:-HELD_OUT].to_parquet(folder / "train.parquet", index=False)
    table[-HELD_OUT:].to_parquet(folder / "test.parquet", index=False)


class Usage:
    """What a process and its descendants use, sampled."""

    def __init__(self, pid: int) -> None:
        self._root, self._seconds = psutil.Process(pid), dict[int, float]()
        self._largest = self._total = 0

    def sample(self) -> None:
        memories = []
        with suppress(psutil.Error):
            for process in (self._root, *self._root.children(recursive=True)):
                with suppress(psutil.Error, OSError, TypeError):  # it has just ended
                    memories.append(process.memory_info())
                    self._seconds[process.pid] = sum(process.cpu_times()[:2])
                    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
                    self._largest = max(self._largest, 1024 * int(peak[1]))
        if memories:  # libraries and Ray's object store count once
            own, shared = sum(m.rss - m.shared for m in memories), max(m.shared for m in memories)
            self._total = max(self._total, own + shared)

    def __str__(self) -> str:
        return (
            f"{sum(self._seconds.values()):.0f} CPU s; peak {self._largest / 1e9:.1f} GB in one process, "
            f"{self._total / 1e9:.1f} GB in all"
        )


def annotate(lines: Iterable[str], usage: Usage) -> None:
    for line in filter(str.strip, lines):
        print(f"[{usage}] {line.rstrip()}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--events", type=int, default=10_000_000)
    parser.add_argument("--items", type=int, default=500_000)
    parser.add_argument("--full", action="store_true")
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(write_log, (args.events, args.items, Path(folder)))
        settings = ["data.repeats=keep", f"data.validation={HELD_OUT / args.events}"]
        command = [sys.executable, "-m", "gpan", "train", "gat", "--cpus=1", "--out=model"]
        command += ["--data=train.parquet", "--test=test.parquet"]
        command += [f"--set={setting}" for setting in (*settings, *(() if args.full else SHORT))]
        store = {"GPAN_HOME": f"{folder}/home", "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db"}
        with subprocess.Popen(
            [*command, *flags], cwd=folder, env=os.environ | store, stderr=subprocess.PIPE, text=True
        ) as run:
            usage = Usage(run.pid)
            (reader := threading.Thread(target=annotate, args=(run.stderr, usage))).start()
            while reader.is_alive():
                usage.sample()
                reader.join(0.25)
        print(usage)
        sys.exit(run.returncode)


if __name__ == "__main__":
    main()
