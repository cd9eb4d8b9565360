"""A week of nightly retraining, replayed from a real log: python benchmarks/replay.py FILE...

The files together are one click log with the columns SessionId, ItemId and Time (seconds), such as
session-rec's sample of the RecSys Challenge 2015. Each night's champion is scored on the next day, as
`gpan evaluate` scores it. Runs go to a temporary store.
"""

import os
import sys
import tempfile
from dataclasses import replace

import numpy as np
import pandas as pd
from timing import print_table

import gpan
from gpan.catalog.data import load
from gpan.core.intervals import PerExampleMetric, paired_gain
from gpan.training.progress import Progress
from gpan.workflows.request import Request
from gpan.workflows.retrain.policy import RetrainPolicy
from gpan.workflows.retrain.workflow import retrain

WAYS = {
    "default": ({}, RetrainPolicy()),
    "not updated": ({"train.update": False}, RetrainPolicy()),
    "2 days, warm": ({}, RetrainPolicy("2d")),
    "2 days, cold": ({}, RetrainPolicy("2d", warm=False)),
}


def outcomes(ref: str, past: pd.DataFrame, tomorrow: pd.DataFrame, night: int) -> dict[str, PerExampleMetric]:
    """Example by example, with sessions numbered apart from other nights'."""
    saved = gpan.load(ref)
    config = saved.model.config
    part = load(past, config, test=tomorrow).test_examples(config, saved.vocabularies)
    return {
        k: replace(own, units=own.units + (night << 32))
        for k, own in saved.model.evaluate(part).per_example.items()
    }


def pooled(nights: list[dict[str, PerExampleMetric]], metric: str) -> PerExampleMetric:
    values, units = (
        np.concatenate([getattr(n[metric], name) for n in nights]) for name in ("values", "units")
    )
    return PerExampleMetric(values, units, 0.0)


def figures(ref: str, tomorrow: pd.DataFrame) -> dict[str, str]:
    """hit@20 / mrr@20 of the model and of `recent`."""
    result = gpan.evaluate(ref, tomorrow)
    return {
        name: f"{found['test/hit_at_20']:.3f} / {found['test/mrr_at_20']:.3f}"
        for name, found in (("model", result.metrics), ("recent", result.baselines["recent"]))
    }


if __name__ == "__main__":
    log = pd.concat(pd.read_csv(path, sep="\t") for path in sys.argv[1:])
    day = log.groupby("SessionId")["Time"].transform("max") // 86_400
    days = sorted(day.value_counts().loc[lambda clicks: clicks > 1000].index)  # not a last day of 26 clicks
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(GPAN_HOME=home, MLFLOW_TRACKING_URI=f"sqlite:///{home}/mlflow.db")
        rows, updated, stale = [], [], []
        for night, today in enumerate(days[:-1], 1):
            past, tomorrow, cells = log[day <= today], log[day == days[night]], []
            for number, (settings, policy) in enumerate(WAYS.values()):
                request = Request("gpan", past, overrides=settings, cpus=1)
                decision = retrain(f"replay{number}", request, None, policy, Progress())
                print(night, number, decision.reason, file=sys.stderr)
                ref = f"models:/replay{number}@champion"
                score = figures(ref, tomorrow)["model"] if decision.champion else "none"
                cells.append(score + f" ({decision.decision})" * (not decision.promoted))
            updated.append(outcomes("models:/replay0@champion", past, tomorrow, night))
            stale.append(outcomes("models:/replay1@champion", past, tomorrow, night))
            recent = figures("models:/replay0@champion", tomorrow)["recent"]
            rows.append([night, recent, figures("models:/replay0/1", tomorrow)["model"], *cells])
    print_table(["night", "recent", "first night's model", *WAYS], rows)
    for metric in updated[0]:
        gain = paired_gain(pooled(updated, metric), pooled(stale, metric), 1)
        print(f"The update's gain in {metric}: {gain.value:+.4f} ({gain.low:+.4f} to {gain.high:+.4f})")
