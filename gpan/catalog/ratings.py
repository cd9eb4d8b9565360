"""DATA as users give it -> ratings."""

from pathlib import Path

import pandas as pd

from gpan.catalog.benchmarks import RATING_BENCHMARKS
from gpan.catalog.tables import Input, read_tables
from gpan.core.errors import InputError
from gpan.ingest.events import source_name
from gpan.ratings.config import RatingDataConfig
from gpan.ratings.data import RatingLog
from gpan.ratings.demo import generated
from gpan.ratings.prepare import RATING_RULES, prepare
from gpan.ratings.rows import Rows


def load_ratings(given: Input, config: RatingDataConfig) -> RatingLog:
    """`demo`, a benchmark by name, or the user's own ratings."""
    name = source_name(given.data)
    named = {pinned.name: pinned for pinned in RATING_BENCHMARKS}
    if name.lower() in ("demo", *named):
        if given.test is not None or given.columns:
            raise InputError(f"{name} has its own columns and test part. Leave out --test and --columns.")
        if name.lower() == "demo":
            return RatingLog.of("demo", generated())
        return RatingLog.of(name.lower(), _benchmark(named[name.lower()].fetch()), order="random")
    tables, account = read_tables(given, "ratings", config, RATING_RULES)
    return prepare(tables, config, account)


def _benchmark(folder: Path) -> Rows:
    kinds = {"user": "str", "item": "str", "rating": "float64", "time": "int64"}
    table = pd.read_csv(folder / "rating.zip", names=list(kinds), dtype=kinds)
    return Rows.of(table.assign(time=table["time"] * 10**9))
