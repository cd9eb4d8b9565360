"""Ten million generated purchases in a CSV file: the time and the memory of all processes. It needs Linux.

    python benchmarks/scale.py read train --against CHECKOUT
    python benchmarks/scale.py train --short --workers 2

`read` is `gpan data`, and `train` the whole of `gpan train gat --task topn` on one thread a worker, each with
an empty cache. Validation and test have about 2,000 events each, so that nearly all are trained on.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from measuring import ROOT, Usage, show, variables_for
from sets import flags_of, purchases

EVENTS_A_USER, HELD_OUT = 20, 2000
SHORT = {"train.epochs": 2, "train.passes": 1, "train.min_steps": 4}


def written_log(args: argparse.Namespace, folder: Path) -> list[str]:
    """Returns the model and the flags that train on it."""
    events = purchases(args.events + 2 * HELD_OUT, args.events // EVENTS_A_USER, args.items)
    settings = {"data.repeats": "keep", "data.validation": HELD_OUT / (args.events + HELD_OUT)}
    given = {"model": "gat", "task": "topn", "data": events[:-HELD_OUT], "test": events[-HELD_OUT:]}
    return flags_of(given | {"overrides": settings | (SHORT if args.short else {})}, folder)


def measure(label: str, words: Sequence[str], checkout: Path) -> None:
    with tempfile.TemporaryDirectory() as home, Usage(with_own=False) as usage:
        command = [sys.executable, "-m", "gpan", *words, "--json"]
        result = json.loads(
            subprocess.check_output(command, cwd=home, env=variables_for(checkout, Path(home)))
        )
    found = (
        f"test/ndcg@20 {result['metrics']['test/ndcg_at_20']:.4f}"
        if "metrics" in result
        else f"{result['rows']:,} rows"
    )
    show(
        f"{label}: {usage.wall_seconds:.1f} s, {usage.cpu_seconds:.1f} CPU s, {usage.peak_gb:.2f} GB; {found}"
    )


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=("read", "train"))
    parser.add_argument("--events", type=int, default=10_000_000)
    parser.add_argument("--items", type=int, default=500_000)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--short", action="store_true", help="two epochs of four steps, of the default size")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    args = parser.parse_args(words)
    with tempfile.TemporaryDirectory() as folder:
        model, *flags = written_log(args, Path(folder))
        commands = {
            "read": ["data", *(flag.removeprefix("--data=") for flag in flags)],
            "train": ["train", model, *flags, "--cpus=1", f"--workers={args.workers}"],
        }
        for part in args.parts:
            measure(part, commands[part], ROOT)
            if args.against:
                measure(f"{part}, by {args.against}", commands[part], args.against.resolve())


if __name__ == "__main__":
    main()
