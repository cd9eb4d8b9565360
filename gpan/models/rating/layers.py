"""The parts of the graph network, from a node's input to its final vector."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpan.tasks.ratings.graph import Hop

LEAK = 0.2
SHRINK = 4.0
"""Shrinkage of a node's mean: this many pseudo-ratings at the global mean."""


@dataclass(frozen=True)
class Nodes:
    """Each node's statistics over its visible ratings. All are [nodes]."""

    is_user: Tensor
    degree: Tensor
    mean: Tensor
    """Shrunken, in standard deviations from the global mean."""


class EdgeWeighting(nn.Module):
    """The weight of each neighbour in a node's aggregation."""

    def forward(self, h: Tensor, w: Tensor, hop: Hop, degree: Tensor) -> Tensor:
        """[sources, dim] and the layer's W -> [edges]"""
        raise NotImplementedError


class NodeFeatures(nn.Module):
    """A node's input, from its ratings' levels and days. Users and items have their own weights."""

    def __init__(self, dim: int, levels: int) -> None:
        super().__init__()
        self.w = nn.Linear(2 * (levels + 7), dim, bias=False)

    def forward(self, counts: Tensor, timing: Tensor, nodes: Nodes) -> Tensor:
        """[nodes, levels], [nodes, 3] -> [nodes, dim]. The constants bring each to about unit size."""
        inverse_degree = 1 / (nodes.degree + SHRINK)
        columns = [
            2 * nodes.mean,
            nodes.degree.log1p() - 2,
            SHRINK * inverse_degree,
            torch.ones_like(inverse_degree),
        ]
        x = torch.cat([counts * (2 * inverse_degree[:, None]), torch.stack(columns, 1), timing / 2], 1)
        as_user = x * nodes.is_user[:, None]
        h: Tensor = self.w(torch.cat([as_user, x - as_user], 1))
        return h


class Layer(nn.Module):
    """LeakyReLU(sum of a_ij W h_j), the printed layer, when there are no `levels`.

    With levels, a message also holds an embedding of its rating, and V h_j times how far that rating is from
    what the two means expect. All three are linear, so the edges are summed first and transformed after.
    The node then keeps its own state and adds to it.
    """

    def __init__(self, dim: int, levels: int, weighting: EdgeWeighting) -> None:
        super().__init__()
        self.weighting, self.levels = weighting, levels
        self.w = nn.Linear(dim, dim, bias=False)
        self.v = nn.Linear(dim, dim, bias=False) if levels else None
        self.level = nn.Linear(levels, dim, bias=False) if levels else None
        self.own = nn.Linear(dim, dim) if levels else None

    def forward(self, h: Tensor, hop: Hop, nodes: Nodes) -> Tensor:
        """[sources, dim] -> [targets, dim]"""
        edges = hop.edges
        a = self.weighting(h, self.w.weight, hop, nodes.degree)
        aggregated = self.w(edges.product(a, h))
        if self.v and self.level:
            expected = nodes.mean.index_select(0, edges.source) + nodes.mean.index_select(0, edges.target)
            cell = edges.target * self.levels + hop.level
            shares = a.new_zeros(edges.targets * self.levels).scatter_add(0, cell, a).view(-1, self.levels)
            aggregated = (
                aggregated + self.v(edges.product(a * (hop.rating - expected), h)) + self.level(shares)
            )
        if not self.own:
            return F.leaky_relu(aggregated, LEAK)
        own, degree = h[: edges.targets], nodes.degree[: edges.targets, None]
        confidence = degree / (degree + SHRINK)  # a mean of few neighbours is noisy
        return own + F.leaky_relu(torch.addcmul(self.own(own), aggregated, confidence), LEAK)


class ReadOut(nn.Module):
    """A small network on each node. It starts with no effect: users' outputs and all scalars are zero."""

    def __init__(self, dim: int, scalars: int) -> None:
        super().__init__()
        self.scalars = scalars
        self.hidden = nn.Linear(dim, 2 * dim)
        self.out = nn.Linear(2 * dim, 2 * (scalars + dim))  # for a user, then for an item
        with torch.no_grad():
            self.out.weight[: 2 * scalars + dim] = 0
            self.out.bias.zero_()

    def forward(self, h: Tensor, is_user: Tensor) -> tuple[Tensor, Tensor]:
        """[nodes, dim] -> [nodes, scalars], [nodes, dim]"""
        as_user, as_item = self.out(F.silu(self.hidden(h))).chunk(2, 1)
        out = torch.where(is_user[:, None], as_user, as_item).float()
        return out[:, : self.scalars], out[:, self.scalars :]
