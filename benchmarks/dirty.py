"""What dirt in a real log does to figures, cost and the gate: python benchmarks/dirty.py FILE

FILE is a click log of several days, with the columns SessionId, ItemId and Time (seconds). Each kind of dirt
is added to it. Then one model is trained, and a good and a poor challenger meet the champion of the day
before. Runs go to a temporary store.
"""

import os
import sys
import tempfile
import time

import numpy as np
import pandas as pd
from timing import print_table

import gpan
from gpan.training.progress import Progress
from gpan.workflows.request import Request
from gpan.workflows.retrain.policy import RetrainPolicy
from gpan.workflows.retrain.workflow import retrain

DAY, YEAR = 86_400, 365 * 86_400
ACCEPT = {"data.max_bad_rows": 0.25}
"""Without it, the log with a fifth of its ids missing is refused."""
POOR = {"model.blend": False, "train.lr": 0.0005, "train.epochs": 1}


def dirty_logs(log: pd.DataFrame) -> dict[str, pd.DataFrame]:
    rng, end, sessions = np.random.default_rng(0), log["Time"].max(), log["SessionId"].unique()

    def plus(items: np.ndarray, start: float, gap: float) -> pd.DataFrame:
        times = start + gap * np.arange(len(items))
        return pd.concat([log, pd.DataFrame({"SessionId": 0, "ItemId": items, "Time": times})])

    def ahead(rows: int, years: int) -> pd.DataFrame:
        moved = log.sort_values("Time")[-3 * rows : -2 * rows]
        return pd.concat(
            [log, moved.assign(SessionId=-moved["SessionId"], Time=moved["Time"] + years * YEAR)]
        )

    crawl, guests = (
        rng.choice(log["ItemId"].unique(), 50_000),
        rng.choice(sessions, len(sessions) // 5, False),
    )
    return {
        "clean": log,
        "a bot of 50,000 clicks in the test period": plus(crawl, end - 5000, 0.1),
        "the same in the training period": plus(crawl, end - 4 * DAY, 1),
        "a session that reloads a page 5,000 times": plus(log["ItemId"][:1].repeat(5000), end - 10_000, 2),
        "20% of the sessions have the id `null`": log.assign(
            SessionId=log["SessionId"].astype(str).mask(log["SessionId"].isin(guests), "null")
        ),
        "every row twice": pd.concat([log, log]),
        "3,500 rows dated 3 years ahead": ahead(3500, 3),
        "one row dated 2098": ahead(1, 84),
    }


def gate(name: str, yesterday: pd.DataFrame, today: pd.DataFrame) -> list[str]:
    nights = ((yesterday, {}), (today, POOR), (today, {}))
    requests = (Request("gpan", log, overrides=settings | ACCEPT, cpus=1) for log, settings in nights)
    return [retrain(name, request, None, RetrainPolicy(), Progress()).decision for request in requests][1:]


if __name__ == "__main__":
    clean = pd.read_csv(sys.argv[1], sep="\t")
    before = clean[clean.groupby("SessionId")["Time"].transform("max") < clean["Time"].max() - DAY]
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(GPAN_HOME=home, MLFLOW_TRACKING_URI=f"sqlite:///{home}/mlflow.db")
        gpan.train("gpan", before[:5000], cpus=1)  # pays for the imports
        rows, costs = [], []
        for number, (name, log) in enumerate(dirty_logs(clean).items()):
            started = time.process_time()
            found = gpan.train("gpan", log, overrides=ACCEPT, cpus=1).metrics
            costs.append(time.process_time() - started)
            score = f"{100 * found['test/hit_at_20']:.1f} / {100 * found['test/mrr_at_20']:.1f}"
            rows.append([name, score, f"{costs[-1] / costs[0]:.2f}", *gate(f"shop{number}", before, log)])
            print(rows[-1], file=sys.stderr)
    print_table(["log", "test P@20 / MRR@20", "CPU time", "poor challenger", "good challenger"], rows)
