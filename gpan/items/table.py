"""A table of items whose columns have been told apart, and the categories that a cell names."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpan.core.dataset import fingerprint, hash_ids

TEXT, CATEGORY, NUMBER, VECTOR = "text", "category", "number", "vector"
PRODUCTS, VARIANTS = "products", "variants"
LIST_MARKS, PATH_MARKS = "|;,", ">»/"
_YES = "1,true,t,yes,y,wahr,ja,vrai,oui,verdadero,sí,sim,in stock,instock,in_stock"
_NO = "0,false,f,no,n,falsch,nein,faux,non,falso,não,out of stock,outofstock,out_of_stock"
TRUTHS = dict.fromkeys(_YES.split(","), True) | dict.fromkeys(_NO.split(","), False)
"""Yes and no, as shops, databases and spreadsheets write them, in lower case."""


@dataclass(frozen=True)
class ColumnSpec:
    """How one column is read. A saved model keeps it, and reads later tables the same way."""

    name: str
    kind: str
    separators: str = ""
    """Of a category: the marks that part a list's entries, or a path's levels."""
    length: int = 0
    """Of a vector."""
    is_parent: bool = False
    """Whether it is the category that a product's variants share. It filters, and gives no features."""


@dataclass(frozen=True)
class ItemTable:
    """One row for each item, in the order of `Vocabulary.shuffled`, so that the file's own cannot matter."""

    name: str
    id_column: str
    ids: NDArray[np.object_]
    columns: Mapping[ColumnSpec, Any]
    """Text as an Arrow array, categories as a pandas Categorical, numbers as float64 [items], and vectors as
    float32 [items, length]. An empty cell is "", missing, NaN or a row of zeros."""
    notes: Mapping[str, str] = field(default_factory=dict)
    level: str = ""
    """Where the file has both: whether its items are the PRODUCTS or their VARIANTS."""
    products: frozenset[str] = frozenset()
    """The parents whose own cells the file has. A variant of any other lacks them."""
    unused: Mapping[str, NDArray[np.object_]] = field(default_factory=dict)
    """The columns that give no features, such as web addresses, as text for `fields` to show."""

    def digest(self, *, with_unused: bool = False) -> str:
        """A fingerprint of the ids, the columns' names and the cells. A training does not read the unused."""
        parts = [hash_ids(self.ids), hash_ids(np.array([spec.name for spec in self.columns], object))]
        for spec, cells in self.columns.items():
            own = cells.to_numpy(zero_copy_only=False) if spec.kind == TEXT else cells
            parts.append(own if spec.kind == VECTOR else pd.util.hash_array(own, categorize=False))
        if with_unused:
            parts += [pd.util.hash_array(cells, categorize=False) for cells in self.unused.values()]
        return fingerprint(*parts)

    def texts(self) -> dict[str, NDArray[np.object_]]:
        """The text columns and the `unused` ones, with None for an empty cell."""
        used = {spec.name: np.asarray(cells) for spec, cells in self.columns.items() if spec.kind == TEXT}
        used.update(self.unused)
        return {name: np.where(cells == "", np.array(None), cells) for name, cells in used.items()}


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
