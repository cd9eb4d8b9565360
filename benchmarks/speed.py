"""GPAN's speed through the interfaces that users call, beside another checkout of gpan.

    python benchmarks/speed.py [--against CHECKOUT] [--data diginetica]

Everything runs in fresh processes, on one core and in fp32. The checkouts take turns, and a short measurement
is the best of three. It takes about two minutes, and the other checkout's time on top.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

ROUNDS, BULK, SINGLES = 3, 10_000, 300
ONE_CORE = ["--cpus=1", "--set=train.precision=fp32", "--json"]
Figures = dict[str, float]


def run(checkout: Path, home: Path, *arguments: object) -> tuple[str, float]:
    """What a Python process prints, and its CPU seconds."""
    environment = os.environ | {"PYTHONPATH": str(checkout), "GPAN_HOME": str(home), "OMP_NUM_THREADS": "1"}
    before = sum(os.times()[2:4])
    printed = subprocess.check_output(
        [sys.executable, *map(str, arguments)], env=environment, cwd=home, text=True
    )
    return printed, sum(os.times()[2:4]) - before


def time_recommend(model: str, sessions: str) -> Figures:
    import gpan

    loaded, queries = gpan.load(model), json.loads(Path(sessions).read_text())

    def seconds(some: list[list[str]]) -> float:
        started = time.perf_counter()
        loaded.recommend(some)
        return time.perf_counter() - started

    one = statistics.median(seconds([query]) for query in queries[:SINGLES])
    return {
        "`recommend`, one session, ms": 1e3 * one,
        "`recommend` in bulk, µs a session": 1e6 * seconds(queries) / len(queries),
    }


def test_sessions(data: str) -> list[list[str]]:
    from gpan.catalog.data import load
    from gpan.catalog.models import configure

    split = load(data, config := configure("gpan")).split(config)
    ids = split.vocabularies["items"].ids
    prefixes = split.test.prefixes[:: max(1, len(split.test) // BULK)].known(len(ids))
    return [
        ids[prefixes.values[start:end].numpy()].tolist()
        for start, end in zip(prefixes.start, prefixes.end, strict=True)
    ]


def compare(checkouts: list[Path], data: str, folder: Path) -> None:
    (sessions := folder / "sessions.json").write_text(json.dumps(test_sessions(data)))
    figures: dict[Path, Figures] = {checkout: {} for checkout in checkouts}

    def in_turns(measure: Callable[[Path, Path], Figures], rounds: int) -> None:
        for _ in range(rounds):
            for number, (checkout, own) in enumerate(figures.items()):
                (home := folder / str(number)).mkdir(exist_ok=True)
                own |= {
                    name: min(value, own.get(name, value)) for name, value in measure(checkout, home).items()
                }

    def training(checkout: Path, home: Path) -> Figures:
        flags = [f"--data={data}", "--set=data.validation=0", "--out=model", *ONE_CORE]
        printed, seconds = run(checkout, home, "-m", "gpan", "train", "gpan", *flags)
        result = json.loads(printed)
        tested = {
            name.replace("_at_", "@"): result["metrics"][f"test/{name}"]
            for name in ("hit_at_20", "mrr_at_20")
        }
        return {
            "training examples a second": result["examples_per_second"],
            "`gpan train`, CPU seconds": seconds,
            **tested,
        }

    def short_commands(checkout: Path, home: Path) -> Figures:
        return {
            **json.loads(run(checkout, home, __file__, "--time-recommend", "model", sessions)[0]),
            "`gpan recommend`, CPU seconds": run(
                checkout, home, "-m", "gpan", "recommend", "model", "1", "2"
            )[1],
            "`gpan train` on `demo`, CPU seconds": run(
                checkout, home, "-m", "gpan", "train", "gpan", *ONE_CORE
            )[1],
        }

    in_turns(training, 1)
    in_turns(short_commands, ROUNDS)
    print(f"| {data} | {' | '.join(checkout.name for checkout in checkouts)} | ratio |")
    for name in figures[checkouts[0]]:
        values = [own[name] for own in figures.values()]
        print(
            f"| {name} | {' | '.join(f'{value:,.5g}' for value in values)} | {values[0] / values[-1]:.2f} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--data", default="diginetica")
    parser.add_argument("--time-recommend", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.time_recommend:
        print(json.dumps(time_recommend(*given.time_recommend)))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            both = [
                Path(__file__).resolve().parents[1],
                *([given.against.resolve()] if given.against else []),
            ]
            compare(both, given.data, Path(scratch))
