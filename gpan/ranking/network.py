"""A trained network as the ranker sees it: a vector for each query and one for each item."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from gpan.core.dataset import Queries
from gpan.core.ranking import CHUNK_SCORES, ItemMatrix, chunk_rows, top_k
from gpan.core.scores import NO_COLUMN, Scores, Shortlist
from gpan.ranking import kernels
from gpan.ranking.events import ITEM_BITS, Flags, Floats, Integers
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


@dataclass(frozen=True)
class Encoded:
    """What a network makes of a chunk of queries."""

    vectors: Floats
    bonus: Bonus | None
    scores: Scores
    """The logits of the shortlist."""


class Network:
    """Scores a shortlist of items for every query."""

    def __init__(self, embeddings: Embeddings, shortlist: Shortlist) -> None:
        self.embeddings, self.shortlist = embeddings, shortlist
        self.items, self.columns = shortlist.items.cpu().numpy(), shortlist.columns.cpu().numpy()
        self._matrix = ItemMatrix(embeddings.items.index_select(0, shortlist.items))
        self._bias = None if embeddings.bias is None else embeddings.bias[shortlist.items]
        scores = CHUNK_SCORES if embeddings.items.is_cpu else GPU_LOGITS
        self.chunk_rows = min(ENCODED_QUERIES, chunk_rows(max(1, len(shortlist.items)), scores))

    @torch.no_grad()
    def chunks(self, queries: Queries, rows: int) -> Iterator[Encoded]:
        """`rows` queries at a time, whose items it must all know. A chunk reuses the last one's memory."""
        buffer = self.embeddings.items.new_empty(min(rows, len(queries)), len(self.shortlist.items))
        step = ENCODED_QUERIES // rows * rows
        for first in range(0, len(queries), step):
            vectors, bonus = self.embeddings.encode(queries[first : first + step])
            for number, start in enumerate(range(0, vectors.shape[0], rows)):
                own = vectors[start : start + rows]
                logits, added = self._matrix.multiply(own, buffer[: own.shape[0]]), None
                if self._bias is not None:
                    logits += self._bias
                if bonus is not None:
                    keys = bonus[0] - (number * rows << 32)
                    is_own = (keys >= 0) & (keys < rows << 32)
                    added = keys[is_own], bonus[1][is_own]
                    places, is_scored = self.places(added[0])
                    write(logits, places, read(logits, places) + added[1][is_scored])
                yield Encoded(own.float().cpu().numpy(), added, Scores(logits, self.shortlist))

    def places(self, keys: Integers) -> tuple[Integers, Flags]:
        """Where some (query, item) keys are in a chunk's flattened logits, and which of them are."""
        column = self.columns.take(keys & ITEM_BITS, mode="clip")
        is_scored = column != NO_COLUMN
        return ((keys >> 32) * len(self.items) + column)[is_scored], is_scored

    @cached_property
    def on_host(self) -> tuple[Floats, Floats, Floats]:
        """The items' unit vectors, lengths and biases, each with a last row of zeros for unknown items."""
        items = F.pad(self.embeddings.items.detach().float().cpu(), (0, 0, 0, 1))
        lengths, bias = items.norm(dim=1), self.embeddings.bias
        biases = np.zeros(len(items), np.float32) if bias is None else F.pad(bias.cpu(), (0, 1)).numpy()
        return items.div_(lengths.clamp(min=1e-12)[:, None]).numpy(), lengths.numpy(), biases


def best_columns(scores: Tensor, count: int) -> Integers:
    """[queries, items] -> [queries, up to count], in no order. On a CPU it is far quicker than `top_k`."""
    if not scores.is_cpu:
        return top_k(scores, count)[1].cpu().numpy()
    return np.asarray(kernels.top_columns(scores.numpy(), min(count, scores.shape[1])))


def read(logits: Tensor, places: Integers) -> Floats:
    """`logits.take`, by NumPy where it can, whose calls cost far less."""
    if logits.is_cpu:
        return logits.numpy().take(places)
    return logits.take(torch.from_numpy(places).to(logits.device)).cpu().numpy()


def write(logits: Tensor, places: Integers, values: Floats) -> None:
    """`logits.put_`, likewise."""
    if logits.is_cpu:
        logits.numpy().put(places, values)
    else:
        logits.put_(torch.from_numpy(places).to(logits.device), torch.from_numpy(values).to(logits))
