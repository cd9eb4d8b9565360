"""Rows that hold a list of items -> a row for each item."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpan.ingest.table import BadCell, Column, is_list, is_missing, list_lengths, matches, tidy


def split_cells(column: Column) -> Column:
    """`a b`, `a,b`, `a|b` or `["a", "b"]` as a list. Spaces separate only where nothing else does."""
    if is_list(column):
        return column
    text = pc.replace_substring_regex(tidy(column), r"""^[\[({]\s*|\s*[\])}]$|["']""", "")
    return pc.split_pattern_regex(text, r"\s*[,;|]\s*" if matches(text, "[,;|]").any() else r"\s+")


def or_single(lists: Column, singles: Column | None) -> Column:
    """Each row's one item as a list, or else its list."""
    if singles is None:
        return lists
    text = tidy(singles)
    own = pa.LargeListArray.from_arrays(np.arange(len(text) + 1), text)
    return pc.if_else(is_missing(text), lists.cast(own.type), own)


def exploded(columns: Mapping[str, Column]) -> tuple[dict[str, Column], NDArray[np.int64]]:
    """The columns with an entry for each item, and the row that each came from. An empty list keeps a row."""
    lengths = {role: list_lengths(c) for role, c in columns.items() if is_list(c)}
    counts = lengths["item"]
    row = np.repeat(np.arange(len(counts)), counts.clip(min=1))
    place = np.arange(len(row)) - np.searchsorted(row, row)
    found = {}
    for role, column in columns.items():
        if (own := lengths.get(role)) is None:
            found[role] = column.take(row)
        elif (odd := (own != counts) & (own > 0) & (counts > 0)).any():
            raise BadCell(odd, f"the list of items and that for {role} differ in length.")
        else:
            found[role] = column.flatten().take(
                pa.array((own.cumsum() - own)[row] + place, mask=own[row] == 0)
            )
    return found, row


class Prefixes:
    """RecBole's examples, each a prefix and its next item, put back together as sessions."""

    def __init__(self) -> None:
        self._owner: object = None
        self._last: list[str] = []

    def merged(self, columns: Mapping[str, Column], owner_role: str) -> dict[str, Column]:
        """`columns` with each row's new items as a list, and without the rows that bring none."""
        texts = pa.list_(pa.string())
        prefixes = split_cells(columns["prefix"]).cast(texts).to_pylist()
        rows = zip(columns[owner_role].to_pylist(), prefixes, tidy(columns["item"]).to_pylist(), strict=True)
        owners, items = zip(*self._continued(rows), strict=True) if prefixes else ((), ())
        new = {owner_role: pa.array(owners, columns[owner_role].type), "item": pa.array(items, texts)}
        return {role: column for role, column in {**columns, **new}.items() if role != "prefix"}

    def _continued(
        self, rows: Iterator[tuple[object, Sequence[str] | None, str]]
    ) -> Iterator[tuple[object, list[str]]]:
        """Each row's session and new items. A prefix may be cut short, and the longest may come first."""
        for owner, cells, item in rows:
            prefix, last = list(filter(None, cells or ())), self._last
            self._last = [*prefix, item]
            if prefix and (prefix == last or (owner == self._owner and prefix == last[-len(prefix) :])):
                yield self._owner, [item]
            elif self._last == last[:-1]:
                yield self._owner, []
            else:
                self._owner = owner
                yield owner, self._last
