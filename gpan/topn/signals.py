"""Retrieves each user's candidates, and describes them by the network's score and the graph's counts."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpan.core.histories import Histories
from gpan.core.ranking import top_k
from gpan.topn.data import TREND_SPAN, Interactions
from gpan.topn.neighbours import MAX_HISTORY, Neighbours, nearby_events, shared_users, user_item_matrix

RETRIEVAL = {
    "network": 0.5,
    "item_bias": 0.5,
    "walk": 1.0,
    "own_slowly_fading": 2.5,
    "likes": 0.0,
    "trend": 0.0,
    "liked_share": 0.0,
    "history_length": 0.0,
    "recent_walk": 0.0,
    "disliked_walk": 0.0,
    "two_step_walk": 0.0,
    "cosine": 0.0,
    "near": 0.0,
    "recently_near": 0.0,
    "after_the_last": 0.0,
    "like_the_history": 0.0,
    "like_the_last": 0.0,
    "own_count": 0.0,
    "own_fast_fading": 0.0,
}
"""The signals, and their weights in the score that retrieves the candidates."""
CANDIDATES, NEIGHBOURS, SEEDS, COMPARED = 128, 128, 24, 32
MAX_PAIRS = 12_800_000
"""In the largest table of neighbours. A larger catalogue keeps fewer for each item."""
SLOW_FADE, FAST_FADE = 300.0, 30.0
"""In events of the user's own."""


@dataclass(frozen=True)
class Embeddings:
    """A trained network. A pair's logit is the product of the user's and the item's vector, plus the bias."""

    users: Callable[[Histories], Tensor]
    """-> [histories, dim]"""
    items: Tensor
    """[items, dim], of unit length"""
    bias: Tensor
    """[items]"""

    def logits(self, histories: Histories) -> Tensor:
        return torch.addmm(self.bias, self.users(histories), self.items.T)


@dataclass(frozen=True)
class Candidates:
    """The items worth a closer look, for a chunk of users."""

    retrieval: Tensor
    """[users, items]: the scores that they were chosen by."""
    items: Tensor
    """[users, candidates]"""
    valid: Tensor
    """[users, candidates]: false in the spare places of a small catalogue."""
    signals: Tensor
    """[users, candidates, signals]"""


class GraphStatistics(nn.Module):
    """What counting says of items and of pairs of them."""

    of_items: Tensor
    """[items, 3]: the signals `likes`, `trend` and `liked_share`."""

    def __init__(self, items: int) -> None:
        super().__init__()
        self.register_buffer("of_items", torch.zeros(items, 3))
        self.walk, self.cosine, self.near, self.after = (Neighbours(items) for _ in range(4))

    def fit(self, train: Interactions, users: int) -> None:
        items, histories = len(self.of_items), train.histories(users)
        likes, lately = train.likes(items), train.likes(items, TREND_SPAN)
        trend = (lately + 0.5) / (likes * lately.sum() / likes.sum().clamp(min=1) + 0.5)
        share = (likes + 2 * train.liked.float().mean()) / (train.item.bincount(minlength=items) + 2)
        self.of_items.copy_(torch.stack([likes + 1, trend, share + 0.01], 1).log())
        matrix = user_item_matrix(histories.last(MAX_HISTORY), items)
        count = min(NEIGHBOURS, max(NEIGHBOURS // 4, MAX_PAIRS // items))
        self.walk.fill(shared_users(matrix, 1.0, 0.5), count)
        self.cosine.fill(shared_users(matrix, 0.0, 0.5), count // 2)
        self.near.fill(nearby_events(histories, items, both_ways=True), count // 4)
        self.after.fill(nearby_events(histories, items, both_ways=False), count // 4)
        for table in (self.walk, self.cosine, self.near, self.after):  # so that one scale suits every log
            table.weight /= table.weight.mean()


class Retriever:
    """Turns a chunk of histories into their `Candidates`."""

    def __init__(self, network: Embeddings, statistics: GraphStatistics, *, repeats: bool) -> None:
        self.network, self.statistics, self.repeats = network, statistics, repeats
        self._items, self._bias = (
            RETRIEVAL["network"] * network.items.T,
            RETRIEVAL["item_bias"] * network.bias,
        )

    def __call__(self, histories: Histories, also: Tensor | None = None) -> Candidates:
        """The `items` and their `signals` go on with the [users, n] items `also`, if there are any."""
        tables, network, catalogue = self.statistics, self.network, len(self._bias)
        users, rows = network.users(histories), torch.arange(len(histories), device=self._bias.device)
        retrieval = torch.addmm(self._bias, users, self._items)
        flat, totals = retrieval.view(-1), _Totals(retrieval)
        own_row, own_item, own_back, own_liked = histories.events()
        own, slow = own_row * catalogue + own_item, own_liked * (own_back / -SLOW_FADE).exp()
        row, item, back, liked = (
            column[own_back < MAX_HISTORY] for column in (own_row, own_item, own_back, own_liked)
        )
        recent = liked / (1 + back)

        which, reached, weight = tables.walk.expand(row, item)
        walked = weight * liked.index_select(0, which)
        flat[reached] += RETRIEVAL["walk"] * totals(reached, walked, reached)
        if self.repeats:
            flat[own] += RETRIEVAL["own_slowly_fading"] * totals(own, slow, own)
            best, items = top_k(retrieval, 2 * CANDIDATES)
        else:
            kept, flat[own] = flat[own], -torch.inf
            best, items = top_k(retrieval, CANDIDATES)
            flat[own] = kept
        seeds, items = items[:, :SEEDS], items if also is None else torch.cat([items, also], 1)
        wanted = rows[:, None] * catalogue + items

        def through(table: Neighbours, row: Tensor, item: Tensor, *strengths: Tensor) -> list[Tensor]:
            which, reached, weight = table.expand(row, item)
            return [
                totals(reached, weight * strength.index_select(0, which), wanted) for strength in strengths
            ]

        walk = totals(reached, walked, wanted)
        seed_rows = rows[:, None].expand_as(seeds).flatten()
        seed_weights = (walk[:, : seeds.shape[1]].expm1() * best[:, :SEEDS].isfinite()).flatten() / SEEDS
        vectors = F.embedding(items, network.items)
        signals = [
            (vectors @ users[:, :, None])[..., 0],
            network.bias[items],
            walk,
            totals(own, slow, wanted),
            *tables.of_items[items].unbind(2),
            histories.lengths.log1p()[:, None].expand_as(walk),
            totals(reached, weight * recent.index_select(0, which), wanted),
            *through(tables.walk, row[~liked], item[~liked], torch.ones_like(recent[~liked])),
            *through(tables.walk, seed_rows, seeds.flatten(), seed_weights),
            *through(tables.cosine, row, item, liked),
            *through(tables.near, row, item, liked, recent),
            *through(tables.after, row, item, 4 * recent**2),
            *self._similarities(vectors, row, item, back, liked),
            totals(own, own_liked.float(), wanted),
            totals(own, own_liked * (own_back / -FAST_FADE).exp(), wanted),
        ]
        return Candidates(retrieval, items, best.isfinite(), torch.stack(signals, 2))

    def _similarities(
        self, vectors: Tensor, row: Tensor, item: Tensor, back: Tensor, liked: Tensor
    ) -> list[Tensor]:
        """Each candidate's cosine with the nearest of the user's latest liked items, and with the last."""
        latest, used = vectors.new_zeros(len(vectors), COMPARED, vectors.shape[2]), liked & (back < COMPARED)
        latest[row[used], back[used]] = self.network.items[item[used]]
        cosines = vectors @ latest.mT
        return [cosines.amax(2), cosines[..., 0]]


class _Totals:
    """Adds up sparse values by their place in a matrix, in scratch space that is cleared as it was filled."""

    def __init__(self, like: Tensor) -> None:
        self._scratch = like.new_zeros(like.numel())

    def __call__(self, places: Tensor, values: Tensor, wanted: Tensor) -> Tensor:
        """log(1 + the total) at each of the `wanted` places."""
        found = self._scratch.scatter_add_(0, places, values).take(wanted)
        self._scratch.scatter_(0, places, 0.0)
        return found.log1p_()
