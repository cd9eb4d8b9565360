"""The default models on real data: `gpan.train` over seeds, with the test figures and the CPU time.

    python benchmarks/accuracy.py diginetica online-retail
    python benchmarks/accuracy.py session-rec --signals

GPAN_DATA_DIR holds the files that `SETS` names. With --signals, one network is trained, its ranker is fitted
again without each group of signals in turn, and the figures are those of validation.
"""

import argparse
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import gpan
from gpan.catalog.models import model_class
from gpan.core.intervals import paired_gain
from gpan.core.metrics import metric_label
from gpan.ranking.signals import GROUPS
from gpan.training.trainer import build_model, fit
from gpan.workflows.request import Request

DATA = Path(os.environ.get("GPAN_DATA_DIR", "."))
ALL_OF_TRAINING = {"data.validation": 0}
SHOWN = ("hit_at_20", "mrr_at_20", "hit_at_10", "mrr_at_10", "recall_at_20", "ndcg_at_20", "recall_at_10")
SHOWN += ("ndcg_at_10", "repeated_hit_at_20", "new_hit_at_20", "unseen_recall_at_10")


def last_of_each_user(path: Path) -> dict[str, Any]:
    """A user and their items on each line; each user's last item is the test."""
    lines = [line.split() for line in path.read_text().splitlines()]
    return {
        "data": pd.DataFrame(
            [(own[0], item) for own in lines for item in own[1:-1]], columns=["user", "item"]
        ),
        "test": pd.DataFrame([(own[0], own[-1]) for own in lines], columns=["user", "item"]),
    }


def cut_by_time(path: Path, day: str) -> dict[str, Any]:
    """Train before `day`, and test after it on the users with two training events or more."""
    ratings = pd.read_csv(path, names=["user", "item", "rating", "time"], dtype={"item": str})
    is_later = ratings["time"] >= pd.Timestamp(day).timestamp()
    before, after = ratings[~is_later], ratings[is_later]
    return {"data": before, "test": after[after["user"].map(before["user"].value_counts()) >= 2]}


def toys_by_time() -> dict[str, Any]:
    return {"model": "topn/gat", **cut_by_time(DATA / "amazon-toys/rating.zip", "2014-01-21")}


SETS: dict[str, Callable[[], dict[str, Any]]] = {
    "diginetica": lambda: {"model": "gpan", "data": "diginetica", "overrides": ALL_OF_TRAINING},
    "tmall": lambda: {"model": "gpan", "data": "tmall", "overrides": ALL_OF_TRAINING},
    "nowplaying": lambda: {"model": "gpan", "data": "nowplaying", "overrides": ALL_OF_TRAINING},
    "session-rec": lambda: {
        "model": "gpan",
        "data": DATA / "logs/session-rec-train.txt",
        "test": DATA / "logs/session-rec-test.txt",
    },
    "store": lambda: {
        "model": "gpan",
        "data": DATA / "logs/store-events.csv.xz",
        "items": DATA / "items/store-products.csv",
    },
    "online-retail": lambda: {
        "model": "topn/gat",
        "data": DATA / "logs/online-retail.tar.xz",
        "overrides": {"data.max_bad_rows": 0.3},
    },
    "ta-feng": lambda: {"model": "topn/gat", "data": DATA / "logs/ta-feng.csv.xz"},
    "gowalla": lambda: {
        "model": "topn/gat",
        "data": DATA / "gowalla-checkins/train.csv.xz",
        "test": DATA / "gowalla-checkins/test.csv.xz",
    },
    "beauty": lambda: {
        "model": "topn/gpan",
        "overrides": ALL_OF_TRAINING,
        **last_of_each_user(DATA / "amazon-beauty/Beauty.txt"),
    },
    "music": lambda: {"model": "topn/gat", "data": "amazon-music"},
    "toys": lambda: {"model": "topn/gat", "data": "amazon-toys"},
    "toys-by-time": toys_by_time,
    "toys-by-time-with-table": lambda: {"items": DATA / "items/amazon-toys.csv", **toys_by_time()},
}


def default_runs(name: str, seeds: list[int]) -> None:
    given, figures, started = SETS[name](), [], time.process_time()
    for seed in seeds:
        result = gpan.train(**given, seed=seed, cpus=1, progress=False)
        figures.append(result.metrics)
    seconds = (time.process_time() - started) / len(seeds)
    print(f"{name}: {seconds:.0f} CPU s a run. {result.versus_baseline['text']}")
    for metric in SHOWN:
        if values := [own[key] for own in figures if (key := f"test/{metric}") in own]:
            each = ", ".join(f"{value:.4f}" for value in values)
            print(f"  {metric_label(metric)} {np.mean(values):.4f} ({each})", flush=True)


def without_each_group(name: str) -> None:
    given = SETS[name]()
    given["overrides"] = {**given.get("overrides", {}), "data.validation": 0.1}
    request = Request(**given)
    config = request.run_config()
    data = request.source(config).split(config)
    model = build_model(model_class(config.qualified_name), config, data.sizes)
    *_, last = fit(model, data)
    whole, network = model.evaluate_per_example(data.val), last.history.best.metrics
    alone = network[model.task.metric.replace("val/", "val/network_")]
    print(f"{name}: {metric_label(model.task.metric)} {whole.metric:.4f}; the network alone {alone:.4f}")
    groups = dict(GROUPS)
    for group in model.ranker.value.groups:
        GROUPS[group] = type(groups[group])(lambda _: {}, None)
        with torch.no_grad():
            model.fit_ranker(data.train)
        gain = paired_gain(whole, model.evaluate_per_example(data.val), 1)
        print(f"  {group} adds {gain.value:+.4f} ({gain.low:+.4f} to {gain.high:+.4f})", flush=True)
        GROUPS.update(groups)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", choices=SETS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--signals", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for name in args.sets:
        if args.signals:
            without_each_group(name)
        else:
            default_runs(name, args.seeds)


if __name__ == "__main__":
    main()
