"""What a long tail of rare items costs: python benchmarks/tail.py FILE

FILE is a click log with the columns SessionId, ItemId and Time. Sessions whose items are each clicked once
are added to it, and the whole of `gpan.train` is timed. Runs go to a temporary store.
"""

import os
import sys
import tempfile
import time

import numpy as np
import pandas as pd
from timing import print_table

import gpan

CLICKS_A_SESSION = 4


def with_tail(log: pd.DataFrame, items: int) -> pd.DataFrame:
    item, (session, place) = -1 - np.arange(items), np.divmod(np.arange(items), CLICKS_A_SESSION)
    starts = np.random.default_rng(0).choice(log["Time"], items)
    tail = {"SessionId": -1 - session, "ItemId": item, "Time": starts[session] + 30 * place}
    return pd.concat([log, pd.DataFrame(tail)])


if __name__ == "__main__":
    head = pd.read_csv(sys.argv[1], sep="\t")
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(GPAN_HOME=home, MLFLOW_TRACKING_URI=f"sqlite:///{home}/mlflow.db")
        gpan.train("gpan", head[:5000], cpus=1)  # pays for the imports
        rows = []
        for items, shortlist in ((0, True), (70_000, True), (280_000, True), (280_000, False)):
            log, started = with_tail(head, items), time.process_time()
            gpan.train("gpan", log, overrides={"model.shortlist": shortlist}, cpus=1)
            seconds = time.process_time() - started
            size = f"{log['ItemId'].nunique():,}", f"{len(log):,}"
            rows.append([*size, shortlist, f"{seconds:.0f}", f"{1000 * seconds / len(log):.2f}"])
    print_table(["items", "clicks", "model.shortlist", "CPU seconds", "ms a click"], rows)
