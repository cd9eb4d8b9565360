"""An item table as a model keeps it: features to score by, values to filter by, and their featurizer."""

from collections.abc import Mapping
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
from gpan.items.clusters import MAX_EXACT, centres_of, cluster, nearest
from gpan.items.featurizer import Featurizer
from gpan.items.table import CATEGORY, NUMBER, ColumnSpec, ItemTable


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

    @classmethod
    def of(cls, table: ItemTable) -> Self:
        """Fit a featurizer on `table`, and apply it."""
        featurizer = Featurizer.fit(table)
        values, items = featurizer.transform(table), Vocabulary(table.ids)
        features = ItemFeatures(values, featurizer.widths, cluster(values))
        attributes = {spec: cells for spec, cells in table.columns.items() if spec.kind in (CATEGORY, NUMBER)}
        has_row = np.ones(len(items), bool)
        return cls(table.name, table.digest(), items, featurizer, features, attributes, has_row, table.notes)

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
        items, before = self.items.followed_by(table.ids), self.features
        kept = np.append(np.arange(len(self.items)), np.full(len(items) - len(self.items), UNKNOWN))
        grown, rows = self._taken(items, kept), items.encode(table.ids)
        values, clusters, new = (
            grown.features.values,
            grown.features.cluster,
            self.featurizer.transform(table),
        )
        at, changed = torch.from_numpy(rows), torch.zeros(len(rows), dtype=torch.bool)
        for spec, place in self.featurizer.places():
            if spec in table.columns:
                changed |= (values[at, place] != new[:, place]).any(1)
                values[at, place] = new[:, place]
        if len(items) > max(MAX_EXACT, 4 * (int(before.cluster.max()) + 1) ** 2):
            clusters = cluster(values)
        elif len(items) > MAX_EXACT and changed.any():
            clusters[at[changed]] = nearest(values[at[changed]], centres_of(before.values, before.cluster))
        attributes = {
            spec: _overwritten(cells, rows, table.columns[spec]) if spec in table.columns else cells
            for spec, cells in grown.attributes.items()
        }
        grown.has_row[rows] = True
        added = before.added + len(items) - len(self.items)
        return replace(
            grown,
            digest=digest_of_texts(self.digest, table.digest()),
            features=ItemFeatures(values, before.widths, clusters, added),
            attributes=attributes,
        )

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """As JSON and tensors. The ids are left out, since they are the model's."""
        arrays: dict[str, NDArray[Any]] = {"has_row": self.has_row}
        columns = []
        for number, (spec, own) in enumerate(self.featurizer.arrays.items()):
            arrays |= {f"{number}.{name}": array for name, array in own.items()}
            columns.append(asdict(spec))
            if (cells := self.attributes.get(spec)) is not None:
                arrays[f"{number}:cells"] = cells.codes if spec.kind == CATEGORY else cells
                columns[-1] |= {"categories": cells.categories.tolist()} if spec.kind == CATEGORY else {}
        about = {"name": self.name, "digest": self.digest, "id_column": self.featurizer.id_column}
        named = {"encoding": self.encoding} if self.encoding else {}
        tensors = {name: torch.tensor(array) for name, array in arrays.items()}
        tensors |= {"values": self.features.values, "cluster": self.features.cluster}
        return about | named | {"added": self.features.added, "columns": columns}, tensors

    @classmethod
    def from_stored(cls, about: Mapping[str, Any], tensors: Mapping[str, Tensor], items: Vocabulary) -> Self:
        """The reverse of `stored`."""
        arrays, attributes = {}, {}
        for number, column in enumerate(about["columns"]):
            spec, prefix = ColumnSpec(**{k: v for k, v in column.items() if k != "categories"}), f"{number}."
            arrays[spec] = {
                k.removeprefix(prefix): t.numpy() for k, t in tensors.items() if k.startswith(prefix)
            }
            if spec.kind in (CATEGORY, NUMBER):
                cells: Any = tensors[f"{number}:cells"].numpy()
                names = pd.Index(column.get("categories", []), dtype="str")
                attributes[spec] = pd.Categorical.from_codes(cells, names) if spec.kind == CATEGORY else cells
        featurizer, has_row = Featurizer(about["id_column"], arrays), tensors["has_row"].numpy()
        features = ItemFeatures(tensors["values"], featurizer.widths, tensors["cluster"], about["added"])
        return cls(
            about["name"],
            about["digest"],
            items,
            featurizer,
            features,
            attributes,
            has_row,
            encoding=about.get("encoding"),
        )

    def _taken(self, items: Vocabulary, rows: NDArray[np.int64]) -> Self:
        """A copy of these rows, where UNKNOWN stands for an empty one."""
        at, missing = torch.from_numpy(rows).clamp(min=0), torch.from_numpy(np.flatnonzero(rows == UNKNOWN))
        values, clusters = self.features.values.index_select(0, at), self.features.cluster[at]
        values[missing], clusters[missing] = 0, self.features.cluster.max() + 1
        return replace(
            self,
            items=items,
            features=ItemFeatures(values, self.features.widths, clusters),
            attributes={
                s: pd.api.extensions.take(c, rows, allow_fill=True) for s, c in self.attributes.items()
            },
            has_row=self.has_row[rows] & (rows != UNKNOWN),
        )


def _overwritten(cells: Any, rows: NDArray[np.int64], new: Any) -> Any:
    """A column of categories or numbers, with `new` ones in some rows."""
    places = np.arange(len(cells))
    places[rows] = len(cells) + np.arange(len(rows))
    if isinstance(cells, pd.Categorical):
        return union_categoricals([cells, new])[places].remove_unused_categories()
    return np.append(cells, new)[places]
