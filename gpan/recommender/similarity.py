"""Item vectors, and the items that are nearest to some others."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.dataset import Queries
from gpan.core.index import ItemIndex
from gpan.core.ranking import ItemMatrix, best_of, chunk_rows
from gpan.core.scores import Scores, Shortlist, pair_keys

MIN_ALLOWED_SHARE = 0.5
"""If the rules leave less of what the index proposes, all items are scored."""


class ItemSimilarity:
    """A scorer whose queries are single items, and whose scores are cosines."""

    def __init__(self, vectors: Tensor, earlier: Self | None = None) -> None:
        """[items, dim], of unit length. An `earlier` one lends its index."""
        self.vectors = vectors
        self.index: ItemIndex | None = None
        if ItemIndex.pays_for(vectors):
            self.index = ItemIndex(vectors, None, earlier.index if earlier else None)

    def __call__(self, queries: Queries) -> Iterator["Scores | _Nearest"]:
        chunks = queries.entries()[1].split(chunk_rows(len(self.vectors)))
        if self.index:
            return (_Nearest(self, self.vectors[items]) for items in chunks)
        buffer = self.vectors.new_empty(len(chunks[0]), len(self.vectors))
        cosines = (self._matrix.multiply(self.vectors[items], buffer[: len(items)]) for items in chunks)
        return (Scores(own, self.everything) for own in cosines)

    @cached_property
    def everything(self) -> Shortlist:
        return Shortlist.of(torch.zeros(len(self.vectors)), len(self.vectors))

    @cached_property
    def _matrix(self) -> ItemMatrix:
        return ItemMatrix(self.vectors)


@dataclass(frozen=True)
class _Nearest:
    """A chunk of queries whose best items come from the index. `Scores` explains the methods."""

    similarity: ItemSimilarity
    queries: Tensor
    excluded: NDArray[np.bool_] | None = None

    def __len__(self) -> int:
        return len(self.queries)

    def without(self, excluded: NDArray[np.bool_]) -> Self:
        return replace(self, excluded=excluded if self.excluded is None else excluded | self.excluded)

    def best(self, k: int, seen: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        assert self.similarity.index
        scores, items = self.similarity.index.search(self.queries, k)
        if self.excluded is not None:
            scores[self.excluded[items]] = -np.inf
        if seen is not None:
            keys = (np.arange(len(self))[:, None] << 32) + items
            scores[np.isin(keys, pair_keys(*seen).numpy(), kind="sort")] = -np.inf
        if np.isfinite(scores).sum(1).min() < max(k, MIN_ALLOWED_SHARE * scores.shape[1]):
            return self._exact().best(k, seen)
        return best_of(torch.from_numpy(scores), torch.from_numpy(items), k)

    def best_seen(self, k: int, seen: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        return self._exact().best_seen(k, seen)

    def _exact(self) -> Scores:
        cosines = self.queries @ self.similarity.vectors.T
        if self.excluded is not None:
            cosines.masked_fill_(torch.from_numpy(self.excluded[: cosines.shape[1]]), -torch.inf)
        return Scores(cosines, self.similarity.everything)
