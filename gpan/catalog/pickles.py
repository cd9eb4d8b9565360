"""Session benchmarks in the pickled layout of this field's research code, read as plain data only."""

import pickle
from dataclasses import dataclass
from io import BytesIO
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NoReturn

from gpan.core.errors import InputError

SESSIONS, TRAIN, TEST = "all_train_seq.txt", "train.txt", "test.txt"
Lists = list[list[str]]


@dataclass(frozen=True)
class Benchmark:
    """A benchmark's training sessions and test examples."""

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
