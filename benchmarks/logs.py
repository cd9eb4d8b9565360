"""What happens to a shop's log from night to night: dirt in it, and retraining. Runs go to a temporary store.

    python benchmarks/logs.py cleaning      what is dropped of each kind of dirt; it trains nothing
    python benchmarks/logs.py dirt          what each does to the figures and the CPU time
    python benchmarks/logs.py gate          a poor and a good challenger on each, against yesterday's champion
    python benchmarks/logs.py nightly       each night's champion on the next day, against the first night's

The log is the set session-rec: clicks of a week, with the columns SessionId, ItemId and Time (seconds).
"""

import argparse
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from measuring import figures_text, gain_text, show, store_in
from numpy.typing import NDArray
from sets import SETS

import gpan
from gpan.catalog.data import load
from gpan.cli.options import overrides
from gpan.core.environment import environment
from gpan.core.intervals import PerExampleMetric, paired_gain
from gpan.core.metrics import metric_label

DAY, YEAR = 86_400, 365 * 86_400
METRICS = ("hit_at_20", "mrr_at_20")
ACCEPT = {"data.max_bad_rows": 0.25}
"""Without it, the log with a fifth of its ids missing is refused."""
POOR = {"model.blend": False, "train.lr": 0.0005, "train.epochs": 1}
Settings = dict[str, object]


def dirty_logs(log: pd.DataFrame) -> dict[str, pd.DataFrame]:
    rng, end, sessions = np.random.default_rng(0), log["Time"].max(), log["SessionId"].unique()

    def plus(items: NDArray[Any], start: float, gap: float) -> pd.DataFrame:
        times = start + gap * np.arange(len(items))
        return pd.concat([log, pd.DataFrame({"SessionId": 0, "ItemId": items, "Time": times})])

    def ahead(rows: int, years: int) -> pd.DataFrame:
        moved = log.sort_values("Time")[-3 * rows : -2 * rows]
        return pd.concat(
            [log, moved.assign(SessionId=-moved["SessionId"], Time=moved["Time"] + years * YEAR)]
        )

    crawl = rng.choice(log["ItemId"].unique(), 50_000)
    is_guest = log["SessionId"].isin(rng.choice(sessions, len(sessions) // 5, False))
    return {
        "clean": log,
        "a bot of 50,000 clicks in the test period": plus(crawl, end - 5000, 0.1),
        "the same in the training period": plus(crawl, end - 4 * DAY, 1),
        "a session that reloads a page 5,000 times": plus(
            np.full(5000, log["ItemId"].iloc[0]), end - 10_000, 2
        ),
        "20% of the sessions have the id `null`": log.assign(
            SessionId=log["SessionId"].astype(str).mask(is_guest, "null")
        ),
        "every row twice": pd.concat([log, log]),
        "3,500 rows dated 3 years ahead": ahead(3500, 3),
        "one row dated 2098": ahead(1, 84),
    }


def clicks(*parts: str) -> pd.DataFrame:
    return pd.concat(
        [pd.read_csv(SETS["session-rec"]()[part], sep="\t") for part in parts], ignore_index=True
    )


def session_ends(log: pd.DataFrame) -> "pd.Series[float]":
    return log.groupby("SessionId")["Time"].transform("max")


def night(name: str, log: pd.DataFrame, settings: Settings) -> str:
    return gpan.retrain(name, log, model="gpan", overrides=settings, cpus=1, progress=False).decision


def cleaning(_: Settings) -> None:
    for name, log in dirty_logs(clicks("data")).items():
        dropped = gpan.data(log, overrides=ACCEPT).dropped
        show(f"{name}: {sum(dropped.values()):,} of {len(log):,} rows are dropped: {dropped}")


def dirt(settings: Settings) -> None:
    clean = clicks("data")
    gpan.train("gpan", clean[:1000], overrides=settings, cpus=1, progress=False)  # pays for the imports
    for name, log in dirty_logs(clean).items():
        started = time.process_time()
        found = gpan.train("gpan", log, overrides=settings | ACCEPT, cpus=1, progress=False).metrics
        figures = figures_text({metric: found[f"test/{metric}"] for metric in METRICS})
        show(f"{name}: {figures}, in {time.process_time() - started:.1f} CPU s")


def gate(settings: Settings) -> None:
    clean, settings = clicks("data"), settings | ACCEPT
    yesterday = clean[session_ends(clean) < clean["Time"].max() - DAY]
    for number, (name, log) in enumerate(dirty_logs(clean).items()):
        night(shop := f"shop{number}", yesterday, settings)
        show(f"{name}: poor {night(shop, log, settings | POOR)}, good {night(shop, log, settings)}")


def outcomes(ref: str, past: pd.DataFrame, tomorrow: pd.DataFrame) -> dict[str, PerExampleMetric]:
    saved = gpan.load(ref)
    config = saved.model.config
    examples = load(past, config, test=tomorrow).test_examples(config, saved.vocabularies)
    return saved.model.evaluate(examples).per_example


def pooled(days: Sequence[PerExampleMetric]) -> PerExampleMetric:
    units = [own.units + (number << 32) for number, own in enumerate(days)]
    return replace(days[0], values=np.concatenate([own.values for own in days]), units=np.concatenate(units))


def nightly(settings: Settings) -> None:
    log = clicks("data", "test")
    day = session_ends(log) // DAY
    sizes = day.value_counts().sort_index()
    days = sizes.index[sizes > sizes.max() / 10]  # not a last day of a few clicks
    refs = {"the champion": "models:/shop@champion", "the first night's": "models:/shop/1"}
    found: dict[str, list[dict[str, PerExampleMetric]]] = {name: [] for name in refs}
    for number in range(1, len(days)):
        past, tomorrow = log[day < days[number]], log[day == days[number]]
        show(f"night {number}: {night('shop', past, settings)}")
        for name, ref in refs.items():
            found[name].append(own := outcomes(ref, past, tomorrow))
            show(f"  {name}: {figures_text({metric: own[metric].metric for metric in METRICS})}")
    for metric in METRICS:  # after the first night, on which they are one model
        fresh, stale = (pooled([own[metric] for own in nights[1:]]) for nights in found.values())
        show(f"retraining gains {gain_text(paired_gain(fresh, stale, 1))} of {metric_label(metric)}")


def main(words: Sequence[str] | None = None) -> None:
    parts = {part.__name__: part for part in (cleaning, dirt, gate, nightly)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--set", action="append", metavar="KEY=VALUE")
    args = parser.parse_args(words)
    with tempfile.TemporaryDirectory() as home, environment(store_in(Path(home))):
        for part in args.parts:
            parts[part](dict(overrides(args.set)))


if __name__ == "__main__":
    main()
