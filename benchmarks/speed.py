"""GPAN's speed through the interfaces that users call, beside another checkout of gpan.

    python benchmarks/speed.py [--against CHECKOUT] [--data diginetica] [--models MODEL MODEL]

Everything runs in fresh processes, on one core and in fp32. The checkouts take turns, and a short command
is the best of three. It takes about two minutes, and the other checkout's time on top. With `--models`, one
saved by each checkout, only `recommend` is timed.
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
from contextlib import ExitStack
from pathlib import Path

ROUNDS, TURNS, BULK, BULK_SHARES, SINGLES = 3, 11, 10_000, 5, 50
ONE_CORE = ["--cpus=1", "--set=train.precision=fp32", "--json"]
Figures = dict[str, float]


def environment(checkout: Path, home: Path) -> dict[str, str]:
    return os.environ | {"PYTHONPATH": str(checkout), "GPAN_HOME": str(home), "OMP_NUM_THREADS": "1"}


def run(checkout: Path, home: Path, *arguments: object) -> tuple[str, float]:
    """What a Python process prints, and its CPU seconds."""
    before = sum(os.times()[2:4])
    printed = subprocess.check_output(
        [sys.executable, *map(str, arguments)], env=environment(checkout, home), cwd=home, text=True
    )
    return printed, sum(os.times()[2:4]) - before


def time_recommend(model: str, sessions: str) -> None:
    """For each turn's number on the standard input, print the figures of that share of the sessions."""
    import gpan

    loaded, queries = gpan.load(model), json.loads(Path(sessions).read_text())

    def seconds(some: list[list[str]]) -> float:
        started = time.perf_counter()
        loaded.recommend(some)
        return time.perf_counter() - started

    for turn in sys.stdin:
        own = queries[int(turn) % BULK_SHARES :: BULK_SHARES]
        one = statistics.median(seconds([query]) for query in own[:SINGLES])
        figures = {
            "`recommend`, one session, ms": 1e3 * one,
            "`recommend` in bulk, µs a session": 1e6 * seconds(own) / len(own),
        }
        print(json.dumps(figures), flush=True)


def recommend_in_turns(checkouts: list[Path], models: list[Path], sessions: Path) -> list[Figures]:
    """Medians over turns of under a second each, since the machine's speed changes within a few."""
    found: list[list[Figures]] = [[] for _ in checkouts]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with ExitStack() as stack:
        timers = []
        for checkout, model in zip(checkouts, models, strict=True):
            command = [sys.executable, __file__, "--time-recommend", model, sessions]
            timer = subprocess.Popen(command, env=environment(checkout, sessions.parent), **options)
            timers.append(stack.enter_context(timer))
        for turn in range(1 + TURNS):
            for timer, own in zip(timers, found, strict=True):
                print(turn, file=timer.stdin)
                own.append(json.loads(timer.stdout.readline()))
    return [{name: statistics.median(turn[name] for turn in own[1:]) for name in own[0]} for own in found]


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


def compare(checkouts: list[Path], data: str, folder: Path, models: list[Path] | None) -> None:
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
            "`gpan recommend`, CPU seconds": run(
                checkout, home, "-m", "gpan", "recommend", "model", "1", "2"
            )[1],
            "`gpan train` on `demo`, CPU seconds": run(
                checkout, home, "-m", "gpan", "train", "gpan", *ONE_CORE
            )[1],
        }

    if not models:
        in_turns(training, 1)
        in_turns(short_commands, ROUNDS)
        models = [folder / str(number) / "model" for number in range(len(checkouts))]
    for own, found in zip(figures.values(), recommend_in_turns(checkouts, models, sessions), strict=True):
        own |= found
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
    parser.add_argument("--models", type=Path, nargs="+", metavar="MODEL")
    parser.add_argument("--time-recommend", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.time_recommend:
        time_recommend(*given.time_recommend)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            both = [
                Path(__file__).resolve().parents[1],
                *([given.against.resolve()] if given.against else []),
            ]
            compare(both, given.data, Path(scratch), given.models)
