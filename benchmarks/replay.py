"""A week of nightly retraining, replayed from a real log: python benchmarks/replay.py FILE...

The files together are one click log with the columns SessionId, ItemId and Time (seconds), such as
session-rec's sample of the RecSys Challenge 2015. Each night's champion is scored on the next day, beside
the first night's. Runs go to a temporary store.
"""

import os
import sys
import tempfile

import pandas as pd
from timing import print_table

import gpan
from gpan.catalog.data import load
from gpan.ops.progress import Progress
from gpan.ops.request import Request
from gpan.ops.retrain import retrain
from gpan.ops.retraining.policy import Policy
from gpan.recommender import Recommender

POLICIES = {"all days": Policy(), "2 days, cold": Policy("2d", warm=False), "2 days, warm": Policy("2d")}


def mrr(saved: Recommender, past: pd.DataFrame, tomorrow: pd.DataFrame) -> float:
    config = saved.model.config
    return saved.model.outcomes(
        load(past, config, test=tomorrow).split(config, saved.vocabularies).test
    ).metric


if __name__ == "__main__":
    log = pd.concat(pd.read_csv(path, sep="\t") for path in sys.argv[1:])
    day = log.groupby("SessionId")["Time"].transform("max") // 86_400
    days = sorted(day.value_counts().loc[lambda clicks: clicks > 1000].index)  # not a last day of 26 clicks
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(GPAN_HOME=home, MLFLOW_TRACKING_URI=f"sqlite:///{home}/mlflow.db")
        rows, first = [], None
        for night, today in enumerate(days[:-1], 1):
            past, tomorrow, cells = log[day <= today], log[day == days[night]], []
            for number, policy in enumerate(POLICIES.values()):
                decision = retrain(f"replay{number}", Request("gpan", past, cpus=1), None, policy, Progress())
                print(night, number, decision.reason, decision.lag, file=sys.stderr)
                first = first or gpan.load(f"models:/replay{number}/1")
                ref = f"models:/replay{number}@champion"
                score = f"{mrr(gpan.load(ref), past, tomorrow):.3f}" if decision.champion else "none"
                cells.append(score + " (refused)" * (not decision.promoted))
            rows.append([night, f"{len(tomorrow):,}", f"{mrr(first, past, tomorrow):.3f}", *cells])
    print_table(["night", "clicks the next day", "first night's model", *POLICIES], rows)
