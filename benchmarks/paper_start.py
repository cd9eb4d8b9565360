"""How the first weights change `--preset paper`: python benchmarks/paper_start.py [--set KEY=VALUE]

The paper prints a deviation of 0, and says that "the other initial values are 0". Each reading is trained
with the same seed and schedule, and measured on the validation part.

`--categories FILE`, with the columns item and category, keeps only the clicks in every `--every`-th category.
On that small log the preset's own full softmax is affordable.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from timing import print_table

from gpan.catalog.data import load
from gpan.catalog.models import configure
from gpan.cli.options import overrides
from gpan.core.config import RunConfig
from gpan.core.intervals import paired_gain
from gpan.models.sequence.gpan import GPAN
from gpan.tasks.sessions.log import SessionLog
from gpan.training.trainer import build_model, fit

METRICS = ("hit_at_20", "mrr_at_20")


def preset(config: RunConfig, sizes: dict[str, int]) -> GPAN:
    return build_model(GPAN, config, sizes).requires_grad_(False)


def zero_w8(model: GPAN) -> GPAN:
    for block in model.blocks:
        block.w8.weight.zero_()
    return model


def uniform(model: GPAN) -> GPAN:
    """Every parameter within 1 / sqrt(100) of 0, as SR-GNN's and GCE-GNN's start."""
    generator = torch.Generator().manual_seed(model.config.seed)
    for parameter in model.parameters():
        parameter.uniform_(-0.1, 0.1, generator=generator)
    return model


def in_some_categories(log: SessionLog, categories: pd.DataFrame, every: int) -> SessionLog:
    past, chosen = log.past, pd.factorize(categories["category"])[0] % every == 0
    kept = past[pd.Index(past.item_ids).isin(categories["item"][chosen])[past.items]]
    return SessionLog.of(log.name, kept[np.bincount(kept.owners)[kept.owners] > 1])


STARTS: dict[str, Callable[[RunConfig, dict[str, int]], GPAN]] = {
    "preset": preset,
    "w8": lambda config, sizes: zero_w8(preset(config, sizes)),
    "uniform": lambda config, sizes: uniform(preset(config, sizes)),
    "uniform+w8": lambda config, sizes: zero_w8(uniform(preset(config, sizes))),
    "identity": lambda config, sizes: preset(config.override({"model.identity_init": True}), sizes),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="diginetica")
    parser.add_argument("--set", action="append", help="KEY=VALUE")
    parser.add_argument("--starts", nargs="+", choices=STARTS, default=list(STARTS))
    parser.add_argument("--categories")
    parser.add_argument("--every", type=int, default=12)
    args = parser.parse_args()
    torch.set_num_threads(1)
    config = configure("gpan", overrides(args.set), preset="paper")
    log = load(args.data, config)
    if args.categories:
        log = in_some_categories(log, pd.read_csv(args.categories, dtype=str), args.every)
    data = log.split(config)
    print(data.report)

    def rows():
        first = None
        for name in args.starts:
            model, started = STARTS[name](config, data.sizes).requires_grad_(True), time.process_time()
            *_, last = fit(model, replace(data, val=None, test=None))
            found = model.evaluate(data.val).per_example
            first = first or found
            gains = (paired_gain(found[metric], first[metric], 1) for metric in METRICS)
            yield (
                name,
                f"{last.history.best.metrics['train/loss']:.3f}",
                " / ".join(f"{found[metric].metric:.4f}" for metric in METRICS),
                " / ".join(f"{gain.low:+.4f} to {gain.high:+.4f}" for gain in gains),
                f"{time.process_time() - started:.0f}",
            )

    print_table(("start", "train/loss", "hit@20 / mrr@20", "minus the first's", "CPU seconds"), rows())
