"""The bipartite graph of users and items, and a training step's view of it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.dataset import Tensors
from gpan.core.histories import Histories
from gpan.core.memory import trim_heap
from gpan.core.sorting import grouped_order
from gpan.core.task import BatchIndices
from gpan.models.graph.partition import Negatives
from gpan.tasks.ratings.sparse import Edges
from gpan.tasks.topn.data import Interactions
from gpan.training.sampling import PopularitySampler

SAMPLER_POWER = 0.5
GROUP_USERS = 256
"""Users who share their negatives. Their logits fit a core's cache."""
TRIM_ABOVE = 2_000_000
"""Events above which a step first trims the heap. Its freed tensors would otherwise pile up to gigabytes."""


@dataclass(frozen=True)
class Bipartite(Tensors):
    """Edges between users and items. An edge is an event, so an item bought twice has two."""

    to_users: Edges
    to_items: Edges
    liked: Tensor
    """[edges], in the order of `to_users`."""
    by_item: Tensor
    """[edges]: for each edge of `to_items`, its place in `to_users`."""

    @classmethod
    def of(cls, user: Tensor, item: Tensor, liked: Tensor, users: int, items: int) -> Self:
        """[edges] each, sorted by user. Each direction holds the other as its transpose, sorted just once."""
        by_item = torch.from_numpy(grouped_order(item.cpu().numpy(), items)[0]).to(item.device).long()
        by_user = torch.empty_like(by_item).scatter_(0, by_item, torch.arange(len(item), device=item.device))
        forth = Edges.of(user, item, users, items)
        back = Edges.of(item.index_select(0, by_item), user.index_select(0, by_item), items, users)
        return cls(forth.with_transpose(back, by_item), back.with_transpose(forth, by_user), liked, by_item)

    @classmethod
    def of_histories(cls, histories: Histories, items: int) -> Self:
        user, item, _, liked = histories.events()
        return cls.of(user, item, liked, len(histories), items)

    @property
    def item_degree(self) -> Tensor:
        """[items], at least 1"""
        return self.to_items.start.diff().clamp(min=1).float()


@dataclass(frozen=True)
class GraphBatch(Tensors):
    """The graph without one step's events, and this worker's share of those events to predict."""

    graph: Bipartite
    users: Tensor
    """The distinct users of the events."""
    targets: Edges
    """From items to places in `users`."""
    liked: Tensor
    """[targets]"""
    negatives: Negatives
    weights: Tensor | None = None
    """[targets]: how much each counts, if not 1."""


class GraphCollator:
    """Turns the indices of a step into a `GraphBatch`, on the CPU."""

    def __init__(self, train: Interactions, visible: Tensor, sizes: dict[str, int], negatives: int) -> None:
        """`visible` flags the events that may be edges."""
        self.train, self.visible, self.sizes = train, visible.numpy(), sizes
        counts = np.bincount(train.item.numpy()[self.visible], minlength=sizes["items"])
        self.sampler = PopularitySampler(counts, negatives, SAMPLER_POWER)
        barred = self.visible & (not sizes["repeats"])
        self._had_by, self._had = (ids.numpy()[barred].astype(np.int32) for ids in (train.user, train.item))
        self._group_starts = self._had_by.searchsorted(
            np.arange(0, sizes["users"] + GROUP_USERS, GROUP_USERS)
        )

    def __call__(self, indices: BatchIndices) -> GraphBatch:
        train, items, tensor = self.train, self.sizes["items"], torch.from_numpy
        if len(train) > TRIM_ABOVE:
            trim_heap()
        examples, visible = np.sort(indices.examples.numpy()), self.visible.copy()
        visible[examples] = False
        edges, own = train[tensor(np.flatnonzero(visible))], train[tensor(examples[indices.share]).long()]
        graph = Bipartite.of(edges.user, edges.item, edges.liked, self.sizes["users"], items)
        users, row = own.user.unique_consecutive(return_inverse=True)
        negatives = self._negatives(users.numpy(), int(indices.rng.integers(2**62)))
        targets = Edges.of(row, own.item, len(users), items)
        return GraphBatch(graph, users, targets, own.liked, negatives, own.weight)

    def _negatives(self, users: NDArray[np.int64], key: int) -> Negatives:
        """A group's draws depend on its number and `key` alone, so every worker gets the same."""
        groups, firsts = np.unique(users // GROUP_USERS, return_index=True)
        row, column = np.full(self.sizes["users"], -1), np.full(self.sizes["items"], -1)
        row[users] = np.arange(len(users))
        samples, excluded = [], []
        for group, first in zip(groups, firsts, strict=True):
            samples.append(sample := self.sampler(users[:0], np.random.default_rng([key, group])))
            events = slice(*self._group_starts[group : group + 2])
            column[sample.items] = np.arange(len(sample.items))
            rows, columns = row[self._had_by[events]], column[self._had[events]]
            excluded.append(((rows - first) * len(sample.items) + columns)[(rows >= 0) & (columns >= 0)])
            column[sample.items] = -1
        sizes = np.cumsum(
            [(0, 0), *((len(s.items), len(e)) for s, e in zip(samples, excluded, strict=True))], 0
        )
        starts = [
            (first, *ends) for first, ends in zip([*firsts.tolist(), len(users)], sizes.tolist(), strict=True)
        ]
        items, log_weights, places = (
            torch.from_numpy(np.concatenate(parts))
            for parts in ([s.items for s in samples], [s.log_weights for s in samples], excluded)
        )
        return Negatives(items, log_weights.float(), places, starts)
