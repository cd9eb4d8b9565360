"""A table of items whose columns have been told apart: text, categories, numbers and vectors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpan.core.dataset import fingerprint, hash_ids

TEXT, CATEGORY, NUMBER, VECTOR = "text", "category", "number", "vector"
PRODUCTS, VARIANTS = "products", "variants"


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
        used = {
            spec.name: cells.to_numpy(zero_copy_only=False)
            for spec, cells in self.columns.items()
            if spec.kind == TEXT
        }
        return {
            name: np.where(cells == "", np.array(None), cells)
            for name, cells in (used | {**self.unused}).items()
        }
