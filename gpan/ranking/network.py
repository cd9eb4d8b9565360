"""A trained network as the ranker sees it: a vector for each query and one for each item."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpan.core.dataset import Queries
from gpan.core.index import ItemIndex
from gpan.core.ranking import CHUNK_SCORES, ItemMatrix, chunk_rows, top_k
from gpan.core.scores import NO_COLUMN, Scores, Shortlist
from gpan.ranking import kernels
from gpan.ranking.events import ITEM_BITS, Flags, FlatEvents, Floats, Integers
from gpan.training.layers import inverse_lengths, unit_length
from gpan.training.softmax import GPU_LOGITS

ENCODED_QUERIES = 1024
"""Queries that a network encodes at once."""
Bonus = tuple[Integers, Floats]
"""Distinct (query, item) keys in order of query, and the amounts to add to those pairs' logits."""
NO_BONUS: Bonus = np.zeros(0, np.int64), np.zeros(0, np.float32)


@dataclass(frozen=True)
class Embeddings:
    """A pair's logit is the product of the query's vector with the item's, plus the item's bias."""

    encode: Callable[[Queries], tuple[Tensor, Bonus | None]]
    """-> [queries, dim], and any bonus for the queries' own items."""
    items: Tensor
    """[items, dim]"""
    bias: Tensor | None = None
    normalize: bool = False
    """Whether an item's vector is its row of `items` at unit length. Those may be a mapped file."""

    def vectors(self, items: Tensor) -> Tensor:
        """[n] -> [n, dim]"""
        rows = self.items.index_select(0, items)
        return unit_length(rows) if self.normalize else rows


class Best(NamedTuple):
    """A network's best items for each query of a chunk, apart from the query's own."""

    items: Integers
    """[queries, count]"""
    logits: Floats
    own: Floats
    """[queries]: the largest among the query's own items."""


class Encoded:
    """What a network makes of a chunk of queries."""

    def __init__(self, network: "Network", vectors: Tensor, bonus: Bonus, buffer: Tensor | None) -> None:
        self.network, self.bonus, self.device = network, bonus, vectors.device
        self.vectors: Floats = vectors.numpy(force=True)
        self._on_device, self._buffer = vectors, buffer

    @cached_property
    def products(self) -> Tensor:
        """[queries, shortlist]: the logits, with the bonus only once `scores` has been read."""
        logits = self.network.matrix.multiply(self._on_device, self._buffer)
        return logits if self.network.bias is None else logits.add_(self.network.bias)

    @cached_property
    def scores(self) -> Scores:
        """The logits of the whole shortlist."""
        (keys, amounts), logits = self.bonus, self.products
        columns = self.network.columns.take(keys & ITEM_BITS, mode="clip")
        entries = (own[columns != NO_COLUMN] for own in (keys >> 32, columns, amounts))
        row, column, amount = (torch.from_numpy(own).to(self.device) for own in entries)
        logits[row, column] += amount
        return Scores(logits, self.network.shortlist)

    def logits(self, keys: Integers) -> Floats:
        """Of ascending (query, item) keys."""
        table, scales, biases = self.network.on_host
        items = table, scales if self.network.embeddings.normalize else None, biases
        return kernels.logits(*items, self.vectors, self.bonus, keys)

    def best(self, own: Integers, count: int) -> Best:
        """Of the shortlist. `own` are the keys of the queries' own items, distinct and ascending."""
        network, count = self.network, min(count, len(self.network.items))
        best_own = kernels.largest_by_query(own, self.logits(own), network.columns, len(self.vectors))
        if self._on_device.is_cpu and not network.index:
            columns, logits = kernels.best_others(self.products.numpy(), network.columns, own, count)
            return Best(network.items[columns], logits, best_own)
        if network.index:
            logits, columns = network.index.search(self._on_device, count)
        else:
            enough = count + int(np.bincount(own >> 32).max(initial=0))
            logits, columns = (found.cpu().numpy() for found in top_k(self.products, enough))
        rows, items = np.arange(len(logits))[:, None], network.items[columns]
        logits[kernels.places((rows << 32) + items, own) >= 0] = -np.inf
        best = rows, kernels.top_columns(logits, count)
        return Best(items[best], logits[best], best_own)


class Network:
    """Scores a shortlist of items for every query, or finds the best of a long one in an index."""

    def __init__(self, embeddings: Embeddings, shortlist: Shortlist) -> None:
        self.embeddings, self.shortlist = embeddings, shortlist
        self.items, self.columns = shortlist.items.cpu().numpy(), shortlist.columns.cpu().numpy()
        vectors = embeddings.vectors(shortlist.items).detach()
        self.bias = None if embeddings.bias is None else embeddings.bias[shortlist.items]
        self.index = ItemIndex(vectors, self.bias) if ItemIndex.pays_for(vectors) else None
        self.matrix = ItemMatrix(vectors)
        scores = CHUNK_SCORES if embeddings.items.is_cpu else GPU_LOGITS
        self.chunk_rows = min(ENCODED_QUERIES, chunk_rows(max(1, len(shortlist.items)), scores))

    def chunks(self, queries: Queries, rows: int) -> Iterator[Encoded]:
        """`rows` queries at a time, whose items it must all know. A chunk reuses the last one's memory."""
        if len(queries) <= rows:
            yield from [Encoded(self, *self._encode(queries), None)] if len(queries) else ()
            return
        buffer = self.embeddings.items.new_empty(rows, len(self.items))
        step = ENCODED_QUERIES // rows * rows
        for first in range(0, len(queries), step):
            vectors, (keys, amounts) = self._encode(queries[first : first + step])
            edges = (keys >> 32).searchsorted(np.arange(0, len(vectors) + rows, rows))
            for number, own in enumerate(vectors.split(rows)):
                part = slice(edges[number], edges[number + 1])
                yield Encoded(
                    self, own, (keys[part] - (number * rows << 32), amounts[part]), buffer[: len(own)]
                )

    def _encode(self, queries: Queries) -> tuple[Tensor, Bonus]:
        with torch.no_grad():
            vectors, bonus = self.embeddings.encode(queries)
        return vectors.to(self.embeddings.items.dtype), bonus or NO_BONUS

    @cached_property
    def on_host(self) -> tuple[Floats, Floats, Floats]:
        """The items' rows, the inverses of their lengths, and their biases."""
        items, bias = self.embeddings.items.detach().float().cpu(), self.embeddings.bias
        biases = np.zeros(len(items), np.float32) if bias is None else bias.numpy(force=True)
        return items.contiguous().numpy(), inverse_lengths(items)[:, 0].numpy(), biases

    def likeness(
        self, events: FlatEvents, is_used: Flags, row: Integers, item: Integers
    ) -> tuple[Floats, Integers]:
        """`kernels.likeness` by cosines, which are 0 for an unknown item."""
        table, scales, _ = self.on_host
        return kernels.likeness(table, scales, (events.start, events.item, is_used), row, item)


def best_columns(scores: Tensor, count: int) -> Integers:
    """[queries, items] -> [queries, up to count], in no order. On a CPU it is far quicker than `top_k`."""
    if not scores.is_cpu:
        return top_k(scores, count)[1].cpu().numpy()
    return np.asarray(kernels.top_columns(scores.numpy(), min(count, scores.shape[1])))
