"""The bipartite graph of users and items, and a training step's view of it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.dataset import Tensors
from gpan.core.histories import Histories
from gpan.core.sampling import PopularitySampler
from gpan.core.sorting import grouped_order
from gpan.core.task import BatchIndices
from gpan.ratings.sparse import Edges
from gpan.topn.data import Interactions

SAMPLER_POWER = 0.5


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
    negatives: Tensor
    """The items drawn for the softmax, the same on every worker."""
    log_weights: Tensor
    """[negatives]: the logarithm of how many items each stands for."""
    excluded: Tensor
    """Ascending places in [users, negatives] of items that the user has, and so cannot be the answer."""


class GraphCollator:
    """Turns the indices of a step into a `GraphBatch`, on the CPU."""

    def __init__(self, train: Interactions, visible: Tensor, sizes: dict[str, int], negatives: int) -> None:
        """`visible` flags the events that may be edges."""
        self.train, self.visible, self.sizes = train, visible.numpy(), sizes
        counts = np.bincount(train.item.numpy()[self.visible], minlength=sizes["items"])
        self.sampler = PopularitySampler(counts, negatives, SAMPLER_POWER)

    def __call__(self, indices: BatchIndices) -> GraphBatch:
        train, items, tensor = self.train, self.sizes["items"], torch.from_numpy
        examples, visible = np.sort(indices.examples.numpy()), self.visible.copy()
        visible[examples] = False
        edges, own = train[tensor(np.flatnonzero(visible))], train[tensor(examples[indices.share]).long()]
        graph = Bipartite.of(edges.user, edges.item, edges.liked, self.sizes["users"], items)
        users, row = own.user.unique_consecutive(return_inverse=True)
        sample = self.sampler(np.zeros(0, np.int64), indices.rng)
        return GraphBatch(
            graph,
            users,
            Edges.of(row, own.item, len(users), items),
            own.liked,
            tensor(sample.items),
            tensor(sample.log_weights).float(),
            tensor(self._excluded(users.numpy(), sample.items)),
        )

    def _excluded(self, users: NDArray[np.int64], negatives: NDArray[np.int64]) -> NDArray[np.int64]:
        if self.sizes["repeats"]:
            return users[:0]
        row, column = np.full(self.sizes["users"], -1), np.full(self.sizes["items"], -1)
        row[users], column[negatives] = np.arange(len(users)), np.arange(len(negatives))
        drawn = np.flatnonzero((column >= 0)[self.train.item.numpy()] & self.visible)
        row, column = row[self.train.user.numpy()[drawn]], column[self.train.item.numpy()[drawn]]
        return np.sort((row * len(negatives) + column)[row >= 0])
