"""The best items of a row of scores. Evaluation and serving both rank here, so they cannot disagree."""

import torch
from torch import Tensor

from gpan.core.errors import TrainingError
from gpan.core.metrics import RANK_METRICS, Metrics

BLOCK = 64
CHUNK_SCORES = 1 << 21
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
    items = torch.arange(count if blocks <= 2 * k else 0, device=scores.device).expand(queries, -1)
    if blocks > 2 * k:
        maxima = _without_nan(scores[:, : blocks * BLOCK].unflatten(1, (blocks, BLOCK)).amax(2))
        best = _keys(maxima, torch.arange(blocks, device=scores.device)).topk(k, sorted=False).indices
        inside = best[:, :, None] * BLOCK + torch.arange(BLOCK, device=scores.device)
        tail = torch.arange(blocks * BLOCK, count, device=scores.device).expand(queries, -1)
        items = torch.cat([inside.flatten(1), tail], dim=1)
        scores = scores.gather(1, items)
    return best_of(scores, items, k)


def best_of(scores: Tensor, items: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """As `top_k`, where each row has its own [queries, candidates] `items`."""
    chosen = _keys(_without_nan(scores), items).topk(min(k, scores.shape[1])).indices
    return scores.gather(1, chosen), items.gather(1, chosen)


def _keys(scores: Tensor, items: Tensor) -> Tensor:
    """Integers that sort as (score, -item) does, so that no two are equal."""
    bits = (scores.float() + 0.0).view(torch.int32)  # adding zero turns -0.0 into 0.0
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return (ordered.long() << 32).sub_(items)


def _without_nan(scores: Tensor) -> Tensor:
    if scores.isnan().any():
        raise TrainingError("The model scored an item as NaN. Train it again with a lower train.lr.")
    return scores


def rank_metrics(ranks: Tensor) -> Metrics:
    """Hit rate, MRR and NDCG from the targets' ranks, averaged over all examples; a miss counts 0."""
    ranks = ranks.double()
    gains = {"hit": torch.ones_like(ranks), "mrr": 1 / ranks, "ndcg": 1 / torch.log2(ranks + 1)}
    named = {name: name.split("_at_") for name in RANK_METRICS}
    return {name: (gains[gain] * (ranks <= int(k))).mean().item() for name, (gain, k) in named.items()}
