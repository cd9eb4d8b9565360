"""Scores for a catalogue, held so that a long tail of items costs nothing until a query touches it.

A shortlist of items is scored for every query, and each query may have a few more of its own. All other
items rank below those, in one order for everybody.
"""

from dataclasses import dataclass
from typing import Protocol, Self

import torch
from torch import Tensor

from gpan.core.ranking import best_of, top_k

NO_COLUMN = -1


@dataclass(frozen=True)
class Shortlist:
    """The items that are scored for every query, and the order of the others."""

    items: Tensor
    """[columns], ascending"""
    rest: Tensor
    """The other items of the catalogue, most popular first."""
    rest_popularity: Tensor
    columns: Tensor
    """[catalogue + 1]: each item's column, or NO_COLUMN. The last entry stands for all unknown items."""

    @classmethod
    def of(cls, popularity: Tensor, size: int) -> Self:
        """The `size` most popular items."""
        order = torch.arange(len(popularity), device=popularity.device)
        items, rest = order, order[:0]
        if size < len(popularity):
            by_popularity = popularity.argsort(descending=True, stable=True)
            items, rest = by_popularity[:size].sort().values, by_popularity[size:]
        columns = order.new_full((len(order) + 1,), NO_COLUMN).index_copy_(0, items, order[: len(items)])
        return cls(items, rest, popularity[rest], columns)

    def column(self, items: Tensor) -> Tensor:
        return self.columns.index_select(0, items.clamp(max=self.columns.shape[0] - 1))


@dataclass(frozen=True)
class Entries:
    """Scores of single (query, item) pairs. An item past the catalogue is one that only its query knows."""

    row: Tensor
    item: Tensor
    value: Tensor

    def __getitem__(self, index: Tensor | slice) -> Self:
        return type(self)(self.row[index], self.item[index], self.value[index])


class Ranked(Protocol):
    """A chunk of queries that can name their best items. `Scores` explains the methods."""

    def __len__(self) -> int: ...

    def best(self, k: int, seen: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]: ...

    def best_seen(self, k: int, seen: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]: ...


@dataclass(frozen=True)
class Scores:
    """The scores of a chunk of queries: dense for the shortlist, sparse for other items."""

    dense: Tensor
    """fp32 [queries, shortlist]"""
    shortlist: Shortlist
    extra: Entries | None = None
    """Distinct pairs whose items are not on the shortlist."""

    def __len__(self) -> int:
        return self.dense.shape[0]

    def with_entries(self, entries: Entries) -> Self:
        """Write distinct `entries`, once and in place."""
        column = self.shortlist.column(entries.item)
        outside = column == NO_COLUMN
        extra = entries[outside] if outside.any() else None
        if extra is not None:
            entries, column = entries[~outside], column[~outside]
        flat, places = self.dense.view(-1), column.add(entries.row, alpha=self.dense.shape[1])
        flat.index_copy_(0, places, entries.value.to(flat.dtype))
        return type(self)(self.dense, self.shortlist, extra)

    def best(self, k: int, seen: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """Up to `k` scores and items for each query, best first. A list that ends early is padded with -inf.

        It leaves out the (row, item) pairs in `seen`, by overwriting them.
        """
        extra, shortlist = self.extra, self.shortlist
        if seen is not None:
            column = shortlist.column(seen[1])
            self.dense[seen[0][column != NO_COLUMN], column[column != NO_COLUMN]] = -torch.inf
            extra = extra and extra[~torch.isin(pair_keys(extra.row, extra.item), pair_keys(*seen))]
        scores, columns = top_k(self.dense, k)
        best = scores, shortlist.items.take(columns)
        if extra is not None:
            beaten = (extra.value < scores[extra.row, -1]) & (scores.shape[1] == k)
            best = _merge_extra(*best, extra[~beaten], k)
        if len(shortlist.rest) and (best[0].shape[1] < k or best[0][:, -1].isinf().any()):
            return self._fill_with_popular(*best, k, seen)
        return best

    def best_seen(self, k: int, seen: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """As `best`, of just those (row, item) pairs in `seen` that are on the shortlist."""
        column = self.shortlist.column(seen[1])
        pairs = seen[0][column != NO_COLUMN], column[column != NO_COLUMN]
        scores, columns = top_k(
            torch.full_like(self.dense, -torch.inf).index_put_(pairs, self.dense[pairs]), k
        )
        return scores, self.shortlist.items.take(columns)

    def _fill_with_popular(
        self, scores: Tensor, items: Tensor, k: int, seen: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, Tensor]:
        """Lists that are short of `k` items, continued with the rest of the catalogue."""
        rest, popularity = self.shortlist.rest, self.shortlist.rest_popularity
        rows, listed = torch.arange(len(self), device=items.device)[:, None], scores > -torch.inf
        taken = torch.cat([pair_keys(rows, items)[listed], *([pair_keys(*seen)] if seen else [])])
        enough = k + int(pairs_of(taken)[0].bincount(minlength=1).max())
        rest, popularity = rest[:enough].expand(len(self), -1), popularity[:enough]
        lowest = scores.where(listed, torch.inf).amin(1, keepdim=True)
        below = torch.where(lowest >= popularity[:1].sum(), popularity, popularity + lowest - 1)
        below = below.masked_fill(torch.isin(pair_keys(rows, rest), taken), -torch.inf)
        scores, order = torch.cat([scores, below], 1).sort(dim=1, descending=True, stable=True)
        return scores[:, :k], torch.cat([items, rest], 1).gather(1, order[:, :k])


def pair_keys(row: Tensor, item: Tensor) -> Tensor:
    """One integer for each (row, item), which sorts as the pair does."""
    return (row << 32) + item


def pairs_of(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The reverse of `pair_keys`."""
    return keys >> 32, keys & 0xFFFFFFFF


def _merge_extra(scores: Tensor, items: Tensor, extra: Entries, k: int) -> tuple[Tensor, Tensor]:
    """The best `k` of each row's `items` and its `extra` ones."""
    extra = extra[extra.row.argsort(stable=True)]
    counts = extra.row.bincount(minlength=len(scores))
    place = torch.arange(len(extra.row), device=counts.device) - (counts.cumsum(0) - counts)[extra.row]
    more_scores = scores.new_full((len(scores), int(counts.max())), -torch.inf)
    more_items = torch.zeros_like(more_scores, dtype=items.dtype)
    more_scores[extra.row, place], more_items[extra.row, place] = extra.value.to(scores.dtype), extra.item
    return best_of(torch.cat([scores, more_scores], 1), torch.cat([items, more_items], 1), k)
