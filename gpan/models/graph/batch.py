"""The bipartite graph of users and items, and a training step's view of it.

The graph is built once, and stays on the model's device. A step hides its own events by a weight of 0, so all
steps have the same shapes.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from gpan.core.dataset import Tensors
from gpan.core.histories import Histories
from gpan.core.memory import trim_heap
from gpan.core.sorting import counts_of, grouped_order
from gpan.core.task import BatchIndices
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
    by_item: Tensor
    """[edges]: for each edge of `to_items`, its place in `to_users`."""
    liked: Tensor
    shown: Tensor
    """1 for an edge that carries messages, else 0. These two are [edges], in the order of `to_users`."""
    has_dislikes: bool

    @classmethod
    def of(cls, user: Tensor, item: Tensor, liked: Tensor, users: int, items: int) -> Self:
        """[edges] each, sorted by user. Each direction holds the other as its transpose, sorted just once."""
        user, item = user.int(), item.int()
        by_item = torch.from_numpy(grouped_order(item.cpu().numpy(), items)[0]).to(item.device)
        by_user = torch.empty_like(by_item)
        by_user[by_item] = torch.arange(len(item), dtype=by_item.dtype, device=item.device)
        forth = Edges.of(user, item, users, items)
        back = Edges.of(item.index_select(0, by_item), user.index_select(0, by_item), items, users)
        to_users, to_items = forth.with_transpose(back, by_item), back.with_transpose(forth, by_user)
        shown = torch.ones(len(item), device=item.device)
        return cls(to_users, to_items, by_item, liked, shown, not liked.all())

    @classmethod
    def of_histories(cls, histories: Histories, items: int) -> Self:
        user, item, _, liked = histories.events()
        return cls.of(user, item, liked, len(histories), items)

    @property
    def item_degree(self) -> Tensor:
        """[items], at least 1"""
        return self.item_totals(self.shown).clamp_(min=1)

    def item_totals(self, values: Tensor) -> Tensor:
        """[edges] -> [items]"""
        return values.new_zeros(self.to_items.targets).index_add_(0, self.to_users.source, values)


@dataclass(frozen=True)
class GraphBatch(Tensors):
    """The events that one step predicts. A worker takes those of some consecutive groups of users.

    Each group has its own draws. With so few steps, draws shared by all would never push most items down.
    """

    whole: Bipartite
    events: Tensor
    """Their places among the edges, ascending."""
    weights: Tensor
    """[events]: how much each counts, which is 0 for another worker's."""
    negatives: Tensor
    """[groups, draws]: items, each row ascending."""
    log_weights: Tensor
    """Beside `negatives`: the logarithm of how many items each stands for."""
    group_size: int
    first_group: int
    group_starts: tuple[int, ...]
    """Where each group's edges begin, and where the last group's end."""
    excludes_own: bool
    """Whether an item that a user has is no rival."""

    def graph(self) -> Bipartite:
        """Without the events."""
        return replace(self.whole, shown=self.whole.shown.index_fill(0, self.events.long(), 0))

    def targets(self) -> Edges:
        """The events, as edges from items to users."""
        edges = self.whole.to_users
        user, item = (ends.index_select(0, self.events) for ends in (edges.target, edges.source))
        return Edges(torch.searchsorted(self.events, edges.start, out_int32=True), user, item, edges.sources)


class GraphCollator:
    """Turns the indices of a step into a `GraphBatch`."""

    def __init__(
        self,
        train: Interactions,
        visible: Tensor,
        sizes: dict[str, int],
        negatives: int,
        device: torch.device,
    ) -> None:
        """`visible` flags the events that may carry messages."""
        graph = Bipartite.of(train.user, train.item, train.liked, sizes["users"], sizes["items"])
        self.graph, self.weight = replace(graph, shown=visible.float()).to(device), train.weight
        counts = counts_of(train.item[visible].numpy(), sizes["items"])
        self.sampler = PopularitySampler(counts, negatives, SAMPLER_POWER)
        self.excludes_own = not sizes["repeats"]
        self.group_starts = (*graph.to_users.start[:-1:GROUP_USERS].tolist(), len(train))

    def __call__(self, indices: BatchIndices) -> GraphBatch:
        if self.group_starts[-1] > TRIM_ABOVE:
            trim_heap()
        events = torch.from_numpy(np.sort(indices.examples.int().numpy()))
        groups = len(self.group_starts) - 1
        first, end = (
            round(groups * edge / len(events)) for edge in (indices.share.start, indices.share.stop)
        )
        starts = self.group_starts[first : end + 1]
        weights = ((events >= starts[0]) & (events < starts[-1])).float()
        if self.weight is not None:
            weights *= self.weight.index_select(0, events)
        items, log_weights = (
            torch.from_numpy(own[first:end]) for own in self.sampler.rows(groups, indices.rng)
        )
        return GraphBatch(
            self.graph,
            events,
            weights,
            items,
            log_weights.float(),
            GROUP_USERS,
            first,
            starts,
            self.excludes_own,
        )
