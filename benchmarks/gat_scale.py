"""The rating GAT on generated long-tailed ratings: epoch time by size, a second worker, and peak memory.

    python benchmarks/gat_scale.py [--ratings 2500000 10000000] [--folder DIR]

Each size is first set up, stepped and validated in a process of its own, which gives its memory. Then sizes
and worker counts take turns at `--steps` real steps, on one thread a worker; an epoch's time is scaled from
the median. `--folder` keeps what was set up for another run. The network that ranks lists is left out.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from timing import peak_gb, print_table
from training import on_workers, speed_of, speeds_in_turns, with_statistics

from gpan.catalog.models import configure
from gpan.core.distributed_context import DistributedContext
from gpan.tasks.ratings.demo import generated
from gpan.tasks.ratings.log import RatingLog

CONFIG = configure("gat", {"model.ranking": False})
RATINGS_A_USER, RATINGS_AN_ITEM = 20, 100


def set_up(ratings: int, file: Path, group: DistributedContext) -> None:
    rows = generated(ratings, ratings // RATINGS_A_USER, ratings // RATINGS_AN_ITEM)
    data = RatingLog.of("generated", rows).split(CONFIG)
    del rows
    started = time.process_time()
    speed_of(model := with_statistics(CONFIG, data), data, 1, group)
    ready = time.process_time()
    model.task.validate(model.eval(), data.val, group)
    seconds = f"set-up {ready - started:.0f}, validation {time.process_time() - ready:.0f} CPU s"
    print(f"{ratings:,} ratings, {len(data.train):,} in training: {seconds}; peak {peak_gb():.1f} GB")
    torch.save((model, data), file)


def time_steps(files: list[Path], steps: int, rounds: int, group: DistributedContext) -> list[list[float]]:
    """For each file: its training ratings, and how many a second one worker and two take."""
    cases = [torch.load(file, weights_only=False) for file in files]
    speeds = speeds_in_turns(cases, steps, rounds, group)
    return [[len(data.train), *own] for (_, data), own in zip(cases, speeds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ratings", type=int, nargs="+", default=[2_500_000, 10_000_000])
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.folder or Path(scratch)).mkdir(exist_ok=True)
        files = [folder / f"{ratings}.pt" for ratings in args.ratings]
        for ratings, file in zip(args.ratings, files, strict=True):
            if not file.exists():
                on_workers(1, set_up, ratings, file)
        found = on_workers(2, time_steps, files, args.steps, args.rounds) if args.rounds else []
    rows = (
        (f"{ratings:,}", f"{count / one:.0f}", f"{found[0][1] / one:.2f}", f"{two / one:.2f}")
        for ratings, (count, one, two) in zip(args.ratings, found, strict=False)
    )
    print_table(
        ("ratings", "seconds an epoch", "time a rating, against the first", "two workers' speed"), rows
    )


if __name__ == "__main__":
    main()
