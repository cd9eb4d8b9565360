"""Accuracy against CPU seconds on Diginetica, beside other libraries' models: make benchmark-peers

    python benchmarks/peers.py [--seconds 30 60 90] [--plot FILE]

Each peer trains in its own environment, on one core and in fp32, and is scored after each of `--seconds` of
training. GPAN's rate falls over a whole run, so each of its points is a run of its own, ranker included.
All rank the whole catalogue for the same 10,000 test examples.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from timing import print_table

from gpan.catalog.data import load
from gpan.catalog.models import configure
from gpan.core.dataset import Dataset, Queries
from gpan.core.ranking import rank_metrics
from gpan.models.sequence.gpan import GPAN
from gpan.training.trainer import build_model, fit

HERE = Path(__file__).resolve().parent
PEERS = {"RecTools SASRec": "rectools", "RecBole STAMP": "recbole"}
CONFIG = configure("gpan", {"train.precision": "fp32", "data.validation": 0})
TEST_EXAMPLES = 10_000
Point = dict[str, float]
"""CPU `seconds`, the `examples` trained on in them, and the metrics."""


def as_lists(queries: Queries) -> list[list[int]]:
    values = queries.values.tolist()
    return [
        values[start:end] for start, end in zip(queries.start.tolist(), queries.end.tolist(), strict=True)
    ]


def gpan_point(data: Dataset[Any], epochs: int) -> Point:
    model, started = (
        build_model(GPAN, CONFIG.override({"train.epochs": epochs}), data.sizes),
        time.process_time(),
    )
    *_, last = fit(model, data)
    spent = {
        "seconds": time.process_time() - started,
        "examples": sum(e.examples for e in last.history.epochs),
    }
    return spent | model.evaluate(data.test).metrics


def peer_points(peer: str, data: Dataset[Any], seconds: list[float]) -> list[Point]:
    """A peer's script reads job.json, and writes its top 20 lists after each of `seconds` to lists.json."""
    job = {
        "sessions": as_lists(data.train.whole()),
        "prefixes": as_lists(data.test.prefixes),
        "seconds": seconds,
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.json").write_text(json.dumps(job))
        command = [HERE.parent / f".venv-{peer}/bin/python", HERE / f"peer_{peer}.py"]
        subprocess.run(command, cwd=folder, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
        points = json.loads(Path(folder, "lists.json").read_text())
    for point in points:
        hit, place = (torch.tensor(point.pop("lists")) == data.test.targets[:, None]).max(1)
        point |= rank_metrics(torch.where(hit, place + 1, torch.inf))
    return points


def plot(curves: dict[str, list[Point]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), dpi=110, layout="constrained")
    for axes, metric in zip(figure.subplots(1, 2), ("hit_at_20", "mrr_at_20"), strict=True):
        for name, points in curves.items():
            axes.plot([p["seconds"] for p in points], [p[metric] for p in points], "o-", label=name)
        axes.set(xlabel="CPU seconds of training", title=f"Diginetica, test/{metric.replace('_at_', '@')}")
        axes.set(xlim=(0, None), ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, nargs="+", default=[30, 60, 90])
    parser.add_argument("--plot", type=Path, default=HERE.parent / "docs/peers.png")
    given = parser.parse_args()
    torch.set_num_threads(1)
    whole = load("diginetica", CONFIG).split(CONFIG)
    chosen = torch.linspace(0, len(whole.test) - 1, TEST_EXAMPLES).long()
    sample = replace(whole, test=replace(whole.test, **{k: v[chosen] for k, v in vars(whole.test).items()}))
    found = {name: peer_points(peer, sample, given.seconds) for name, peer in PEERS.items()}
    found = {"GPAN": [gpan_point(sample, epochs) for epochs in (1, CONFIG.train.epochs)], **found}
    plot(found, given.plot)
    rows = [
        (
            name,
            f"{p['seconds']:.0f}",
            f"{p['examples'] / p['seconds']:,.0f}",
            f"{p['hit_at_20']:.3f}",
            f"{p['mrr_at_20']:.3f}",
        )
        for name, points in found.items()
        for p in points
    ]
    print_table(("model", "CPU seconds", "examples a second", "hit@20", "mrr@20"), rows)
