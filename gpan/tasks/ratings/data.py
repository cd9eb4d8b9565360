"""Ratings as models see them: the settings, the examples and their batches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from gpan.core.dataset import UNKNOWN, Split, Tensors
from gpan.core.model import Model
from gpan.core.task import BatchIndices
from gpan.events.cleaning.config import AUTO
from gpan.tasks.ratings.graph import Graph, Neighbourhood
from gpan.tasks.scale import UserDataConfig


@dataclass(frozen=True)
class RatingDataConfig(UserDataConfig):
    """Adds the lowest predicted rating that counts as liked."""

    cut: str = AUTO

    def __post_init__(self) -> None:
        super().__post_init__()
        self.rating("cut")


@dataclass(frozen=True)
class Ratings(Split):
    """Rating examples, sorted by user and then item. Outside training, either may be UNKNOWN."""

    user: Tensor
    item: Tensor
    rating: Tensor
    liked: Tensor
    day: Tensor
    """Days since 1970 (UTC), or all 0 where the data has no times."""
    origin: Tensor | None = None
    """[ratings, 3], outside training: each one's place, user and item as the source numbers them."""
    position: Tensor | None = None
    """In training: each one's place in the order that the log is split in."""
    time: Tensor | None = None
    """In training, where the data has times: nanoseconds."""

    numbered = ("user", "item")

    def __len__(self) -> int:
        return len(self.rating)

    def has_unseen_item(self, trained_items: int) -> Tensor:
        """For each example, whether training lacks its item, though an item table may list it."""
        return (self.item == UNKNOWN) | (self.item >= trained_items)

    def time_order(self) -> Tensor:
        return super().time_order() if self.position is None else self.position


MAX_HIDDEN_SHARE = 0.2
"""The share of the graph that may be hidden at once. A larger batch is predicted in several subgraphs."""


@runtime_checkable
class ReadsGraph(Protocol):
    """A model whose batches need sampled neighbourhoods."""

    fan_outs: list[int]
    """For each hop, the most neighbours that a node reads; 0 for all."""
    embeds_neighbours: bool
    """Whether the neighbours' own embeddings are inputs, and so are trained too."""

    def rating_graph(self) -> Graph: ...


@dataclass(frozen=True)
class Subgraph:
    """The neighbourhood of some examples, in which their own ratings are hidden."""

    neighbourhood: Neighbourhood
    embedding_rows: Tensor
    """Where the nodes whose embeddings it needs stand in the batch's `nodes`."""
    pairs: Tensor
    """[2, examples]: each user's and item's position in the neighbourhood."""
    examples: Tensor


@dataclass(frozen=True)
class RatingBatch(Tensors):
    """Nodes are the users, then the items. All but `nodes` is this worker's share."""

    nodes: Tensor
    """The distinct nodes whose embeddings the step trains, the same on every worker."""
    pairs: Tensor
    """[2, examples]: each user's and item's position in `nodes`."""
    ratings: Tensor
    subgraphs: Sequence[Subgraph] = ()


def collate_ratings(model: Model[Ratings], train: Ratings, indices: BatchIndices) -> RatingBatch:
    """The batch of one step, with sampled subgraphs if the model reads the graph."""
    examples, share = indices.examples.to(train.user.device), indices.share
    ends = torch.stack([train.user[examples], train.item[examples] + model.sizes["users"]])
    nodes, pairs = ends.unique(return_inverse=True)
    batch = RatingBatch(nodes, pairs[:, share], train.rating[examples[share]])
    if not isinstance(model, ReadsGraph):
        return batch
    graph, key, subgraphs = model.rating_graph(), int(indices.rng.integers(2**31)), []
    if model.embeds_neighbours:
        nodes = graph.around(nodes, model.fan_outs, examples[:0], key).nodes
    most = max(1, int(MAX_HIDDEN_SHARE * len(train)))
    for first in range(0, len(examples), most):
        own = slice(max(first, share.start), min(first + most, share.stop))
        if own.start < own.stop:
            targets, places = ends[:, own].unique(return_inverse=True)
            around = graph.around(targets, model.fan_outs, examples[first : first + most], key)
            rows = graph.places(around.nodes if model.embeds_neighbours else targets, nodes)
            subgraphs.append(Subgraph(around, rows, places, examples[own]))
    return replace(batch, nodes=nodes, subgraphs=subgraphs)
