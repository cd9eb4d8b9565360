"""What an item table costs: a generated shop of any size to train on, and the time of a saved model's calls.

python benchmarks/item_speed.py generate shop --items 1000000 --clicks 1000000
time -v gpan train gpan --data shop/clicks.parquet --items shop/items.csv --cpus 1 --out shop/model
python benchmarks/item_speed.py time shop/model shop/items.csv
"""

import argparse
import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pandas as pd
import torch
from timing import medians, peak_gb, print_table

import gpan

TOPICS, WORDS, SESSION, BULK = 2000, 50_000, 5, 1000


def generate(folder: Path, items: int, clicks: int) -> None:
    """Sessions keep to a topic, and favour some of its items. Three of a title's eight words tell it."""
    rng, number = np.random.default_rng(0), np.arange(items)
    topic = number % TOPICS
    own = (topic[:, None] * 13 + rng.integers(8, size=(items, 3))) % WORDS
    words = np.hstack([own, rng.zipf(1.2, (items, 5)) % WORDS])
    titles = map(" ".join, np.array([f"word{n}" for n in range(WORDS)], object)[words].tolist())
    table = {
        "item": number,
        "title": list(titles),
        "category": topic % 50,
        "price": rng.integers(9999, size=items) / 100,
    }
    folder.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(table).to_csv(folder / "items.csv", index=False)
    session = np.arange(clicks) // SESSION
    rank = ((items // TOPICS + 1) ** rng.random(clicks)).astype(int) - 1
    log = {"session": session, "item": rank * TOPICS + rng.integers(TOPICS, size=clicks)[session]}
    pd.DataFrame(log | {"time": 1_700_000_000 + 7 * np.arange(clicks)}).to_parquet(folder / "clicks.parquet")


def time_calls(ref: str, table: Path) -> None:
    torch.set_num_threads(1)
    model, rows = gpan.load(ref), pd.read_csv(table, sep=None, engine="python", dtype=str, nrows=1)
    queries, ids = model.model.task.example_queries(model.vocabularies, BULK), model.vocabularies["items"].ids
    spec, cells = next(iter(model.items.attributes.items()))
    new, turns = rows.assign(**{rows.columns[0]: "new"}), iter(range(10**6))
    calls = {
        "recommend": lambda count: model.recommend(queries[:count]),
        "where": lambda count: model.recommend(queries[:count], where={spec.name: cells[0]}),
        "where, new each time": lambda count: model.recommend(
            queries[:count], where={spec.name: [cells[0], next(turns)]}
        ),
        "explain": lambda count: model.recommend(queries[:count], explain=True),
        "similar": lambda count: model.similar(ids[:count]),
    }
    one, many = (
        medians({name: lambda call=call, n=count: call(n) for name, call in calls.items()}, rounds)
        for count, rounds in ((1, 50), (BULK, 1))
    )
    cells_of = [(name, f"{1000 * one[name]:.2f}", f"{BULK / many[name]:,.0f}") for name in calls]
    print_table(("call", "ms for one query", "queries a second"), cells_of)
    added = medians({"": lambda: model.with_items(new).recommend(queries[:1])}, 1)[""]
    print(f"\n{len(ids):,} items. with_items of one, and an answer: {added:.2f} s. Peak {peak_gb():.1f} GB.")
    print(
        f"A row added to the whole table of a running server: {seconds_until_served(ref, table, new):.1f} s."
    )


def seconds_until_served(ref: str, table: Path, new: pd.DataFrame) -> float:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def wait_for(body: dict, is_done) -> None:
        deadline = time.monotonic() + 180
        while server.poll() is None and time.monotonic() < deadline:
            with (
                suppress(OSError),
                urlopen(f"http://127.0.0.1:{port}/recommend", json.dumps(body).encode()) as reply,
            ):
                if is_done(json.load(reply)["rows"]):
                    return
            time.sleep(0.2)
        raise SystemExit("The server gave no such answer.")

    with tempfile.TemporaryDirectory() as scratch:
        file = shutil.copyfile(table, Path(scratch, table.name))
        command = [sys.executable, "-m", "gpan", "serve", ref, f"--items={file}", f"--port={port}"]
        with subprocess.Popen(command) as server:
            try:
                twin = pd.read_csv(table, sep=None, engine="python", dtype=str, nrows=1).iloc[0, 0]
                wait_for(asked := {"queries": [[twin]], "k": 20}, bool)
                started = time.perf_counter()
                new.to_csv(file, mode="a", header=False, index=False)
                wait_for(asked, lambda rows: "new" in [row["item"] for row in rows])
                return time.perf_counter() - started
            finally:
                server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("generate", "time"))
    parser.add_argument("paths", nargs="+")
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--clicks", type=int, default=1_000_000)
    args = parser.parse_args()
    if args.action == "generate":
        generate(Path(args.paths[0]), args.items, args.clicks)
    else:
        time_calls(args.paths[0], Path(args.paths[1]))


if __name__ == "__main__":
    main()
