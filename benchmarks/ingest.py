"""From a CSV of clicks to a ready dataset, beside what `pandas.read_csv` takes to read the same file.

    python benchmarks/ingest.py [--events 10000000] [--times unix|iso] [--owner session|visitor]

Each figure is the fastest of three fresh processes, without their imports and with an empty cache unless
it says so. Exits with 1 if a goal is missed.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

ITEMS, CLICKS_A_SESSION, DAYS = 100_000, 4, 180
TRIES = 3
MAX_RATIO, MAX_GB, MAX_GROWTH = 3, 3, 12


def write_log(path: Path, events: int, times: str, owner: str) -> None:
    """Rows in order of time, so that sessions interleave as they do in a server's log."""
    rng = np.random.default_rng(0)
    sessions = events // CLICKS_A_SESSION
    session = rng.integers(sessions, size=events)
    starts = 1_700_000_000_000 + rng.integers(DAYS * 86_400_000, size=sessions)
    stamp = starts[session] + rng.integers(900_000, size=events)
    item = 200_000_000 + (ITEMS * rng.random(events) ** 3).astype(np.int64)
    order = np.argsort(stamp)
    columns = {
        f"{owner}_id": (session if owner == "session" else session // 3)[order],
        "item_id": item[order],
        "timestamp": stamp[order] if times == "unix" else stamp[order].astype("datetime64[ms]"),
    }
    csv.write_csv(pa.table(columns), path, csv.WriteOptions(quoting_header="none"))


def measure(reader: str, path: str) -> dict[str, float]:
    if reader == "gpan":
        from gpan.catalog.data import load
        from gpan.catalog.models import configure
    wall, cpu = time.perf_counter(), time.process_time()
    if reader == "gpan":
        config = configure("gpan")
        rows = load(path, config).split(config).report.rows
    else:
        as_text = dict.fromkeys(("session_id", "visitor_id", "item_id"), str)
        rows = len(pd.read_csv(path, dtype=as_text if reader == "text ids" else None))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "rows": rows,
        "seconds": time.perf_counter() - wall,
        "cpu": time.process_time() - cpu,
        "gb": peak / 1e9,
    }


def child(*arguments: object, home: Path) -> str:
    """A child inherits its parent's peak memory, so this process never holds the data."""
    command = [sys.executable, __file__, *map(str, arguments)]
    environment = os.environ | {"GPAN_HOME": str(home)}
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


def compare(events: int, times: str, owner: str) -> bool:
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        home, full, tenth = Path(folder), Path(folder, "full.csv"), Path(folder, "tenth.csv")
        for path, count in ((full, events), (tenth, events // 10)):
            child("--write", path, "--events", count, "--times", times, "--owner", owner, home=home)
        print(f"{full.stat().st_size / 1e6:,.0f} MB, {times} times, {owner} ids, {os.cpu_count()} cores")
        print(f"{'':16}{'rows':>12}{'seconds':>9}{'CPU s':>8}{'peak GB':>9}")
        runs = (
            ("read_csv", full),
            ("text ids, pandas", full),
            ("gpan", full),
            ("gpan, cached", full),
            ("gpan, a tenth", tenth),
        )
        for name, path in runs:
            tries = []
            for _ in range(TRIES):
                if "cached" not in name:
                    shutil.rmtree(home / "cache", ignore_errors=True)
                tries.append(json.loads(child("--measure", name.split(",")[0], path, home=home)))
            r = results[name] = min(tries, key=lambda one: one["seconds"])
            print(f"{name:16}{r['rows']:12,}{r['seconds']:9.2f}{r['cpu']:8.2f}{r['gb']:9.2f}")
    goals = (
        ("times read_csv", results["gpan"]["seconds"] / results["read_csv"]["seconds"], MAX_RATIO),
        ("GB at the peak", results["gpan"]["gb"], MAX_GB),
        (
            "times a tenth of the rows",
            results["gpan"]["seconds"] / results["gpan, a tenth"]["seconds"],
            MAX_GROWTH,
        ),
    )
    for name, value, limit in goals:
        print(f"{value:.2f} {name} (at most {limit}): {'met' if value <= limit else 'MISSED'}")
    return all(value <= limit for _, value, limit in goals)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--events", type=int, default=10_000_000)
    parser.add_argument("--times", choices=("unix", "iso"), default="unix")
    parser.add_argument("--owner", choices=("session", "visitor"), default="session")
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.write:
        write_log(given.write, given.events, given.times, given.owner)
    elif given.measure:
        print(json.dumps(measure(*given.measure)))
    else:
        sys.exit(not compare(given.events, given.times, given.owner))
