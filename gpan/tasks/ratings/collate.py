"""Assembles the batches of a rating model, and samples their neighbourhoods for one that reads the graph."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from gpan.core.dataset import Tensors
from gpan.core.model import Model
from gpan.core.task import BatchIndices
from gpan.tasks.ratings.data import Ratings
from gpan.tasks.ratings.graph import Graph, Neighbourhood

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
