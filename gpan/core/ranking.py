"""Scores of a catalogue, and their best items. Evaluation and serving both rank here, so they agree."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.errors import TrainingError
from gpan.core.metrics import RANK_METRICS, Metrics

HAS_ONEDNN = torch.backends.cpu.get_cpu_capability().startswith("AVX") and all(
    hasattr(torch.ops.mkldnn, name) for name in ("_reorder_linear_weight", "_linear_pointwise")
)
TILE_ROWS, TILE_ITEMS = 96, 6144
"""oneDNN allocates its result. A small one stays in the cache, where a large one would fault in new pages."""


class ItemMatrix:
    """Items' vectors, laid out for scoring. On AMD's CPUs, oneDNN is about twice as fast as `torch.mm`."""

    def __init__(self, vectors: Tensor) -> None:
        """[items, dim]"""
        self._vectors = vectors.detach()
        self._suits_onednn = HAS_ONEDNN and vectors.is_cpu and vectors.dtype == torch.float32

    def multiply(self, queries: Tensor, out: Tensor | None = None) -> Tensor:
        """[queries, dim] -> [queries, items], written to `out` if that is given"""
        if queries.shape[0] == 1 or not self._suits_onednn:
            return torch.mm(queries, self._columns, out=out)
        out = queries.new_empty(len(queries), len(self._vectors)) if out is None else out
        for rows, scores in zip(queries.split(TILE_ROWS), out.split(TILE_ROWS), strict=True):
            for tile, part in zip(self._tiles, scores.split(TILE_ITEMS, 1), strict=True):
                part.copy_(torch.ops.mkldnn._linear_pointwise(rows, tile, None, "none", [], ""))
        return out

    @cached_property
    def _columns(self) -> Tensor:
        columns = self._vectors.T.contiguous()
        self._vectors = columns.T  # so that there is one copy
        return columns

    @cached_property
    def _tiles(self) -> list[Tensor]:
        tiles = self._vectors.split(TILE_ITEMS)
        return [torch.ops.mkldnn._reorder_linear_weight(tile.contiguous(), TILE_ROWS) for tile in tiles]


BLOCK = 64
_IN_BLOCK = np.arange(BLOCK)
CHUNK_SCORES = 1 << 22
MIN_CHUNK_ROWS = 48


def chunk_rows(items: int, scores: int = CHUNK_SCORES) -> int:
    """Queries to score at once: few enough to stay near the cache, enough for a fast matrix product."""
    return max(MIN_CHUNK_ROWS, scores // items)


def top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """[queries, items] fp32 -> the best min(k, items) scores and their items; ties go to the lower item.

    The best k items lie in the k blocks with the best maxima, so one cheap pass over the scores leaves
    little to sort. A NaN anywhere is an error.
    """
    queries, count = scores.shape
    blocks = count // BLOCK
    if queries == 1 and scores.is_cpu and blocks > k and (found := _top_k_of_one(scores, k)):
        return found
    if blocks <= 2 * k:
        items = _best_items(scores, np.arange(count), k)
    else:
        maxima = scores.unfold(1, BLOCK, BLOCK).amax(2)
        items = np.empty((queries, k * BLOCK + count % BLOCK), np.int64)
        best = _best_items(maxima, np.arange(blocks), k)
        items[:, : k * BLOCK] = (best[:, :, None] * BLOCK + _IN_BLOCK).reshape(queries, k * BLOCK)
        items[:, k * BLOCK :] = np.arange(blocks * BLOCK, count)
        items = _best_items(scores.gather(1, torch.from_numpy(items).to(scores.device)), items, k)
    chosen = torch.from_numpy(items).to(scores.device)
    return scores.gather(1, chosen), chosen


def best_of(scores: Tensor, items: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """As `top_k`, where each row has its own [queries, candidates] `items`."""
    order = _keys(scores.detach().cpu().numpy(), items.cpu().numpy()).argsort(1)
    chosen = torch.from_numpy(order[:, :k]).to(scores.device)
    return scores.gather(1, chosen), items.gather(1, chosen)


def refuse_nan(scores: NDArray[np.float32]) -> None:
    """It would take any place in a list."""
    if np.isnan(scores).any():
        raise TrainingError("The model scored an item as NaN. Train it again with a lower train.lr.")


def _top_k_of_one(scores: Tensor, k: int) -> tuple[Tensor, Tensor] | None:
    """`top_k` of a single row in a third of the calls, which are most of its time.

    None if there is a NaN, or if too many items tie.
    """
    row = scores.detach().numpy()[0]
    maxima = row[: len(row) // BLOCK * BLOCK].reshape(BLOCK, -1).max(0)
    maxima.partition(-k)
    (items,) = (~(row < maxima[-k])).nonzero()
    if len(items) > k * BLOCK:
        return None
    items = items[(-row[items]).argsort(kind="stable")]
    if np.isnan(row[items[-1]]):
        return None
    return torch.from_numpy(row[items[None, :k]]), torch.from_numpy(items[None, :k])


def _best_items(scores: Tensor, items: NDArray[np.int64], k: int) -> NDArray[np.int64]:
    """NumPy partitions plain integers several times as fast as torch finds a top k."""
    keys = _keys(scores.detach().cpu().numpy(), items)
    if k < keys.shape[1]:
        keys.partition(k, axis=1)
    return np.sort(keys[:, :k], axis=1) & 0xFFFFFFFF


def _keys(scores: NDArray[np.float32], items: NDArray[np.int64]) -> NDArray[np.int64]:
    """Integers that sort as (-score, item) does, so that no two are equal."""
    negated = np.subtract(0, scores, dtype=np.float32)  # 0 - 0.0 and 0 - -0.0 are the same
    refuse_nan(negated)
    bits = negated.view(np.int32)
    bits ^= (bits >> 31) & 0x7FFFFFFF
    keys: NDArray[np.int64] = np.left_shift(bits, 32, dtype=np.int64)
    keys |= items
    return keys


def rank_metrics(ranks: Tensor) -> Metrics:
    """Hit rate, MRR and NDCG from the targets' ranks, averaged over all examples; a miss counts 0."""
    ranks = ranks.double()
    gains = {"hit": torch.ones_like(ranks), "mrr": 1 / ranks, "ndcg": 1 / torch.log2(ranks + 1)}
    named = {name: name.split("_at_") for name in RANK_METRICS}
    return {name: (gains[gain] * (ranks <= int(k))).mean().item() for name, (gain, k) in named.items()}
