"""An index that finds the best items of a large catalogue without reading all of their vectors."""

from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

MIN_VALUES = 4_000_000
"""With fewer numbers in all vectors together, a plain product is about as fast."""
FETCHED_PER_ITEM, MIN_FETCHED = 4, 512
"""How many items the index proposes for each that is wanted, and at least."""
SAMPLE_ROWS, CHUNK_ROWS = 4096, 16_384
MAX_CODES = 256
"""Of one vector. FAISS adds their 8-bit products in 16 bits."""
MAX_CHANGED = 2000
"""An earlier index serves until so many vectors differ from those that it holds."""


class ItemIndex:
    """FAISS scans the vectors at two bits a number, and the items that it proposes are scored exactly."""

    def __init__(self, vectors: Tensor, bias: Tensor | None = None, earlier: Self | None = None) -> None:
        """[items, dim] on the CPU, and [items]. It shares the codes of an `earlier` one if few differ."""
        self._vectors, self._bias = vectors, bias
        self._lender: ItemIndex | None = None
        self._changed = torch.zeros(0, dtype=torch.long)
        lender = earlier and (earlier._lender or earlier)
        if lender and bias is None and len(old := lender._vectors) <= len(vectors):
            pairs = zip(old.split(CHUNK_ROWS), vectors[: len(old)].split(CHUNK_ROWS), strict=True)
            differs = torch.cat([(before != after).any(1) for before, after in pairs])
            changed = torch.cat([differs.nonzero()[:, 0], torch.arange(len(old), len(vectors))])
            if len(changed) <= MAX_CHANGED:
                self._lender, self._changed = lender, changed

    @staticmethod
    def pays_for(vectors: Tensor) -> bool:
        return vectors.is_cpu and vectors.numel() >= MIN_VALUES

    def search(self, queries: Tensor, count: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """[queries, dim] -> scores, and items that hold nearly all of each query's best `count`.

        Both are [queries, more than count], in no order. A spare place has the score -inf.
        """
        import faiss  # a small catalogue never needs it

        faiss.omp_set_num_threads(torch.get_num_threads())
        codes = (self._lender or self)._codes
        fetched = min(codes.ntotal, max(MIN_FETCHED, FETCHED_PER_ITEM * count))
        ones = None if self._bias is None else queries.new_ones(len(queries))
        items = torch.from_numpy(codes.search(_widened(queries, ones), fetched)[1])
        is_spare = items < 0
        if len(self._changed):
            is_spare = F.pad(is_spare | torch.isin(items, self._changed), (0, len(self._changed)))
            items = torch.cat([items, self._changed.expand(len(items), -1)], 1)
        items = items.clamp_(min=0)
        scores = queries.new_empty(items.shape)
        for query, own, row in zip(queries, items, scores, strict=True):
            torch.mv(self._vectors.index_select(0, own).to(row.dtype), query, out=row)
        if self._bias is not None:
            scores += self._bias.take(items)
        return scores.masked_fill_(is_spare, -torch.inf).numpy(), items.numpy()

    @cached_property
    def _codes(self) -> Any:
        import faiss

        bias = None if self._bias is None else (self._bias - self._bias.mean()) / 2

        def rows(which: slice) -> NDArray[np.float32]:
            return _widened(self._vectors[which], None if bias is None else bias[which])

        sample = rows(slice(None, None, max(1, len(self._vectors) // SAMPLE_ROWS)))
        width = sample.shape[1]
        codes = faiss.IndexPQFastScan(width, width // _code_width(width), 4, faiss.METRIC_INNER_PRODUCT)
        codes.pq.cp.min_points_per_centroid = 1
        codes.train(sample)
        for first in range(0, len(self._vectors), CHUNK_ROWS):
            codes.add(rows(slice(first, first + CHUNK_ROWS)))
        return codes


def _code_width(width: int) -> int:
    """The numbers that share a code of four bits."""
    return 2 * -(-width // (2 * MAX_CODES))


def _widened(vectors: Tensor, bias: Tensor | None) -> NDArray[np.float32]:
    """With the bias twice in front, so that it gets a code of its own, and zeros to fill the last code."""
    if bias is not None:
        vectors = torch.cat([bias[:, None].expand(-1, 2), vectors], 1)
    return F.pad(vectors.float(), (0, -vectors.shape[1] % _code_width(vectors.shape[1]))).numpy()
