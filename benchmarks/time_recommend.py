"""For speed.py, run with any checkout of gpan: python time_recommend.py MODEL QUERIES.json

For each turn's number on the standard input, it prints the CPU time of `recommend` as JSON.
"""

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import gpan

SINGLES = 50


def main(ref: str, file: str) -> None:
    model, queries = gpan.load(ref), json.loads(Path(file).read_text())

    def seconds(asked: list[Any]) -> float:
        started = time.process_time()
        model.recommend(asked)
        return time.process_time() - started

    for turn in sys.stdin:
        step = max(1, len(queries) // SINGLES)
        one = statistics.median(seconds([query]) for query in queries[int(turn) % step :: step])
        bulk = seconds(queries) / len(queries)
        print(json.dumps({"one recommend, ms": 1e3 * one, "in bulk, µs a query": 1e6 * bulk}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
