"""From queries to ranked lists: candidates, their signals, the ranker's scores, and the best k."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from gpan.core.dataset import CPU, Queries
from gpan.core.ranking import refuse_nan
from gpan.core.scores import Scores
from gpan.core.sorting import distinct
from gpan.ranking import kernels
from gpan.ranking.candidates import FROM_NETWORK, Candidates, Chunk, Sources
from gpan.ranking.counts import EVENTS, Counts
from gpan.ranking.events import ITEM_BITS, Flags, Floats, Integers
from gpan.ranking.ranker import Ranker
from gpan.ranking.signals import signals_of

MAX_CHUNK_ROWS = 128
"""Queries ranked at once. Their signals then stay in the cache."""


@dataclass(frozen=True)
class Ranking:
    """A `Scorer` that ranks each query's candidates."""

    sources: Sources
    ranker: Ranker
    window: int | None
    """The latest events of a query that count, if not all."""
    repeats: bool
    """Whether a query's own items are usually wanted in its list."""
    keeps_unknown: bool
    """Whether that goes for items that only the query knows."""
    offsets: Floats | None = None
    """[catalogue + 1]: added to the score of an item with no counted event, unless the query holds it."""
    discounts: Floats | None = None
    """[catalogue + 1]: taken off the score of any item that the query does not hold."""

    def __call__(self, queries: Queries) -> Iterator["RankedScores"]:
        return (RankedScores(self, chunk) for chunk in self.chunks(queries))

    def following(self, counts: Counts, *, is_live: bool = True) -> Self:
        """With later counts, which may have more items. It shares the networks and the content."""
        return replace(self, sources=replace(self.sources, counts=counts, is_live=is_live))

    def for_carts(self, ranker: Ranker, baskets: Counts | None) -> Self:
        """With another head, for queries whose own items are never wanted."""
        return replace(self, sources=replace(self.sources, baskets=baskets), ranker=ranker, repeats=False)

    def chunks(self, queries: Queries) -> Iterator[Chunk]:
        sources, queries = self.sources, queries.to(CPU)
        queries = queries.last(self.window) if self.window else queries
        is_known = sources.known.take(queries.host_entries()[1], mode="clip")
        known = queries.only(is_known)
        if not (self.keeps_unknown or known is queries):
            queries = queries.only(sources.is_listed(queries.host_entries()[1]))
        rows = min(MAX_CHUNK_ROWS, *(network.chunk_rows for network in sources.networks))
        streams = (network.chunks(known, rows) for network in sources.networks)
        for number, encoded in enumerate(zip(*streams, strict=True)):
            yield Chunk(sources, queries[number * rows : (number + 1) * rows], encoded)

    def scores(self, candidates: Candidates) -> Floats:
        """[candidates]. A query with no known item gets what is popular, after its own items."""
        scores = self.ranker.scores(signals_of(candidates, self.ranker.groups).stacked(self.ranker.names))
        if self.offsets is not None:
            is_new = candidates.item_counts[:, EVENTS] == 0 if self.sources.counts else True
            scores += self.offsets.take(candidates.item, mode="clip") * (is_new & ~candidates.is_own)
        if self.discounts is not None:
            scores -= self.discounts.take(candidates.item, mode="clip") * ~candidates.is_own
        if candidates.chunk.has_empty:
            popularity = self.sources.popularity(candidates.item)
            fallback = np.where(candidates.is_own, 2 + scores / (1 + np.abs(scores)), popularity)
            scores = np.where(candidates.chunk.is_empty[candidates.row], fallback, scores)
        return scores


@dataclass(frozen=True)
class RankedScores:
    """A chunk of queries, whose candidates are scored when their best items are asked for."""

    ranking: Ranking
    chunk: Chunk
    excluded: Flags | None = None
    """For each item of the catalogue, and for any that the queries number past it."""

    def __len__(self) -> int:
        return len(self.chunk)

    @property
    def network(self) -> Scores:
        """The first network's logits."""
        return self.chunk.encoded[0].scores

    def without(self, excluded: Flags) -> Self:
        return replace(self, excluded=excluded if self.excluded is None else excluded | self.excluded)

    def best(self, k: int, seen: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """As `Scores.best`. Where too few candidates are left, more are fetched, and ranked below those."""
        chunk, barred = self.chunk, None if seen is None else np.sort(_keys_of(seen))
        candidates = chunk.candidates(with_own=self.ranking.repeats or seen is None)
        scores = self.ranking.scores(candidates)
        allowed = self._allowed(candidates.keys, barred)
        lists, shortest = self._lists(candidates.keys, scores, allowed, k)
        if shortest >= k:
            return lists
        keys, values = candidates.keys[allowed], scores[allowed]
        is_short = np.bincount(keys >> 32, minlength=len(chunk)) < k
        excluded = np.zeros(self.ranking.sources.size, bool) if self.excluded is None else self.excluded
        more = chunk.more_candidates(
            is_short, k + FROM_NETWORK, excluded, keys[:0] if barred is None else barred
        )
        more = more[candidates.places(more) == len(candidates)]
        more = more[self._allowed(more, barred)]
        keys = np.concatenate([keys, more])
        values = np.concatenate([values, self._below(Candidates(chunk, more), candidates, scores)])
        order = keys.argsort()
        return self._lists(keys[order], values[order], np.ones(len(keys), bool), k)[0]

    def best_seen(self, k: int, seen: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """As `Scores.best_seen`."""
        keys = distinct(_keys_of(seen))
        scores = self.ranking.scores(Candidates(self.chunk, keys))
        return self._lists(keys, scores, np.ones(len(keys), bool), k)[0]

    def _lists(
        self, keys: Integers, values: Floats, allowed: Flags, k: int
    ) -> tuple[tuple[Tensor, Tensor], int]:
        """`kernels.best_lists`, on the network's device."""
        refuse_nan(values)
        scores, items, shortest = kernels.best_lists(keys, values, allowed, len(self), k)
        lists, device = (torch.from_numpy(scores), torch.from_numpy(items)), self.chunk.encoded[0].device
        return lists if device == CPU else (lists[0].to(device), lists[1].to(device)), shortest

    def _allowed(self, keys: Integers, barred: Integers | None) -> Flags:
        """`barred` is ascending."""
        allowed = np.ones(len(keys), bool) if barred is None else kernels.places(keys, barred) < 0
        return allowed if self.excluded is None else allowed & ~self.excluded[keys & ITEM_BITS]

    def _below(self, more: Candidates, candidates: Candidates, scores: Floats) -> Floats:
        """The scores of `more`, pressed in their order below each query's lowest of the `candidates`.

        So neither `k` nor a filter changes the order of those.
        """
        floor = np.full(len(self), np.inf, np.float32)
        np.minimum.at(floor, candidates.row, scores)
        floor[self.chunk.is_empty] = np.inf
        own, floor = self.ranking.scores(more), floor[more.row]
        above = own > floor - 1
        own[above] = floor[above] - 1 / (2 + own[above] - floor[above])
        return own


def _keys_of(pairs: tuple[Tensor, Tensor]) -> Integers:
    return np.asarray((pairs[0].numpy(force=True) << 32) + pairs[1].numpy(force=True))
