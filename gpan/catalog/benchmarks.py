"""The public benchmarks: pinned to a commit of their source, downloaded once, and read as plain data."""

import os
import pickle
import shutil
import urllib.request
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from http.client import HTTPException
from io import BytesIO
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from gpan.core.errors import InputError
from gpan.core.files import atomic_write, home, sha256
from gpan.events.events import Events
from gpan.events.log import Log
from gpan.tasks.ratings.log import RatingLog
from gpan.tasks.sessions.data import sessions_of
from gpan.tasks.sessions.log import SessionLog

TIMEOUT_SECONDS = 30
SESSIONS, TRAIN, TEST = "all_train_seq.txt", "train.txt", "test.txt"
Lists = list[list[str]]
_GCE_GNN = (
    "https://raw.githubusercontent.com/CCIIPLab/GCE-GNN/212575302e42d64b8cf0b9ffe1b71b0db398d5be/datasets"
)
_CORNAC = (
    "https://raw.githubusercontent.com/PreferredAI/static-data/"
    "5c900be679a4194a715a4a5dd6190ccfa8f18394/cornac/datasets"
)


@dataclass(frozen=True)
class Pinned:
    """A data set's files, with their URL and checksums."""

    name: str
    url: str
    """Of the folder that holds the files."""
    sha256: Mapping[str, str]
    """By file name."""

    def fetch(self) -> Path:
        """The folder with these files, checked: under GPAN_DATA_DIR if it is there, else downloaded."""
        given = os.environ.get("GPAN_DATA_DIR")
        if not (given and (folder := Path(given).expanduser().resolve() / self.name).is_dir()):
            folder = home() / "data" / self.name
            for file in self.sha256:
                if not (folder / file).exists():
                    self._download(file, folder)
        for file in self.sha256:
            if not (folder / file).is_file():
                raise InputError(f"{folder / file} is missing. Get it from {self.url}/{file}.")
            if sha256(folder / file) != self.sha256[file]:
                raise InputError(
                    f"{folder / file} has the wrong SHA-256 checksum: it is cut off, or not the published "
                    f"{self.name}. Delete {folder} to download it again, or give its path to use it as it is."
                )
        return folder

    def _download(self, file: str, folder: Path) -> None:
        url = f"{self.url}/{file}"
        remedy = f"Try again, or put the file in $GPAN_DATA_DIR/{self.name}/."
        try:
            with atomic_write(folder / file) as scratch:
                with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as reply, scratch.open("wb") as out:
                    shutil.copyfileobj(reply, out)
                if sha256(scratch) != self.sha256[file]:
                    raise InputError(f"{url} arrived cut off or with the wrong SHA-256 checksum. {remedy}")
        except (OSError, HTTPException) as error:
            raise InputError(f"Cannot download {url}: {error}. {remedy}") from error


@dataclass(frozen=True)
class Benchmark:
    """A session benchmark, in the pickled layout of this field's research code."""

    sessions: Lists
    test: Lists
    """Each a prefix followed by its answer."""


class _PlainData(pickle.Unpickler):
    """An unpickler that refuses every global, which is the only way for a pickle to run code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain lists are read")


def is_benchmark(folder: Path) -> bool:
    """Whether `folder` has a benchmark's files, as opposed to text logs that share their names."""
    if (folder / SESSIONS).is_file():
        return True
    for path in filter(Path.is_file, (folder / TRAIN, folder / TEST)):
        with path.open("rb") as file:
            if file.read(2).startswith((b"\x80", b"((", b"(l", b"(]", b"]q")):
                return True
    return False


def read_benchmark(folder: Path) -> Benchmark:
    if (folder / SESSIONS).is_file():
        sessions = _lists(_load(folder / SESSIONS), folder / SESSIONS)
    elif (folder / TRAIN).is_file():
        sessions = _whole_sessions(read_examples(folder / TRAIN), folder / TRAIN)
    else:
        raise InputError(f"{folder} has neither {SESSIONS} nor {TRAIN}.")
    return Benchmark(sessions, read_examples(folder / TEST))


def read_examples(path: Path) -> Lists:
    """Read a pickled (prefixes, targets) pair as lists of a prefix followed by its target."""
    pair = _load(path)
    if not (_is_list(pair) and len(pair) == 2 and all(map(_is_list, pair)) and len(pair[0]) == len(pair[1])):
        raise InputError(f"{path} must hold a pair of equally long lists: prefixes, and their next items.")
    prefixes, (targets,) = _lists(pair[0], path), _lists([pair[1]], path)
    return [[*prefix, target] for prefix, target in zip(prefixes, targets, strict=True)]


def _load(path: Path) -> Any:
    try:
        return _PlainData(BytesIO(path.read_bytes()), encoding="utf-8").load()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # damaged pickles raise nearly every built-in error
        raise InputError(f"{path} is cut off, damaged or not a benchmark file: {error}.") from error


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple)


def _lists(value: Any, path: Path) -> Lists:
    if not (_is_list(value) and value and all(_is_list(row) and row for row in value)):
        raise InputError(f"{path} must hold lists of item ids, none of them empty.")
    if bad_types := set(map(type, chain.from_iterable(value))) - {int, str}:
        raise InputError(
            f"{path} has an item id of type {bad_types.pop().__name__}; ids are integers or text."
        )
    return [list(map(str, row)) for row in value]


def _whole_sessions(examples: Lists, path: Path) -> Lists:
    """The sessions that `examples` were cut from, longest prefix first or last."""
    for step in (1, -1):
        growing = examples[::step]
        if len(growing[0]) == 2 and all(len(b) == 2 or b[:-1] == a for a, b in pairwise(growing)):
            whole = [a for a, b in pairwise(growing) if len(b) == 2]
            return [*whole, growing[-1]][::step]
    raise InputError(
        f"{path} does not list each session's prefixes together and in full, so whole sessions cannot be "
        f"held out for validation. Put the sessions themselves beside it, as {SESSIONS}."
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


def _gce_gnn(folder: str, sessions_sha256: str, test_sha256: str) -> PreparedData:
    files = Pinned(folder.lower(), f"{_GCE_GNN}/{folder}", {SESSIONS: sessions_sha256, TEST: test_sha256})
    return PreparedData("sessions", lambda: session_benchmark(files.name, files.fetch()))


def _amazon(name: str, folder: str, checksum: str) -> PreparedData:
    def load() -> Log:
        files = Pinned(name, f"{_CORNAC}/{folder}", {"rating.zip": checksum})
        kinds = {"user": "str", "item": "str", "rating": "float64", "time": "int64"}
        table = pd.read_csv(files.fetch() / "rating.zip", names=list(kinds), dtype=kinds)
        return RatingLog.of(name, ratings_of(table.assign(time=table["time"] * 10**9)), order="random")

    return PreparedData("ratings", load)


BENCHMARKS = {
    "diginetica": _gce_gnn(
        "diginetica",
        "55694865221c682aaa9df6cd5a4ddccff5de902334df5605c5767ee464e11365",
        "b2b81f9cb22feb2174feeb3e678b9de5e41ff1653bf23cdaf9046e5404f002ff",
    ),
    "tmall": _gce_gnn(
        "Tmall",
        "40219a3222bc575e7061bd665c6dcaa4af3c37a8f8975868689ae0375b765d9c",
        "7813a743324943488c37efa35b511ec649dfcd7697f28f33dcb3d18420d3da5d",
    ),
    "nowplaying": _gce_gnn(
        "Nowplaying",
        "963019b0853b49273f81ba591b30be600194f74f71f11e8fc4cf549591416052",
        "2c51533a05683877c7e696506a410f13216d93886466fd83c3153166829bfcb9",
    ),
    "amazon-toys": _amazon(
        "amazon-toys", "amazon_toy", "1438e5bd1bd10b437b1c3e4d974a8b356802a8091ac856851286bf53fedeb28d"
    ),
    "amazon-music": _amazon(
        "amazon-music",
        "amazon_digital_music",
        "e27a68db7053415baa7756fe3b1c0768046e971b1b85ed9712a4cbf53ea7feb2",
    ),
}
