"""The data sets that the benchmarks run on, by name. GPAN_DATA_DIR holds their files."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import gpan
from gpan.catalog.models import short_name, task_of
from gpan.cli.options import overrides
from gpan.core.metrics import Metrics
from gpan.events.log import Log
from gpan.tasks.demos import generated_purchases
from gpan.training.progress import Progress
from gpan.workflows.request import Request

Arguments = dict[str, Any]
"""Keywords of `gpan.train`."""

ALL_OF_TRAINING = {"data.validation": 0}
WITH_GUESTS = {"data.max_bad_rows": 0.3}
"""A quarter of Online Retail's rows have no customer."""
MOVIELENS, MOVIELENS_FILE = "movielens-1m", "movielens-1m/ml-1m.txt.xz"


def path(name: str) -> Path:
    return Path(os.environ.get("GPAN_DATA_DIR", "."), name).resolve()


def last_of_each_user(name: str) -> Arguments:
    """A user and their items on each line; each user's last item is the test."""
    lines = pd.read_csv(path(name), names=["line"])["line"].str.split()
    earlier = [(own[0], item) for own in lines for item in own[1:-1]]
    return {
        "data": pd.DataFrame(earlier, columns=["user", "item"]),
        "test": pd.DataFrame([(own[0], own[-1]) for own in lines], columns=["user", "item"]),
    }


def toys_by_time() -> Arguments:
    """Train before a day, and test after it on the users with two training events or more."""
    names = ["user", "item", "rating", "time"]
    ratings = pd.read_csv(path("amazon-toys/rating.zip"), names=names, dtype={"item": str})
    is_later = ratings["time"] >= pd.Timestamp("2014-01-21").timestamp()
    before, after = ratings[~is_later], ratings[is_later]
    test = after[after["user"].map(before["user"].value_counts()) >= 2]
    return {"model": "topn/gat", "data": before, "test": test}


def purchases(events: int, users: int, items: int) -> pd.DataFrame:
    """Generated: each user mostly keeps to one topic, and a fifth of the events follow a long tail."""
    rows = generated_purchases(events, users, items)
    return pd.DataFrame(
        {"user": rows.owners, "item": rows.items, "time": 1_500_000_000 + 7 * np.arange(events)}
    )


def _with_table(name: str, table: str) -> Callable[[], Arguments]:
    return lambda: SETS[name]() | {"items": path(table)}


SETS: dict[str, Callable[[], Arguments]] = {
    # Sessions
    "demo": lambda: {"model": "gpan", "data": "demo"},
    "diginetica": lambda: {"model": "gpan", "data": "diginetica", "overrides": ALL_OF_TRAINING},
    "diginetica-with-table": _with_table("diginetica", "items/diginetica.csv"),
    "tmall": lambda: {"model": "gpan", "data": "tmall", "overrides": ALL_OF_TRAINING},
    "nowplaying": lambda: {"model": "gpan", "data": "nowplaying", "overrides": ALL_OF_TRAINING},
    "session-rec": lambda: {
        "model": "gpan",
        "data": path("logs/session-rec-train.txt"),
        "test": path("logs/session-rec-test.txt"),
    },
    "globo": lambda: {
        "model": "gpan",
        "data": path("logs/globo-news.csv.xz"),
        "overrides": {"data.test_days": 1} | ALL_OF_TRAINING,
    },
    "store": lambda: {
        "model": "gpan",
        "data": path("logs/store-events.csv.xz"),
        "items": path("items/store-products.csv"),
    },
    "item-views": lambda: {"model": "gpan", "data": path("logs/diginetica-item-views.csv")},
    "yoochoose": lambda: {"model": "gpan", "data": path("logs/yoochoose-clicks.dat")},
    "otto": lambda: {"model": "gpan", "data": path("logs/otto.jsonl")},
    # Lists for users
    "online-retail": lambda: {
        "model": "topn/gat",
        "data": path("logs/online-retail.tar.xz"),
        "overrides": WITH_GUESTS,
    },
    "online-retail-with-table": _with_table("online-retail", "logs/online-retail.tar.xz"),
    "ta-feng": lambda: {"model": "topn/gat", "data": path("logs/ta-feng.csv.xz")},
    "gowalla": lambda: {
        "model": "topn/gat",
        "data": path("gowalla-checkins/train.csv.xz"),
        "test": path("gowalla-checkins/test.csv.xz"),
    },
    "beauty": lambda: {
        "model": "topn/gpan",
        "overrides": ALL_OF_TRAINING,
        **last_of_each_user("amazon-beauty/Beauty.txt"),
    },
    MOVIELENS: lambda: {"model": "topn/sasrec", "data": last_of_each_user(MOVIELENS_FILE)["data"]},
    "music": lambda: {"model": "topn/gat", "data": "amazon-music"},
    "toys": lambda: {"model": "topn/gat", "data": "amazon-toys"},
    "toys-with-table": _with_table("toys", "items/amazon-toys.csv"),
    "toys-by-time": toys_by_time,
    "toys-by-time-with-table": _with_table("toys-by-time", "items/amazon-toys.csv"),
    "many-users": lambda: {
        "model": "topn/gat",
        "data": purchases(1_200_000, 101_000, 10_000),
        "overrides": {"train.epochs": 1},
    },
    # Ratings
    "music-ratings": lambda: {"model": "gat", "data": "amazon-music"},
    "toys-ratings": lambda: {"model": "gat", "data": "amazon-toys"},
    "magazines": lambda: {"model": "gat", "data": path("logs/amazon-2018-magazines.csv")},
}


def arguments(name: str, settings: Sequence[str] = ()) -> Arguments:
    """A set's, with its task spelt out, and with further `settings` as KEY=VALUE."""
    given = SETS[name]()
    return given | {
        "model": short_name(given["model"]),
        "task": task_of(given).name,
        "overrides": {**given.get("overrides", {}), **overrides(list(settings))},
    }


def request_of(given: Arguments) -> Request:
    """What `gpan.train` makes of them. It gives the config and the split without a training."""
    others = {key: value for key, value in given.items() if key != "task"}
    return Request(**others, task_name=given["task"]).with_model(Progress())


def flags_of(given: Arguments, folder: Path) -> list[str]:
    """For `gpan train`. DataFrames are written to files in `folder`."""
    flags = [given["model"], f"--task={given['task']}"]
    for key in ("data", "test", "items"):
        if isinstance(value := given.get(key), pd.DataFrame):
            value.to_csv(file := folder / f"{key}.csv", index=False)
            flags.append(f"--{key}={file}")
        elif value:
            flags.append(f"--{key}={value}")
    return flags + [f"--set={key}={value}" for key, value in given["overrides"].items()]


def log_of(given: Arguments) -> Log:
    request = request_of(given | {"items": None})
    return request.source(request.run_config()).log


def sample_queries(given: Arguments, count: int) -> list[Any]:
    """Up to `count` that the set's visitors made."""
    request = request_of(given)
    return request.task.sample_queries(log_of(given).split(request.run_config()), count)


def saved_model(given: Arguments, folder: Path | None) -> str:
    """Where a model of the set is: in `folder` if that exists, and else newly trained and saved there."""
    if folder and folder.exists():
        return str(folder)
    return gpan.train(**given, cpus=1, out=folder, progress=False).model


def on_last_films(saved: str) -> Metrics:
    """A saved model's figures on each user's last film, which the set MOVIELENS leaves out."""
    last = last_of_each_user(MOVIELENS_FILE)["test"]
    rows = gpan.load(saved).recommend(last["user"].tolist(), 10)
    ranks = rows["rank"][rows["item"].to_numpy() == last["item"].to_numpy()[rows["query"]]]
    return {"hit_at_10": len(ranks) / len(last), "ndcg_at_10": (1 / np.log2(ranks + 1)).sum() / len(last)}
