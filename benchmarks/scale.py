"""GPAN on generated clicks with a long-tailed catalogue: python benchmarks/scale.py [workers]

Each measurement has fresh processes of one thread, so that peak memory is its own. `workers` measures only
what a second worker gives.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from timing import medians, now, peak_gb, print_table
from training import examples_per_second, on_workers, speeds_in_turns, with_statistics

from gpan.catalog.models import configure
from gpan.core.distributed_context import DistributedContext
from gpan.models.sequence.gpan import GPAN
from gpan.recommender import Recommender
from gpan.tasks.sessions.data import sessions_from
from gpan.tasks.sessions.log import SessionLog
from gpan.training.trainer import build_model, fit

CONFIG = configure("gpan", {"train.precision": "fp32"})
SMALL, LARGE, CLICKS = 43_000, 1_000_000, 1_000_000
BATCHES = (CONFIG.train.batch_size, 4096)


def generated(items: int, clicks: int) -> SessionLog:
    """Half the clicks follow Zipf's law, and half go round the catalogue, so that every item is clicked."""
    rng = np.random.default_rng(0)
    lengths = 1 + rng.geometric(0.25, clicks // 5)
    count = lengths.sum()
    clicked = (items ** rng.random(count)).astype(np.int64) - 1
    clicked[::2] = np.arange(len(clicked[::2])) % items
    sessions = sessions_from(np.arange(items).astype(str).astype(object), clicked, lengths)
    return SessionLog.of("generated", sessions, 500)


def step_ms(items: int, clicks: int, group: DistributedContext) -> dict[str, float]:
    started = now()
    data = generated(items, clicks).split(CONFIG)
    assert data.sizes["items"] == items
    ready, speed = now() - started, examples_per_second(CONFIG, data, 100, group)
    return {
        "step": 1000 * CONFIG.train.batch_size / speed,
        "epoch": ready + len(data.train) / speed,
        "GB": peak_gb(),
    }


def whole_run(group: DistributedContext) -> float:
    """Two short epochs with validation and checkpoints, then saving, loading and testing; the peak in GB."""
    config = CONFIG.override({"train.epochs": 2, "data.validation": 0.001})
    data = generated(LARGE, 3 * CLICKS).split(config)
    model = build_model(GPAN, config, data.sizes)
    model.task.train_indices = lambda *_: torch.arange(20_000)  # the ranker still counts every click
    with tempfile.TemporaryDirectory() as folder:
        for checkpoint in fit(model, data):
            checkpoint.save(Path(folder, "checkpoint"))
        Recommender(model, data.vocabularies, {}).save(folder)
        Recommender.load(folder).model.evaluate(data.test, group)
    return peak_gb()


def serving(items: int, group: DistributedContext) -> dict[str, float]:
    data = generated(items, 3 * CLICKS).split(CONFIG)
    saved = Recommender(build_model(GPAN, CONFIG, data.sizes), data.vocabularies, {})
    saved.model.fit_statistics(data.train)
    saved.model.fit_ranker(data.train)
    saved.model.fit_counts(data.train)
    long, query = [str(item) for item in range(10_000)], torch.randn(1, CONFIG.model.dim)
    work = {
        "short": lambda: saved.recommend([long[:5]]),
        "window": lambda: saved.recommend([long[-saved.model.window :]]),
        "long": lambda: saved.recommend([long]),
        "bare": lambda: query @ saved.model.items.weight.T,
    }
    return {name: 1000 * seconds for name, seconds in medians(work, 100 if items == SMALL else 15).items()}


def second_worker(group: DistributedContext) -> list[list[float]]:
    data = generated(SMALL, CLICKS // 2).split(CONFIG)
    configs = (CONFIG.override({"train.batch_size": batch, "train.min_steps": 0}) for batch in BATCHES)
    return speeds_in_turns([(with_statistics(config, data), data) for config in configs], 20, 7, group)


def rows(only_workers: bool) -> Any:
    for batch, (one, two) in zip(BATCHES, on_workers(2, second_worker), strict=True):
        measured = f"{two:,.0f}, {one:,.0f} examples a second"
        yield f"two workers' speed against one's, batch {batch:,}", f"{two / one:.2f}", measured
    if only_workers:
        return
    for size in (1, 2):
        small, large = (on_workers(size, step_ms, items, 3 * CLICKS)["step"] for items in (SMALL, LARGE))
        yield (
            f"a step at 1M items against 43K, {size} worker(s)",
            f"{large / small:.2f}",
            f"{large:.0f}, {small:.0f} ms",
        )
    yield "peak memory of a run at 1M items", "", f"{on_workers(1, whole_run):.1f} GB"
    once, tenfold = (on_workers(1, step_ms, SMALL, clicks) for clicks in (CLICKS, 10 * CLICKS))
    for key, name, unit in (
        ("epoch", "preparing and one epoch (from 100 steps)", "s"),
        ("GB", "memory", "GB"),
    ):
        measured = f"{tenfold[key]:,.1f}, {once[key]:,.1f} {unit}"
        yield f"10M clicks against 1M: {name}", f"{tenfold[key] / once[key]:.1f}", measured
    for items in (SMALL, LARGE):
        ms = on_workers(1, serving, items)
        yield (
            f"`recommend` at {items:,} items against the bare product",
            f"{ms['short'] / ms['bare']:.2f}",
            f"{ms['short']:.1f}, {ms['bare']:.1f} ms",
        )
        if items == SMALL:
            measured = f"{ms['long']:.1f}, {ms['window']:.1f} ms"
            yield (
                "`recommend` for 10,000 clicks against the last that it reads",
                f"{ms['long'] / ms['window']:.2f}",
                measured,
            )


if __name__ == "__main__":
    print_table(
        ("generated clicks, one thread a worker", "ratio", "measured"), rows(sys.argv[1:] == ["workers"])
    )
