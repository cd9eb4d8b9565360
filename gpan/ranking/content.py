"""An item table as a source of candidates and of signals."""

from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from gpan.core.dataset import ItemFeatures
from gpan.core.index import CHUNK_ROWS, ItemIndex
from gpan.core.ranking import ItemMatrix
from gpan.items.ridge import fit_ridge
from gpan.ranking import kernels
from gpan.ranking.events import Flags, FlatEvents, Floats, Integers
from gpan.ranking.kernels import Array, kernel
from gpan.ranking.ranker import Ranker
from gpan.training.layers import unit_length

WINDOW, COMPARED = 50, 16
"""The latest items of a query whose features count, and those that are compared one by one."""
DISLIKED = 0.3
"""The weight of an item that was rated low: it still says what kind of item a user picks."""
LEVELS = 127
"""The kernels read features as 8-bit integers."""
PROFILES = ("mean", "last")
PRIOR_COSINE = 4.0
"""The weight of the cosines, shared among the columns, where nothing else is known of an item or a query."""
NETWORK_COSINE = 3.0
"""In `joint_vectors`: the weight of the network's cosine, beside the fitted weights of the columns'."""
KIND_SHARE = 0.7
"""There, an item's category weighs at least as much as the network, and this share of the heaviest column."""
TELLING_WIDTH = 9
"""A narrower column is a number or has few values, which alone do not say what an item is like."""


class Content:
    """Compares queries with items by their features, column by column."""

    def __init__(
        self, features: ItemFeatures, known: Flags, trust: Floats, earlier: Self | None = None
    ) -> None:
        """`known` flags the items that the networks know. `trust`, [2, columns], weighs the `profiles`.

        An `earlier` one, of the same model, lends its indexes.
        """
        self.features, self.edges = features, np.cumsum([0, *features.widths])
        self.trust = trust.repeat(features.widths, axis=1)
        is_added = np.arange(len(features)) >= len(features) - features.added
        known = known[: len(features)]
        pools = (known, ~known & ~is_added, is_added)  # apart, so that no kind crowds another out
        lent = earlier._pools if earlier else {}
        same = earlier if earlier and earlier.features.origin is features.origin else None
        self._pools: dict[int, _Pool] = {
            kind: lent[kind] if same and pool is not is_added else _Pool(features, pool, lent.get(kind))
            for kind, pool in enumerate(pools)
            if pool.any()
        }
        self.table: NDArray[np.int8] = np.zeros((len(features) + 1, self.edges[-1]), np.int8)
        """The features in LEVELS. The last row, of zeros, stands for all unknown items."""
        shared = len(features) - features.added if same else 0
        if same:
            self.table[:shared] = same.table[:shared]
        for first in range(shared, len(features), CHUNK_ROWS):
            part = features.values[first : first + CHUNK_ROWS]
            self.table[first : first + len(part)] = part.float().mul_(LEVELS).round_().numpy()

    def weights(self, events: FlatEvents) -> NDArray[np.float64]:
        """[events]: how much each one's features say of its query."""
        return _weights(events.item, events.back, events.steps_back, events.liked, len(self.features))

    def profiles(self, events: FlatEvents) -> Floats:
        """[queries, 2, width]: a mean of each query's items that favours late ones, and its last item.

        Each column has unit length, so that its product with an item's is a cosine.
        """
        return _profiles(self.table, self.edges, events.start, events.item, self.weights(events))

    def cosines(self, profiles: Floats, row: Integers, item: Integers) -> Floats:
        """[2, columns, pairs]"""
        return np.asarray(kernels.products(self.table, self.edges, profiles, row, item) / LEVELS)

    def nearest(self, events: FlatEvents, row: Integers, item: Integers) -> tuple[Floats, Integers]:
        """For each pair: the best mean cosine with one of the query's latest liked items, and that item."""
        sources = events.start, events.item, events.liked & (events.back < COMPARED)
        found, nearest = kernels.likeness(self.table, None, sources, row, item)
        return found[2] / (LEVELS**2 * len(self.features.widths)), nearest

    def search(self, profiles: Floats, count: int, excluded: Flags | None = None) -> list[Integers]:
        """As `pair_keys`: the `count` items of each pool that are most like each query."""
        vectors = torch.from_numpy((profiles * self.trust).sum(1))
        return [pool.search(vectors, count, excluded) for pool in self._pools.values()]


@kernel
def _weights(item: Array, back: Array, steps_back: Array, liked: Array, listed: int) -> Array:
    found = np.zeros(len(item))
    for event in range(len(item)):
        if item[event] < listed and back[event] < WINDOW:
            found[event] = (1 if liked[event] else DISLIKED) / np.sqrt(1 + steps_back[event])
    return found


@kernel
def _profiles(table: Array, edges: Array, start: Array, item: Array, weights: Array) -> Array:
    found = np.zeros((len(start) - 1, 2, table.shape[1]), np.float32)
    for query in range(len(start) - 1):
        mean, last = found[query, 0], found[query, 1]
        for event in range(start[query], start[query + 1]):
            weight = np.float32(weights[event])
            if weight:
                for column, value in enumerate(table[item[event]]):
                    mean[column] += weight * value
                    last[column] = value
        for block in range(len(edges) - 1):
            for profile in (mean, last):
                part, squares = profile[edges[block] : edges[block + 1]], np.float32(0)
                for column in range(len(part)):
                    squares += part[column] ** 2
                factor = np.float32(1 / (np.sqrt(squares) + 1e-9))
                for column in range(len(part)):
                    part[column] *= factor
    return found


def content_prior(features: ItemFeatures | None) -> dict[str, float]:
    """The weights of the content's signals before any fit."""
    columns = range(len(features.widths) if features else 0)
    return {f"content.cold_{own}_{n}": PRIOR_COSINE / 2 / len(columns) for own in PROFILES for n in columns}


def column_trust(ranker: Ranker, features: ItemFeatures) -> Floats:
    """[2, columns]: how much the ranker makes of each cosine. It is positive, to guide a search."""
    columns = range(len(features.widths))
    slopes = [
        [[ranker.slope(f"content.{kind}{own}_{n}") for kind in ("", "cold_")] for n in columns]
        for own in PROFILES
    ]
    return np.asarray(np.sum(slopes, 2, np.float32).clip(min=1e-3))


def kind_bonus(ranker: Ranker, features: ItemFeatures) -> Floats:
    """[columns]: what `joint_vectors` adds to the weight of the most trusted of the `kinds`.

    The ranker's weights say what comes next. A substitute must above all be the same kind of thing.
    """
    trust = column_trust(ranker, features).sum(0)
    bonus: Floats = np.zeros_like(trust)
    if features.kinds:
        best = max(features.kinds, key=lambda column: trust[column])
        bonus[best] = max(0, max(NETWORK_COSINE, KIND_SHARE * trust.max()) - trust[best])
    return bonus


def joint_vectors(
    learned: torch.Tensor, features: ItemFeatures, ranker: Ranker, bonus: Floats
) -> torch.Tensor:
    """[known items, dim] -> [items, dim + width], whose cosines weigh the network and the columns.

    A new item's `learned` vector is a ridge regression from its features. One with no telling cell gets
    zeros, since the regression would make it the average item, which is like every other.
    """
    learned = unit_length(learned.cpu())
    predicted = fit_ridge(features.values, learned)
    trust = column_trust(ranker, features).sum(0) + bonus
    scales = torch.from_numpy(np.sqrt(trust / NETWORK_COSINE).repeat(features.widths))
    widths = np.array(features.widths)
    is_telling = torch.from_numpy((widths >= min(TELLING_WIDTH, widths.max())).repeat(widths))
    vectors = torch.empty(len(features), learned.shape[1] + len(scales))
    for first in range(0, len(features), CHUNK_ROWS):
        rows = slice(first, first + CHUNK_ROWS)
        values, own = features.values[rows].float(), learned[rows]
        network = torch.cat([own, unit_length(predicted(values[len(own) :]))])
        vectors[rows] = unit_length(torch.cat([network, values * scales], 1))
        is_blank = ~values[len(own) :, is_telling].any(1)
        vectors[rows][len(own) :][is_blank] = 0
    return vectors


class _Pool:
    """Some items, to be searched by their features."""

    def __init__(self, features: ItemFeatures, flags: Flags, earlier: Self | None) -> None:
        self.items = np.flatnonzero(flags)
        values = features.values.index_select(0, torch.from_numpy(self.items))
        self.index: ItemIndex | ItemMatrix
        if ItemIndex.pays_for(values):
            lender = earlier.index if earlier and isinstance(earlier.index, ItemIndex) else None
            self.index = ItemIndex(values, None, lender)
        else:
            self.index = ItemMatrix(values.float())

    def search(self, vectors: torch.Tensor, count: int, excluded: Flags | None) -> Integers:
        if isinstance(self.index, ItemIndex):
            scores, places = self.index.search(vectors, count)
        else:
            scores, places = self.index.multiply(vectors).numpy(), None
        if excluded is not None:
            np.copyto(scores, -np.inf, where=excluded[self.items if places is None else self.items[places]])
        best = kernels.top_columns(scores, min(count, scores.shape[1]))
        best = self.items[best if places is None else np.take_along_axis(places, best, 1)]
        return np.asarray((np.arange(len(best))[:, None] << 32) + best).ravel()
