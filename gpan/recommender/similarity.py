"""Item vectors, and the items that are nearest to some others."""

from collections.abc import Iterator

import torch
from torch import Tensor

from gpan.core.dataset import Queries
from gpan.core.ranking import ItemMatrix, chunk_rows
from gpan.core.scores import Scores, Shortlist


class ItemSimilarity:
    """A `Scorer` whose queries are single items, and whose scores are cosines."""

    def __init__(self, vectors: Tensor) -> None:
        """[items, dim], of unit length"""
        self.vectors, self._matrix = vectors, ItemMatrix(vectors)
        self._everything = Shortlist.of(torch.zeros(len(vectors)), len(vectors))

    def __call__(self, queries: Queries) -> Iterator[Scores]:
        chunks = queries.entries()[1].split(chunk_rows(len(self.vectors)))
        buffer = self.vectors.new_empty(len(chunks[0]), len(self.vectors))
        for items in chunks:
            yield Scores(self._matrix.multiply(self.vectors[items], buffer[: len(items)]), self._everything)
