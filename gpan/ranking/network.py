"""A trained network as the ranker sees it: a vector for each query and one for each item."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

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
    own_logit: Floats
    """[queries]: the largest among the query's own items."""


class Encoded:
    """What a network makes of a chunk of queries."""

    def __init__(self, network: "Network", vectors: Tensor, bonus: Bonus | None, buffer: Tensor) -> None:
        self.network, self.bonus, self.device = network, bonus, vectors.device
        self.vectors: Floats = vectors.float().cpu().numpy()
        self._on_device, self._buffer = vectors, buffer

    @cached_property
    def scores(self) -> Scores:
        """The logits of the whole shortlist."""
        network = self.network
        logits = network.matrix.multiply(self._on_device, self._buffer[: len(self.vectors)])
        if network.bias is not None:
            logits += network.bias
        if self.bonus is not None:
            places, is_scored = network.places(self.bonus[0])
            _write(logits, places, _read(logits, places) + self.bonus[1][is_scored])
        return Scores(logits, network.shortlist)

    def logits(self, row: Integers, item: Integers) -> Floats:
        """Of (row, known item) pairs, without the bonus."""
        table, scales, biases = self.network.on_host
        found = kernels.products(table, np.array([0, table.shape[1]]), self.vectors[:, None], row, item)[0, 0]
        return np.asarray(
            (found * scales[item] if self.network.embeddings.normalize else found) + biases[item]
        )

    def best(self, own: Integers, count: int) -> Best:
        """Of the shortlist. `own` are the keys of the queries' own items."""
        network, rows = self.network, np.arange(len(self.vectors))[:, None]
        places, is_scored = network.places(own)
        own = own[is_scored]
        if network.index:
            scores, columns = network.index.search(self._on_device, count)
            scores[np.isin(columns + rows * len(network.items), places, kind="sort")] = -np.inf
            best = rows, best_columns(torch.from_numpy(scores), count)
            columns, logits, own_logits = columns[best], scores[best], self._with_bonus(own)
        else:
            dense = self.scores.dense
            own_logits = _read(dense, places)
            _write(dense, places, np.full(len(places), -np.inf, np.float32))
            columns = best_columns(dense, count)
            logits = _read(dense, columns + rows * len(network.items))
            _write(dense, places, own_logits)
        own_logit = np.full(len(rows), -np.inf, np.float32)
        np.maximum.at(own_logit, own >> 32, own_logits)
        return Best(network.items[columns], logits, own_logit)

    def _with_bonus(self, keys: Integers) -> Floats:
        logits = self.logits(keys >> 32, keys & ITEM_BITS)
        if self.bonus is not None and len(self.bonus[0]):
            at = self.bonus[0].argsort()
            at = at.take(self.bonus[0].searchsorted(keys, sorter=at), mode="clip")
            logits += self.bonus[1][at] * (self.bonus[0][at] == keys)
        return logits


class Network:
    """Scores a shortlist of items for every query, or finds the best of a long one in an index."""

    def __init__(self, embeddings: Embeddings, shortlist: Shortlist) -> None:
        self.embeddings, self.shortlist = embeddings, shortlist
        self.items, self.columns = shortlist.items.cpu().numpy(), shortlist.columns.cpu().numpy()
        vectors = embeddings.vectors(shortlist.items).detach()
        self.bias = None if embeddings.bias is None else embeddings.bias[shortlist.items]
        self.index = ItemIndex(vectors, self.bias) if ItemIndex.pays_for(vectors) else None
        scores = CHUNK_SCORES if embeddings.items.is_cpu else GPU_LOGITS
        self.chunk_rows = min(ENCODED_QUERIES, chunk_rows(max(1, len(shortlist.items)), scores))

    @cached_property
    def matrix(self) -> ItemMatrix:
        return ItemMatrix(self.embeddings.vectors(self.shortlist.items))

    @torch.no_grad()
    def chunks(self, queries: Queries, rows: int) -> Iterator[Encoded]:
        """`rows` queries at a time, whose items it must all know. A chunk reuses the last one's memory."""
        buffer = self.embeddings.items.new_empty(min(rows, len(queries)), len(self.shortlist.items))
        step = ENCODED_QUERIES // rows * rows
        for first in range(0, len(queries), step):
            vectors, bonus = self.embeddings.encode(queries[first : first + step])
            for number, start in enumerate(range(0, vectors.shape[0], rows)):
                added = None
                if bonus is not None:
                    keys = bonus[0] - (number * rows << 32)
                    is_own = (keys >= 0) & (keys < rows << 32)
                    added = keys[is_own], bonus[1][is_own]
                yield Encoded(self, vectors[start : start + rows], added, buffer)

    def places(self, keys: Integers) -> tuple[Integers, Flags]:
        """Where some (query, item) keys are in a chunk's flattened logits, and which of them are."""
        column = self.columns.take(keys & ITEM_BITS, mode="clip")
        is_scored = column != NO_COLUMN
        return ((keys >> 32) * len(self.items) + column)[is_scored], is_scored

    @cached_property
    def on_host(self) -> tuple[Floats, Floats, Floats]:
        """The items' rows, the inverses of their lengths, and their biases.

        The two have a last 0, for unknown items.
        """
        items, bias = self.embeddings.items.detach().float().cpu(), self.embeddings.bias
        biases = np.zeros(len(items) + 1, np.float32) if bias is None else F.pad(bias.cpu(), (0, 1)).numpy()
        return items.contiguous().numpy(), F.pad(inverse_lengths(items)[:, 0], (0, 1)).numpy(), biases

    def likeness(
        self, events: FlatEvents, is_used: Flags, row: Integers, item: Integers
    ) -> tuple[Floats, Integers]:
        """`kernels.likeness` by cosines, which are 0 for an unknown item."""
        table, scales, _ = self.on_host
        return kernels.likeness(
            table, scales, (events.start, events.item, is_used), row, item.clip(max=len(table))
        )


def best_columns(scores: Tensor, count: int) -> Integers:
    """[queries, items] -> [queries, up to count], in no order. On a CPU it is far quicker than `top_k`."""
    if not scores.is_cpu:
        return top_k(scores, count)[1].cpu().numpy()
    return np.asarray(kernels.top_columns(scores.numpy(), min(count, scores.shape[1])))


def _read(logits: Tensor, places: Integers) -> Floats:
    """`logits.take`, by NumPy where it can, whose calls cost far less."""
    if logits.is_cpu:
        return logits.numpy().take(places)
    return logits.take(torch.from_numpy(places).to(logits.device)).cpu().numpy()


def _write(logits: Tensor, places: Integers, values: Floats) -> None:
    """`logits.put_`, likewise."""
    if logits.is_cpu:
        logits.numpy().put(places, values)
    else:
        logits.put_(torch.from_numpy(places).to(logits.device), torch.from_numpy(values).to(logits))
