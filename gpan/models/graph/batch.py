"""The bipartite graph of users and items, and a training step's view of it.

The graph is built once, and stays on the model's device. A step hides its own events by a weight of 0, so all
steps have the same shapes. Each DDP worker holds the edges of its own users, and what reaches the items is
added up over the workers.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from gpan.core.dataset import Tensors
from gpan.core.distributed_context import SINGLE_PROCESS, DistributedContext
from gpan.core.histories import Histories
from gpan.core.memory import trim_heap
from gpan.core.sorting import counts_of, grouped_order
from gpan.core.task import BatchIndices
from gpan.tasks.ratings.sparse import Edges
from gpan.tasks.topn.data import Interactions
from gpan.training.padding import fixed_size, padded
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
    first_user: int = 0
    """The number of the user who is 0 here."""
    context: DistributedContext = SINGLE_PROCESS
    """The workers that have the other users."""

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
    def users(self) -> slice:
        return slice(self.first_user, self.first_user + self.to_users.targets)

    @property
    def item_degree(self) -> Tensor:
        """[items], at least 1"""
        return self.item_totals(self.shown).clamp_(min=1)

    def item_totals(self, values: Tensor) -> Tensor:
        """[edges] -> [items]"""
        own = values.new_zeros(self.to_items.targets).index_add_(0, self.to_users.source, values)
        return self.context.sum_(own)

    def item_sums(self, weights: Tensor, users: Tensor) -> Tensor:
        """[edges] in the order of `to_items`, and [users, dim] -> [items, dim]"""
        return self.context.summed(self.to_items.product(weights, users))


@dataclass(frozen=True)
class GraphBatch(Tensors):
    """The events that one step predicts, of this worker's users.

    Each group of users has its own draws. With so few steps, shared draws would never push most items down.
    """

    whole: Bipartite
    events: Tensor
    """Their places among the edges, ascending."""
    weights: Tensor
    """[events]: how much each counts, which is 0 for a repeat of the last that pads them."""
    negatives: Tensor
    """[groups, draws]: items, each row ascending."""
    log_weights: Tensor
    """Beside `negatives`: the logarithm of how many items each stands for."""
    group_size: int
    group_starts: tuple[int, ...]
    """Where each group's edges begin, and where the last group's end."""
    first_places: Tensor | None
    """[items]: the sampler's, if an item that a user has is no rival."""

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
        self.train, self.visible, self.sizes, self.device = train, visible, sizes, device
        counts = counts_of(train.item[visible].numpy(), sizes["items"])
        self.sampler = PopularitySampler(counts, negatives, SAMPLER_POWER)
        self.first_places = (
            None if sizes["repeats"] else torch.from_numpy(self.sampler.first_places()).to(device)
        )
        edges = np.arange(0, sizes["users"] + GROUP_USERS, GROUP_USERS)
        self.group_starts: list[int] = train.user.numpy().searchsorted(edges).tolist()
        self._graph: Bipartite | None = None

    def __call__(self, indices: BatchIndices) -> GraphBatch:
        if len(self.train) > TRIM_ABOVE:
            trim_heap()
        count = len(self.group_starts) - 1
        groups = indices.context.share(count)
        starts = self.group_starts[groups.start : groups.stop + 1]
        self._graph = self._graph or self._graph_of(groups, indices.context)
        examples = indices.examples.int().numpy()
        events = torch.from_numpy(np.sort(examples[(examples >= starts[0]) & (examples < starts[-1])]))
        weights = torch.ones(len(events)) if self.train.weight is None else self.train.weight[events]
        if 0 < len(events) < len(examples):
            size = fixed_size(len(events))
            events, weights = padded(events, size, events[-1]), padded(weights, size)
        items, log_weights = (torch.from_numpy(own[groups]) for own in self.sampler.rows(count, indices.rng))
        return GraphBatch(
            self._graph,
            events - starts[0],
            weights,
            items,
            log_weights.float(),
            GROUP_USERS,
            tuple(start - starts[0] for start in starts),
            self.first_places,
        )

    def _graph_of(self, groups: slice, context: DistributedContext) -> Bipartite:
        train, own = self.train, slice(self.group_starts[groups.start], self.group_starts[groups.stop])
        first, end = (min(edge * GROUP_USERS, self.sizes["users"]) for edge in (groups.start, groups.stop))
        edges = train.user[own] - first, train.item[own], train.liked[own]
        graph = Bipartite.of(*edges, end - first, self.sizes["items"])
        shown, has_dislikes = self.visible[own].float(), not train.liked.all()
        graph = replace(graph, shown=shown, has_dislikes=has_dislikes, first_user=first, context=context)
        return graph.to(self.device)
