"""The product of a chunk of queries with the items' vectors, by the fastest fp32 kernel at hand."""

from functools import cached_property

import torch
from torch import Tensor

HAS_ONEDNN = torch.backends.cpu.get_cpu_capability().startswith("AVX") and all(
    hasattr(torch.ops.mkldnn, name) for name in ("_reorder_linear_weight", "_linear_pointwise")
)
TILE_ROWS, TILE_ITEMS = 96, 6144
"""oneDNN allocates its result. A small one stays in the cache, where a large one would fault in new pages."""


class ItemMatrix:
    """Items' vectors, laid out for scoring. On AMD's CPUs, oneDNN is about twice as fast as `torch.mm`."""

    def __init__(self, vectors: Tensor) -> None:
        """[items, dim]"""
        self._columns = vectors.detach().T.contiguous()
        self._suits_onednn = HAS_ONEDNN and vectors.is_cpu and vectors.dtype == torch.float32

    def multiply(self, queries: Tensor, out: Tensor) -> Tensor:
        """[queries, dim] -> [queries, items], written to `out`"""
        if queries.shape[0] == 1 or not self._suits_onednn:
            return torch.mm(queries, self._columns, out=out)
        for rows, scores in zip(queries.split(TILE_ROWS), out.split(TILE_ROWS), strict=True):
            for tile, part in zip(self._tiles, scores.split(TILE_ITEMS, 1), strict=True):
                part.copy_(torch.ops.mkldnn._linear_pointwise(rows, tile, None, "none", [], ""))
        return out

    @cached_property
    def _tiles(self) -> list[Tensor]:
        tiles = self._columns.T.split(TILE_ITEMS)
        return [torch.ops.mkldnn._reorder_linear_weight(tile.contiguous(), TILE_ROWS) for tile in tiles]
