"""The graph of training ratings, and the part of it that some nodes need, with a batch's ratings hidden."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gpan.tasks.ratings.sparse import Edges

STRIDE = 2_654_435_761
"""A large prime, so that neighbouring nodes sample from unrelated places."""
ABSENT = 2**31 - 1
"""The position of a node that is not in a neighbourhood. It is above any other."""


@dataclass(frozen=True)
class Hop:
    """One layer's edges. Both ends are positions in the neighbourhood's nodes."""

    edges: Edges
    rating: Tensor
    """[edges]"""
    level: Tensor
    """[edges]: the rating's step on the scale, from 0."""


@dataclass(frozen=True)
class Neighbourhood:
    """A sampled subgraph. The seed nodes come first, and each hop's targets are the first of its sources."""

    nodes: Tensor
    hops: list[Hop]
    """Outermost first, as the layers use them."""
    counts: Tensor
    """[nodes, levels]: how many visible ratings each node has at each level, sampled or not."""
    totals: Tensor
    """[nodes]: their sum."""


class Graph:
    """The bipartite rating graph.

    Nodes are the users, then the items. Rating r is an edge each way, and edge r leads to its user.
    """

    def __init__(self, user: Tensor, item: Tensor, rating: Tensor, level: Tensor, nodes: int, levels: int):
        """[ratings] each, in order of user; `item` holds node numbers."""
        by_item = item.int().argsort(stable=True)
        number = torch.cat([torch.arange(len(user), device=user.device), by_item])
        target = torch.cat([user, item[by_item]])
        self.edges = Edges.of(target, torch.cat([item, user[by_item]]), nodes, nodes)
        self.rating, self.level = rating[number], level.to(torch.uint8)[number]
        self.counts = (
            (target * levels + self.level).bincount(minlength=nodes * levels).view(nodes, -1).float()
        )
        self.totals = self.edges.total(self.rating.double())
        self.degree = self.edges.start.diff()
        self._reverse = torch.empty_like(by_item)
        self._reverse[by_item] = torch.arange(len(user), 2 * len(user), device=user.device)
        # Scratch space, of which a step touches only what it uses.
        self._visible = torch.ones_like(target, dtype=torch.bool)
        self._place = torch.full_like(self.degree, ABSENT, dtype=torch.int32)

    def timing(self, day: Tensor) -> Tensor:
        """[ratings] -> [nodes, 3]: when a node's ratings were given, over how long, and on how many days.

        Each column has mean 0 and deviation 1, or is all 0 where the nodes do not differ in it.
        """
        day = day - day.min()
        if not day.any():
            return self.rating.new_zeros(len(self.degree), 3)
        days, target, count = day.new_empty(2 * len(day)), self.edges.target, self.degree.clamp(min=1)
        days[: len(day)], days[self._reverse] = day, day
        span = int(day.max()) + 1
        visits = ((target * span + days).unique() // span).bincount(minlength=len(count))
        mean = self.edges.total(days.double()) / count
        std = (self.edges.total((days - mean[target]) ** 2) / count).sqrt()
        columns = torch.stack([mean, (std + 1).sqrt(), visits / count], 1)
        return ((columns - columns.mean(0)) / columns.std(0).clamp(min=1e-6)).clamp(-4, 4).float()

    def whole(self, hops: int) -> Neighbourhood:
        """Every node, with nothing hidden."""
        nodes = torch.arange(len(self.degree), device=self.degree.device)
        return Neighbourhood(
            nodes, [Hop(self.edges, self.rating, self.level)] * hops, self.counts, self.totals.float()
        )

    def around(self, nodes: Tensor, fan_outs: Sequence[int], hidden: Tensor, key: int) -> Neighbourhood:
        """What the distinct `nodes` reach in a hop for each of `fan_outs`, without the `hidden` ratings.

        In a hop, a node aggregates at most that many neighbours (0: all). Which ones depends on the node and
        `key` alone, so it is the same whichever worker asks.
        """
        hidden_edges = torch.cat([hidden, self._reverse[hidden]])
        found: list[Hop] = []
        self._visible[hidden_edges] = False
        self._number(nodes)
        for limit in fan_outs:
            targets, (target, edge) = len(nodes), self._sample(nodes, limit, key)
            source = self.edges.source.index_select(0, edge)
            nodes = torch.cat([nodes, self._number_new(source, targets)])
            edges = Edges.of(target, self._place.index_select(0, source).long(), targets, len(nodes))
            found.insert(0, Hop(edges, self.rating.index_select(0, edge), self.level.index_select(0, edge)))
        place = self._place.index_select(0, self.edges.target[hidden_edges])
        self._place.index_fill_(0, nodes, ABSENT)
        self._visible[hidden_edges] = True

        hidden_edges, place = hidden_edges[place != ABSENT], place[place != ABSENT].long()
        counts, totals = self.counts.index_select(0, nodes), self.totals.index_select(0, nodes)
        counts.index_put_((place, self.level[hidden_edges].long()), counts.new_full((), -1), accumulate=True)
        totals.index_add_(0, place, self.rating[hidden_edges].double(), alpha=-1)
        return Neighbourhood(nodes, found, counts, totals.float())

    def places(self, wanted: Tensor, nodes: Tensor) -> Tensor:
        """The position of each of `wanted` among the distinct `nodes`, which hold them all."""
        self._number(nodes)
        found = self._place.index_select(0, wanted)
        self._place.index_fill_(0, nodes, ABSENT)
        return found.long()

    def _sample(self, nodes: Tensor, limit: int, key: int) -> tuple[Tensor, Tensor]:
        """For each visible edge drawn, its target's position in `nodes` and its number."""
        start = self.edges.start.index_select(0, nodes)
        degree = self.edges.start[1:].index_select(0, nodes) - start  # from the cache line just read
        drawn = degree.clamp(max=limit) if limit else degree
        target = torch.repeat_interleave(drawn)
        place = torch.arange(len(target), device=nodes.device) - (drawn.cumsum(0) - drawn).index_select(
            0, target
        )
        if limit:  # evenly spaced from a random start: distinct, and every edge is as likely as the next
            shift = (nodes * STRIDE + key) % degree.clamp(min=1)
            degree, drawn, shift = (column.index_select(0, target) for column in (degree, drawn, shift))
            place = (place * degree // drawn + shift) % degree
        edge = place + start.index_select(0, target)
        visible = self._visible.index_select(0, edge).nonzero()[:, 0]
        return target.index_select(0, visible), edge.index_select(0, visible)

    def _number(self, nodes: Tensor, first: int = 0) -> None:
        """Give the distinct `nodes` the positions from `first` on."""
        self._place.index_copy_(0, nodes, self._positions(first, len(nodes)))

    def _number_new(self, nodes: Tensor, first: int) -> Tensor:
        """Number those of `nodes` that have no position yet, and return them, each once. No sort."""
        order = self._positions(first, len(nodes))
        is_new = self._place.scatter_reduce_(0, nodes, order, "amin").index_select(0, nodes) == order
        self._number(new := nodes.index_select(0, is_new.nonzero()[:, 0]), first)
        return new

    def _positions(self, first: int, count: int) -> Tensor:
        return torch.arange(first, first + count, dtype=torch.int32, device=self._place.device)
