"""The categories in a cell, which may hold a list of them, or paths."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gpan.core.dataset import hash_ids

LIST_MARKS, PATH_MARKS = "|;,", ">»/"


def label_keys(cells: Sequence[str], separators: str) -> tuple[NDArray[np.int64], NDArray[np.uint64]]:
    """For each of the `labels` of some cells: its cell, and its hash."""
    found = [labels(cell, separators) for cell in cells]
    names = np.array([label for own in found for label in own], dtype=object)
    return np.repeat(np.arange(len(found)), [len(own) for own in found]), hash_ids(names)


def labels(cell: str, separators: str) -> list[str]:
    """The categories that a cell names: each entry of a list, and each level and beginning of a path."""
    found: list[str] = []
    for entry in _split(folded(cell), separators, LIST_MARKS):
        levels = _split(entry, separators, PATH_MARKS)
        found += [*levels, *(">".join(levels[:end]) for end in range(2, len(levels) + 1))]
    return list(dict.fromkeys(found))


def as_label(value: str, separators: str) -> str:
    """One category or path as `labels` spells it."""
    return ">".join(_split(folded(value), separators, PATH_MARKS))


def folded(text: str) -> str:
    """Without differences of letter case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _split(text: str, separators: str, marks: str) -> list[str]:
    used = "".join(mark for mark in marks if mark in separators)
    return [part for piece in (re.split(f"[{used}]", text) if used else [text]) if (part := piece.strip())]
