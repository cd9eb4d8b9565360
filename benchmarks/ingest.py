"""From daily CSV files of clicks to a ready dataset.

    python benchmarks/ingest.py [--events 100000000] [--form plain|tracker] [--against CHECKOUT]

`plain` has whole numbers for ids and times. `tracker` is gzipped, with text ids, ISO times and an event type.
Each figure is the fastest of three fresh processes, without their imports and with an empty cache unless it
says so. CHECKOUT is another version of gpan, which reads the tenth.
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
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

ITEMS, CLICKS_A_SESSION, DAYS, DAY_MS = 100_000, 4, 100, 86_400_000
TRIES = 3


def write_day(folder: Path, day: int, events: int, form: str) -> None:
    """Rows in order of time, so that sessions interleave as they do in a server's log."""
    rng, sessions = np.random.default_rng(day), events // CLICKS_A_SESSION
    session = rng.integers(sessions, size=events)
    starts = 1_700_006_400_000 + day * DAY_MS + rng.integers(DAY_MS - 900_000, size=sessions)
    stamp = starts[session] + rng.integers(900_000, size=events)
    order, item = np.argsort(stamp), 200_000_000 + (ITEMS * rng.random(events) ** 3).astype(np.int64)
    table = {"session_id": day * sessions + session[order], "item_id": item, "timestamp": stamp[order]}
    if form == "tracker":
        for name, prefix in (("session_id", "visit-"), ("item_id", "SKU-")):
            table[name] = pc.binary_join_element_wise(prefix, pa.array(table[name]).cast(pa.string()), "")
        table |= {"timestamp": stamp[order].astype("datetime64[ms]"), "event": pa.repeat("view", events)}
    with pa.output_stream(folder / f"day{day}.csv{'.gz' * (form == 'tracker')}") as file:
        csv.write_csv(pa.table(table), file, csv.WriteOptions(quoting_header="none", quoting_style="none"))


def measure(path: str) -> dict[str, float]:
    from gpan.catalog.data import load
    from gpan.catalog.models import configure

    started, config = time.perf_counter(), configure("gpan")
    rows = load(path, config).split(config).report.rows
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"rows": rows, "seconds": time.perf_counter() - started, "gb": peak / 1e9}


def child(*arguments: object, home: Path, code: str | None = None) -> str:
    """A child inherits its parent's peak memory, so this process never holds the data."""
    command = [sys.executable, __file__, *map(str, arguments)]
    environment = os.environ | {"GPAN_HOME": str(home)} | ({"PYTHONPATH": code} if code else {})
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


def compare(events: int, form: str, against: str | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        home, full, tenth = Path(folder), Path(folder, "full"), Path(folder, "tenth")

        def write(path: Path, *days: int) -> None:
            path.mkdir(exist_ok=True)
            child("--write", path, "--days", *days, "--events", events // DAYS, "--form", form, home=home)

        def row(name: str, path: Path, code: str | None = None, *, one_more_day: bool = False) -> None:
            tries = []
            for number in range(TRIES):
                write(path, DAYS + number) if one_more_day else shutil.rmtree(home / "cache", True)
                tries.append(json.loads(child("--measure", path, home=home, code=code)))
            best = min(tries, key=lambda one: one["seconds"])
            print(f"| {name} | {best['rows']:,} | {best['seconds']:.2f} | {best['gb']:.2f} |", flush=True)

        write(full, *range(DAYS))
        write(tenth, *range(DAYS // 10))
        print(f"{sum(file.stat().st_size for file in full.iterdir()) / 1e6:,.0f} MB, {os.cpu_count()} cores")
        print("| | events | seconds | peak GB |\n|---|--:|--:|--:|")
        row("a tenth", tenth)
        if against:
            row(f"a tenth, by {against}", tenth, against)
        row("all", full)
        row("one more day, with the others in the cache", full, one_more_day=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--events", type=int, default=100_000_000)
    parser.add_argument("--form", choices=("plain", "tracker"), default="plain")
    parser.add_argument("--against", metavar="CHECKOUT")
    for hidden in ("--write", "--measure"):
        parser.add_argument(hidden, help=argparse.SUPPRESS)
    parser.add_argument("--days", type=int, nargs="*", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.write:
        for number in given.days:
            write_day(Path(given.write), number, given.events, given.form)
    elif given.measure:
        print(json.dumps(measure(given.measure)))
    else:
        compare(given.events, given.form, given.against)
