"""The GAT for lists. A user is a weighted sum of their items, so a new one needs no training."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from gpan.core.config import RunConfig, setting
from gpan.models.graph.base import TRAINING, GraphConfig, GraphListModel, Nodes, degree_weights
from gpan.models.graph.batch import Bipartite
from gpan.models.graph.loss import TINY
from gpan.tasks.ratings.sparse import Edges
from gpan.tasks.topn.data import ListDataConfig
from gpan.training.layers import unit_length

DISLIKE_START = 0.7
"""Even a low rating says what kind of item a user picks."""
MAX_SCORE = 30.0
"""Of attention, either way, so that its exponential stays finite."""
SCALAR_GAIN = 3.0
"""Lets a few scalars travel further than Adam's steps would take them in a short run."""


@dataclass(frozen=True)
class ListGATConfig(GraphConfig):
    layers: int = setting(1, at_least=1, at_most=8)
    update: str = setting("layerwise", choices=("static", "layerwise", "attention"))
    attention: bool = True


class ListGAT(GraphListModel):
    """Items gather from their users in `layers` rounds, and a user then attends over their items."""

    defaults = RunConfig("gat", ListGATConfig(), TRAINING, ListDataConfig())

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        self.hparams = hparams = cast(ListGATConfig, config.model)
        self.dislike = nn.Parameter(torch.zeros(2))  # of a message to a user, and to an item
        self.attention = nn.Parameter(torch.zeros(2)) if hparams.attention else None
        self.gains = nn.Parameter(torch.ones(hparams.layers))
        self.mix = (
            nn.Parameter(torch.zeros_like(self.items.weight[0])) if hparams.update == "attention" else None
        )

    def propagate(self, graph: Bipartite, users: Tensor, items: Tensor) -> Nodes:
        degree, outputs = graph.item_degree, [items]
        to_users = to_items = degree_weights(graph.to_users, graph.shown, degree)
        if graph.has_dislikes:  # a gradient for the edges' weights costs more than the product itself
            to_users, to_items = (to_users * self._sign(graph.liked, side) for side in (0, 1))
        to_items = to_items.index_select(0, graph.by_item)
        for layer, gain in enumerate(self.gains):
            if self.hparams.update != "static":  # otherwise a user stays as embedded, and only sends
                heard = graph.to_users.product(to_users, outputs[-1])
                users = heard if layer else heard + users
            outputs.append(gain * graph.item_sums(to_items, users))
        if self.mix is None:
            final = sum(outputs[1:], outputs[0])
        else:
            stacked = torch.stack(outputs)
            final = ((stacked @ self.mix).softmax(0)[..., None] * stacked).sum(0)
        return Nodes(unit_length(final), final, degree)

    def aggregate(self, nodes: Nodes, edges: Edges, liked: Tensor, shown: Tensor, user: Tensor) -> Tensor:
        """Attention compares each item with the user's mean, and weighs its degree anew.

        Only the sum's direction counts, so the softmax's denominator needs no gradient.
        """
        degree = nodes.degree.index_select(0, edges.source)
        weights = degree.rsqrt().mul_(shown) * self._sign(liked, 0)
        if self.attention is not None:
            with torch.no_grad():
                cosine = edges.dots(unit_length(edges.product(weights, nodes.messages)), nodes.items)
            of_cosine, of_degree = (SCALAR_GAIN * self.attention).unbind()
            terms = (of_cosine * cosine).addcmul_(of_degree, degree.log()).clamp(-MAX_SCORE, MAX_SCORE).exp_()
            totals = edges.total(terms.detach() * shown).clamp_(min=TINY)
            weights = weights * terms * totals.reciprocal_().index_select(0, edges.target)
        return edges.product(weights, nodes.messages)

    def _sign(self, liked: Tensor, side: int) -> Tensor:
        """[edges]: 1 for a like, and for a dislike a learned weight, which may be negative."""
        return torch.where(liked, 1.0, DISLIKE_START + SCALAR_GAIN * self.dislike[side])
