"""Why an item was recommended: the parts of its score, each under a name that a customer could be shown."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from gpan.core.dataset import UNKNOWN, Queries
from gpan.core.lookup import find_keys
from gpan.core.ranking import MIN_CHUNK_ROWS

REPEAT, AFTER, WITH = "repeat", "often after", "often with"
TRENDING, POPULAR, NEW = "in fashion", "popular", "new"
EARLIER = "seen before"
BEHAVIOUR, CONTENT = "alike in behaviour", "alike in content"
EXPLAINED_QUERIES = MIN_CHUNK_ROWS
RIVALS = 100
"""A network's score has no zero, so its part is its lead over the mean of this many best items."""
COMPARED = 32
"""The latest items of a query among which the most similar one is looked for."""


@dataclass(frozen=True)
class Reason:
    """One part of the scores of some (query, item) pairs. Both tensors are [pairs]."""

    strength: Tensor
    source: Tensor | None = None
    """The item of the query that it comes from, or UNKNOWN."""


Explainer = Callable[[Queries, Tensor, Tensor], Mapping[str, Reason]]
"""Takes up to EXPLAINED_QUERIES queries, and distinct ascending pairs as their rows and their items."""


def strongest(reasons: Mapping[str, Reason]) -> tuple[Tensor, Tensor]:
    """For each pair: the position of its strongest reason among the `reasons`, and that one's source."""
    best = torch.stack([reason.strength for reason in reasons.values()]).argmax(0)
    none = torch.full_like(best, UNKNOWN)
    sources = torch.stack([none if reason.source is None else reason.source for reason in reasons.values()])
    return best, sources.gather(0, best[None])[0]


def linked(strength: Tensor, wanted: Tensor, keys: Tensor, weights: Tensor, sources: Tensor) -> Reason:
    """A reason that rests on links from a query's items. It names the heaviest link to each `wanted` key."""
    order = weights.argsort(descending=True, stable=True)[: int((weights > 0).sum())]
    keys, by_key = keys[order].sort(stable=True)
    at, found = find_keys(keys, wanted)
    source = F.pad(sources[order[by_key]].long(), (0, 1))[at].where(found, UNKNOWN)
    return Reason(strength.where(found, -torch.inf), source)


def alike(
    strength: Tensor, queries: Queries, row: Tensor, wanted: Tensor, vectors: Callable[[Tensor], Tensor]
) -> Reason:
    """A reason that rests on similarity. It names the query's item whose vector best matches `wanted`'s."""
    query, item, back = queries.last(COMPARED).entries()
    own, sources = vectors(item), item.new_full((len(queries), COMPARED), UNKNOWN)
    sources[query, back] = item
    products = wanted.new_full((len(row), COMPARED), -torch.inf)
    for number in row.unique().tolist():
        pairs, entries = (row == number).nonzero(), query == number
        products[pairs, back[entries]] = wanted[pairs[:, 0]] @ own[entries].T
    source = sources[row, products.argmax(1)]
    return Reason(strength.where(source != UNKNOWN, -torch.inf), source)


def lead(scores: Tensor, rivals: Tensor, row: Tensor) -> Tensor:
    """[pairs], [queries, items], [pairs] -> how far each pair is ahead of its query's best RIVALS."""
    return scores - rivals.topk(min(RIVALS, rivals.shape[1]))[0].mean(1)[row]
