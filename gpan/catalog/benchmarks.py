"""The public benchmarks, each pinned to a commit of its source, and how they are read."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from gpan.catalog.download import Pinned
from gpan.catalog.pickles import read_benchmark
from gpan.events.events import Events
from gpan.events.log import Log
from gpan.tasks.ratings.log import RatingLog
from gpan.tasks.sessions.data import sessions_of
from gpan.tasks.sessions.log import SessionLog

_GCE_GNN = (
    "https://raw.githubusercontent.com/CCIIPLab/GCE-GNN/212575302e42d64b8cf0b9ffe1b71b0db398d5be/datasets"
)
_CORNAC = (
    "https://raw.githubusercontent.com/PreferredAI/static-data/"
    "5c900be679a4194a715a4a5dd6190ccfa8f18394/cornac/datasets"
)

SESSION_BENCHMARKS = (
    Pinned(
        "diginetica",
        f"{_GCE_GNN}/diginetica",
        {
            "all_train_seq.txt": "55694865221c682aaa9df6cd5a4ddccff5de902334df5605c5767ee464e11365",
            "test.txt": "b2b81f9cb22feb2174feeb3e678b9de5e41ff1653bf23cdaf9046e5404f002ff",
        },
    ),
    Pinned(
        "tmall",
        f"{_GCE_GNN}/Tmall",
        {
            "all_train_seq.txt": "40219a3222bc575e7061bd665c6dcaa4af3c37a8f8975868689ae0375b765d9c",
            "test.txt": "7813a743324943488c37efa35b511ec649dfcd7697f28f33dcb3d18420d3da5d",
        },
    ),
    Pinned(
        "nowplaying",
        f"{_GCE_GNN}/Nowplaying",
        {
            "all_train_seq.txt": "963019b0853b49273f81ba591b30be600194f74f71f11e8fc4cf549591416052",
            "test.txt": "2c51533a05683877c7e696506a410f13216d93886466fd83c3153166829bfcb9",
        },
    ),
)

RATING_BENCHMARKS = (
    Pinned(
        "amazon-toys",
        f"{_CORNAC}/amazon_toy",
        {
            "rating.zip": "1438e5bd1bd10b437b1c3e4d974a8b356802a8091ac856851286bf53fedeb28d",
        },
    ),
    Pinned(
        "amazon-music",
        f"{_CORNAC}/amazon_digital_music",
        {
            "rating.zip": "e27a68db7053415baa7756fe3b1c0768046e971b1b85ed9712a4cbf53ea7feb2",
        },
    ),
)


@dataclass(frozen=True)
class PreparedData:
    """Data that comes with its own split: a benchmark, or the demo."""

    task: str
    load: Callable[[], Log]


def session_benchmark(name: str, folder: Path) -> Log:
    """Read a folder of pickled sessions as a log with a ready-made test split."""
    read = read_benchmark(folder)
    test = sessions_of(read.test, last_only=True)
    notes = {"test": "the benchmark's own; nothing is filtered"}
    return SessionLog.of(name, sessions_of(read.sessions), test, notes=notes)


def ratings_of(table: pd.DataFrame) -> Events:
    """From the columns user and item (text), rating and, if there is one, time (nanoseconds)."""
    user = pd.Categorical(table["user"])
    item = pd.Categorical(table["item"])
    columns = {"rating": table["rating"].to_numpy(np.float64)}
    if "time" in table:
        columns["time"] = table["time"].to_numpy(np.int64)
    codes = {"user": user.codes.astype(np.int32), "item": item.codes.astype(np.int32)}
    return Events.of(user.categories.to_numpy(object), item.categories.to_numpy(object), **codes, **columns)


def _amazon_ratings(name: str, folder: Path) -> Log:
    kinds = {"user": "str", "item": "str", "rating": "float64", "time": "int64"}
    table = pd.read_csv(folder / "rating.zip", names=list(kinds), dtype=kinds)
    return RatingLog.of(name, ratings_of(table.assign(time=table["time"] * 10**9)), order="random")


def _pinned(task: str, read: Callable[[str, Path], Log], files: Pinned) -> PreparedData:
    return PreparedData(task, lambda: read(files.name, files.fetch()))


BENCHMARKS = {
    **{files.name: _pinned("sessions", session_benchmark, files) for files in SESSION_BENCHMARKS},
    **{files.name: _pinned("ratings", _amazon_ratings, files) for files in RATING_BENCHMARKS},
}
