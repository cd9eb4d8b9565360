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
from gpan.core.scores import Entries, Scores, Shortlist
from gpan.ranking import kernels
from gpan.ranking.events import Floats
from gpan.training.softmax import GPU_LOGITS

ENCODED_QUERIES = 1024
"""Queries that a network encodes at once."""


@dataclass(frozen=True)
class Embeddings:
    """A pair's logit is the product of the query's vector with the item's, plus the item's bias."""

    encode: Callable[[Queries], tuple[Tensor, Entries | None]]
    """-> [queries, dim], and amounts to add to the logits of some of their own items, in order of query."""
    items: Tensor
    """[items, dim]"""
    bias: Tensor | None = None


@dataclass(frozen=True)
class Encoded:
    """What a network makes of a chunk of queries."""

    vectors: Tensor
    bonus: Entries | None
    scores: Scores
    """The logits of the shortlist."""


class Network:
    """Scores a shortlist of items for every query."""

    def __init__(self, embeddings: Embeddings, shortlist: Shortlist) -> None:
        self.embeddings, self.shortlist = embeddings, shortlist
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
            for start in range(0, len(vectors), rows):
                own = vectors[start : start + rows]
                logits = self._matrix.multiply(own, buffer[: len(own)])
                if self._bias is not None:
                    logits += self._bias
                scores, added = Scores(logits, self.shortlist), None
                if bonus:
                    added = bonus[slice(*bonus.row.cpu().numpy().searchsorted([start, start + rows]))]
                    added = Entries(added.row - start, added.item, added.value)
                    scores.with_entries(added, add=True)
                yield Encoded(own, added, scores)

    @cached_property
    def on_host(self) -> tuple[Floats, Floats, Floats]:
        """The items' unit vectors, lengths and biases, each with a last row of zeros for unknown items."""
        items = F.pad(self.embeddings.items.detach().float().cpu(), (0, 0, 0, 1))
        lengths, bias = items.norm(dim=1), self.embeddings.bias
        biases = np.zeros(len(items), np.float32) if bias is None else F.pad(bias.cpu(), (0, 1)).numpy()
        return items.div_(lengths.clamp(min=1e-12)[:, None]).numpy(), lengths.numpy(), biases


def best_columns(scores: Tensor, count: int) -> Tensor:
    """[queries, items] -> [queries, up to count], in no order. On a CPU it is far quicker than `top_k`."""
    if not scores.is_cpu:
        return top_k(scores, count)[1]
    return torch.from_numpy(kernels.top_columns(scores.numpy(), min(count, scores.shape[1])))
