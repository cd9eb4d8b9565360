"""An item table as a model keeps it: features to score by, cells to filter by and to show."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from pandas.api.types import union_categoricals
from torch import Tensor

from gpan.core.dataset import UNKNOWN, ItemFeatures, Vocabulary, digest_of_texts
from gpan.items.featurizer import Featurizer
from gpan.items.table import CATEGORY, NUMBER, TRUTHS, ColumnSpec, ItemTable, folded, truths

SAMPLE_VARIANTS, MIN_SHARED = 2000, 0.9
"""A column describes products if, of that many variants, this share have their first sibling's cell."""
TITLES = ("title|titel", "name", "")
"""Patterns of a title column's name, the best first. Any text is better than none."""


@dataclass(frozen=True)
class ItemCatalogue:
    """Everything that has an entry for each item is in the order of `items`."""

    name: str
    digest: str
    """A fingerprint of the table as it was read."""
    items: Vocabulary
    featurizer: Featurizer
    features: ItemFeatures
    attributes: Mapping[ColumnSpec, Any]
    """The category and number columns, as an `ItemTable` has them."""
    has_row: NDArray[np.bool_]
    """False for an item that only the log has."""
    notes: Mapping[str, str] = field(default_factory=dict)
    encoding: str | None = None
    """The one that the user named, in which later tables are read too."""
    level: str = ""
    """As `ItemTable.level`. Later tables are read at the same one."""
    last_merged: str = ""
    """The digest of the table that was merged last."""
    texts: Mapping[str, NDArray[np.object_]] = field(default_factory=dict)
    """The columns that are only shown, with None for an empty cell. Format 3 has none."""

    @classmethod
    def of(cls, table: ItemTable) -> Self:
        """Fit a featurizer on `table`, and apply it."""
        featurizer = Featurizer.fit(table)
        values, items = featurizer.transform(table), Vocabulary(table.ids)
        features = ItemFeatures(values, featurizer.widths, kinds=featurizer.kinds)
        attributes = {spec: cells for spec, cells in table.columns.items() if spec.kind in (CATEGORY, NUMBER)}
        has_row = np.ones(len(items), bool)
        own = cls(table.name, table.digest(), items, featurizer, features, attributes, has_row, table.notes)
        return replace(own, level=table.level, texts=table.texts())

    @property
    def parent(self) -> ColumnSpec | None:
        """The column of `attributes` that a product's variants share. An empty cell is a product alone."""
        return next((spec for spec in self.attributes if spec.is_parent), None)

    @property
    def title(self) -> str | None:
        """The column of `texts` by which people know an item."""
        names = [spec.name for spec in self.specs if spec.name in self.texts]
        for pattern in TITLES:
            for name in sorted(names, key=len):
                if re.search(pattern, name, re.IGNORECASE):
                    return name
        return None

    @property
    def specs(self) -> list[ColumnSpec]:
        """All columns: those with features, and then the parent."""
        return [*self.featurizer.arrays, *filter(None, [self.parent])]

    @cached_property
    def listed(self) -> NDArray[np.object_]:
        """The ids that have a row."""
        return self.items.ids[self.has_row]

    def described(self, seen: int) -> dict[str, str]:
        """Notes for a data report, where the first `seen` items are those of training."""
        without = self.items.ids[:seen][~self.has_row[:seen]]
        return {
            "item table": f"{self.name}: {self.has_row.sum():,} items, ids in {self.featurizer.id_column}",
            **self.notes,
            "items without a row": f"{len(without):,} of the {seen:,} in training"
            + "".join(f", such as {item[:60]!r}" for item in without[:1]),
            "unseen items": f"{len(self.items) - seen:,} are listed, and not in training",
        }

    def for_items(self, items: Vocabulary) -> Self:
        """In the order of a model's `items`. One that has no row gets empty cells."""
        return self._taken(items, self.items.encode(items.ids))

    def merged(self, table: ItemTable) -> Self:
        """With the cells of `table` in place of its own, and that table's new items at the end."""
        digest = table.digest(with_unused=True)
        if digest == self.last_merged:
            return self
        columns = {
            spec: _respelt(cells, self.attributes[spec]) if spec.kind == CATEGORY else cells
            for spec, cells in table.columns.items()
        }
        table = replace(table, columns=columns)
        items, before = self.items.followed_by(table.ids), self.features
        kept = np.append(np.arange(len(self.items)), np.full(len(items) - len(self.items), UNKNOWN))
        grown, rows = self._taken(items, kept), items.encode(table.ids)
        values = grown.features.values
        new = self.featurizer.transform(table)
        for spec, place in self.featurizer.places():
            if spec in table.columns:
                values[rows, place] = new[:, place]
        attributes = {
            spec: _overwritten(cells, rows, table.columns[spec]) if spec in table.columns else cells
            for spec, cells in grown.attributes.items()
        }
        texts = dict(grown.texts)
        for name, cells in table.texts().items():
            texts.setdefault(name, np.full(len(items), None))[rows] = cells
        for spec, place, takers, siblings in self._inheritance(table, rows, values):
            values[rows[takers], place] = before.values[siblings, place]
            if spec.name in self.texts:
                texts[spec.name][rows[takers]] = self.texts[spec.name][siblings]
            if spec in attributes:
                inherited = self.attributes[spec][siblings]
                attributes[spec] = _overwritten(attributes[spec], rows[takers], inherited)
        grown.has_row[rows] = True
        added = before.added + len(items) - len(self.items)
        trained = rows[rows < len(before) - before.added]
        origin = before.origin if values[trained].equal(before.values[trained]) else object()
        return replace(
            grown,
            digest=digest_of_texts(self.digest, digest),
            last_merged=digest,
            features=ItemFeatures(values, before.widths, added, before.kinds, origin),
            attributes=attributes,
            texts=texts,
        )

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """As JSON and tensors. The ids are left out, since they are the model's."""
        arrays: dict[str, NDArray[Any]] = {"has_row": self.has_row}
        columns = []
        for number, spec in enumerate(self.specs):
            own = self.featurizer.arrays.get(spec, {})
            arrays |= {f"{number}.{name}": array for name, array in own.items()}
            columns.append(asdict(spec))
            if (cells := self.attributes.get(spec)) is not None:
                arrays[f"{number}:cells"] = cells.codes if spec.kind == CATEGORY else cells
                columns[-1] |= {"categories": cells.categories.tolist()} if spec.kind == CATEGORY else {}
        about = {"name": self.name, "digest": self.digest, "id_column": self.featurizer.id_column}
        reading = {"encoding": self.encoding, "level": self.level}
        tensors = {name: torch.tensor(array) for name, array in arrays.items()}
        tensors["values"] = self.features.values
        texts = {name: cells.tolist() for name, cells in self.texts.items()}
        return about | reading | {"added": self.features.added, "columns": columns, "texts": texts}, tensors

    @classmethod
    def from_stored(cls, about: Mapping[str, Any], tensors: Mapping[str, Tensor], items: Vocabulary) -> Self:
        """The reverse of `stored`."""
        arrays, attributes = {}, {}
        for number, column in enumerate(about["columns"]):
            spec, prefix = ColumnSpec(**{k: v for k, v in column.items() if k != "categories"}), f"{number}."
            if not spec.is_parent:
                arrays[spec] = {
                    k.removeprefix(prefix): t.numpy() for k, t in tensors.items() if k.startswith(prefix)
                }
            if spec.kind in (CATEGORY, NUMBER):
                cells: Any = tensors[f"{number}:cells"].numpy()
                names = pd.Index(column.get("categories", []), dtype="str")
                attributes[spec] = pd.Categorical.from_codes(cells, names) if spec.kind == CATEGORY else cells
        featurizer, has_row = Featurizer(about["id_column"], arrays), tensors["has_row"].numpy()
        features = ItemFeatures(tensors["values"], featurizer.widths, about["added"], featurizer.kinds)
        own = cls(about["name"], about["digest"], items, featurizer, features, attributes, has_row)
        texts = {name: np.array(cells, object) for name, cells in about.get("texts", {}).items()}
        return replace(own, encoding=about.get("encoding"), level=about.get("level", ""), texts=texts)

    def _inheritance(
        self, table: ItemTable, rows: NDArray[np.int64], values: Tensor
    ) -> Iterator[tuple[ColumnSpec, slice, NDArray[np.int64], NDArray[np.int64]]]:
        """A variant that comes without its product's row takes the cells that listed variants share.

        Yields each such column, the rows of `table` whose `values` are empty there, and a sibling of each.
        """
        if not self.parent or self.parent not in table.columns:
            return
        parents = pd.Series(self.attributes[self.parent]).dropna().astype(object)
        first = pd.Series(parents.index, parents.to_numpy()).groupby(level=0).first()
        orphans = pd.Series(table.columns[self.parent]).astype(object)
        siblings = orphans[~orphans.isin(table.products)].map(first).dropna().astype(int)
        later = parents[parents.duplicated()].iloc[:SAMPLE_VARIANTS].map(first)
        stored = self.features.values
        same = stored[later.index.tolist()] == stored[later.tolist()]
        for spec, place in self.featurizer.places():
            if spec.kind != NUMBER and same[:, place].all(1).float().mean() > MIN_SHARED:
                own = siblings[~values[rows[siblings.index], place].any(1).numpy()]
                yield spec, place, np.array(own.index), np.array(own)

    def _taken(self, items: Vocabulary, rows: NDArray[np.int64]) -> Self:
        """A copy of these rows, where UNKNOWN stands for an empty one."""
        at, missing = torch.from_numpy(rows).clamp(min=0), torch.from_numpy(np.flatnonzero(rows == UNKNOWN))
        values = self.features.values.index_select(0, at).index_fill_(0, missing, 0)
        return replace(
            self,
            items=items,
            features=ItemFeatures(values, self.features.widths, kinds=self.features.kinds),
            attributes={
                s: pd.api.extensions.take(c, rows, allow_fill=True) for s, c in self.attributes.items()
            },
            texts={name: np.append(cells, np.array(None))[rows] for name, cells in self.texts.items()},
            has_row=self.has_row[rows] & (rows != UNKNOWN),
            last_merged="",
        )


def _respelt(new: Any, before: Any) -> Any:
    """Where the categories `before` are yes and no, the `new` ones in their spelling."""
    spellings = {meaning: category for category, meaning in truths(before.categories).items()}
    if not spellings:
        return new
    is_in_words = all(len(spelling) > 1 for spelling in spellings.values())

    def respelt(cell: str) -> str:
        if is_in_words and cell.removeprefix("-").isdecimal():  # a stock level for `true`
            cell = "1" if float(cell) > 0 else "0"
        return spellings.get(TRUTHS[folded(cell)], cell) if folded(cell) in TRUTHS else cell

    cells = pd.Categorical(pd.array([respelt(cell) for cell in new.categories], dtype="str"))
    return cells.take(new.codes, allow_fill=True)


def _overwritten(cells: Any, rows: NDArray[np.int64], new: Any) -> Any:
    """A column of categories or numbers, with `new` ones in some rows."""
    places = np.arange(len(cells))
    places[rows] = len(cells) + np.arange(len(rows))
    if isinstance(cells, pd.Categorical):
        return union_categoricals([cells, new])[places].remove_unused_categories()
    return np.append(cells, new)[places]
