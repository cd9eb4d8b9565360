"""The categories in a cell, which may hold a list of them, or paths."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from gpan.core.dataset import hash_ids

LIST_MARKS, PATH_MARKS = "|;,", ">»/"
_YES = "1,true,t,yes,y,wahr,ja,vrai,oui,verdadero,sí,sim,in stock,instock,in_stock"
_NO = "0,false,f,no,n,falsch,nein,faux,non,falso,não,out of stock,outofstock,out_of_stock"
TRUTHS = dict.fromkeys(_YES.split(","), True) | dict.fromkeys(_NO.split(","), False)
"""Yes and no, as shops, databases and spreadsheets write them, in lower case."""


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


def entries(cell: str, separators: str) -> list[str]:
    """The distinct entries of a cell's list, where a path counts whole."""
    found = (as_label(entry, separators) for entry in _split(folded(cell), separators, LIST_MARKS))
    return list(dict.fromkeys(found))


def as_label(value: str, separators: str) -> str:
    """One category or path as `labels` spells it."""
    return ">".join(_split(folded(value), separators, PATH_MARKS))


def truths(categories: Iterable[str]) -> dict[str, bool]:
    """What each category means, if all of them say yes or no. Otherwise it is empty."""
    found = {}
    for category in categories:
        if folded(category) not in TRUTHS:
            return {}
        found[category] = TRUTHS[folded(category)]
    return found


def folded(text: str) -> str:
    """Without differences of letter case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _split(text: str, separators: str, marks: str) -> list[str]:
    used = "".join(mark for mark in marks if mark in separators)
    pieces = re.split(rf"(?<!\\)[{used}]", text) if used else [text]  # WooCommerce escapes a name's comma
    return [part for piece in pieces if (part := piece.strip().replace("\\,", ","))]
