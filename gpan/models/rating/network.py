"""Models that pass messages over the rating graph. They differ only in how a node weighs its neighbours."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpan.core.config import ConfigSection, RunConfig, TrainConfig, Value, setting
from gpan.core.index import CHUNK_ROWS
from gpan.items.ridge import fit_ridge
from gpan.models.rating.base import Factors, RatingModel
from gpan.models.rating.layers import LEAK, SHRINK, EdgeWeighting, Layer, NodeFeatures, Nodes, ReadOut
from gpan.models.rating.similarity import GATES, FactorsWithSimilarity, ItemSimilarity, correction
from gpan.tasks.ratings.data import RatingBatch, RatingDataConfig, Ratings
from gpan.tasks.ratings.graph import Graph, Hop, Neighbourhood
from gpan.training.layers import ItemEncoder

NETWORK_L2 = 1e-4
"""The share of `train.l2` on vectors computed from ratings: unlike a node's own, they cannot memorise."""


@dataclass(frozen=True)
class NetworkConfig(ConfigSection):
    """The `model.*` settings of graph models."""

    dim: int = setting(16, at_least=1, at_most=4096)
    layers: int = setting(2, at_least=1, at_most=32)
    dropout: float = setting(0.1, at_least=0, below=1)
    update: str = setting("layerwise", choices=("static", "layerwise", "attention"))
    inputs: str = setting("ratings", choices=("ratings", "ids"))
    similar: bool = True


@dataclass(frozen=True)
class NetworkTrainConfig(TrainConfig):
    """Adds neighbour sampling, which is used above `sample_above` training ratings."""

    neighbours: int = setting(16, at_least=1)
    sample_above: int = setting(200_000, at_least=0)


# A validation figure is noisy until the rate has decayed, so the run is not stopped early. Layers this narrow
# gain nothing from bf16.
TRAINING = NetworkTrainConfig(
    epochs=10, batch_size=2048, lr=0.01, l2=10.0, table_rate=3.0, patience=10, precision="fp32"
)


class GraphModel(RatingModel):
    """A graph neural network over the training ratings. A subclass supplies `weighting`."""

    presets: ClassVar[Mapping[str, Mapping[str, Value]]] = {
        "paper": {"model.inputs": "ids", "model.dim": 32, "train.l2": 0.3, "train.epochs": 20}
    }
    rated_values: Tensor
    rated_days: Tensor
    """[ratings] each, beside `rated_items`"""

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        self.hparams = hparams = cast(NetworkConfig, config.model)
        train, dim = cast(NetworkTrainConfig, config.train), hparams.dim
        hops = 1 if hparams.update == "static" else hparams.layers
        sampled = [train.neighbours] + [math.ceil(train.neighbours / 8)] * (hops - 1)
        self.fan_outs = sampled if sizes["ratings"] > train.sample_above else [0] * hops
        levels = sizes["levels"] if hparams.inputs == "ratings" else 0
        self.uses_similar = hparams.similar and levels > 0
        self.register_buffer("rated_values", torch.zeros(sizes["ratings"]))
        self.register_buffer("rated_days", torch.zeros(sizes["ratings"], dtype=torch.int32))
        self.embeds_neighbours = not levels
        self.ids = ItemEncoder(
            self.nodes, dim, 0.03 if levels else 0.1, sparse=True, holds=("users", "items")
        )
        self.features = NodeFeatures(dim, levels) if levels else None
        self.layers = nn.ModuleList(
            Layer(dim, levels, self.weighting(dim, levels)) for _ in range(hparams.layers)
        )
        self.mix = nn.Linear(dim, 1, bias=False) if hparams.update == "attention" else None
        self.read_out = ReadOut(dim, 1 + GATES * hparams.similar) if levels else None
        self.register_load_state_dict_post_hook(GraphModel._clear_cache)  # type: ignore[no-untyped-call]

    @abstractmethod
    def weighting(self, dim: int, levels: int) -> EdgeWeighting: ...

    def fit_statistics(self, train: Ratings) -> None:
        super().fit_statistics(train)
        self.rated_values.copy_(train.rating)
        self.rated_days.copy_(train.day)
        self._clear_cache()
        if self.uses_similar:
            self._paths = self._similar.of_training().to(self.mean.device)

    def forward(self, batch: RatingBatch) -> Tensor:
        rows, loss = self.ids(batch.nodes), self.mean.new_zeros(())
        for subgraph in batch.subgraphs:
            ids = rows.index_select(0, subgraph.embedding_rows)
            loss = loss + self._loss(subgraph.neighbourhood, ids, subgraph.pairs, subgraph.examples)
        return loss * self.spread**2

    def factors(self) -> Factors:
        factors, gates = self._encode(self.rating_graph().whole(len(self.fan_outs)), self.ids.all())
        if gates is None:
            return factors
        return FactorsWithSimilarity(factors.bias, factors.vectors, factors.cold_start, self._similar, gates)

    def unseen_means(self, seen_means: Tensor) -> Tensor:
        """A regression on the item table's features. A mean of few ratings counts less, and is unshrunk."""
        if not self.item_features or len(self.item_features) == len(seen_means):
            return seen_means[:0]
        values = self.item_features.values
        counts = self.item_counts().clamp(min=1)  # all of an item's raters may have been forgotten
        confidence = counts / (counts + SHRINK)
        predict = fit_ridge(values, (seen_means / confidence)[:, None], confidence)
        unseen = values[len(seen_means) :].split(CHUNK_ROWS)
        return torch.cat([predict(rows)[:, 0] for rows in unseen]).to(seen_means)

    def _loss(self, around: Neighbourhood, ids: Tensor, row: Tensor, examples: Tensor) -> Tensor:
        """`row` is [2, examples]: the user's and the item's position in the neighbourhood."""
        factors, gates = self._encode(around, ids)
        predicted = factors.of_pairs(*row)
        if gates is not None:
            predicted = predicted + correction(self._paths[:, examples], gates[row].sum(0))
        error = predicted - self.standardize(self.rated_values[examples])
        squared_norm = (factors.vectors**2).sum(1)
        if self.features:
            squared_norm = NETWORK_L2 * squared_norm + (ids**2).sum(1)
        # A node's ratings share its penalty, so that over an epoch it is paid once.
        penalty = (squared_norm[row] / self._graph.degree[around.nodes[row]]).sum()
        return (error**2).sum() + self.config.train.l2 * penalty

    def _encode(self, around: Neighbourhood, ids: Tensor) -> tuple[Factors, Tensor | None]:
        """The factors of the nodes asked for, and their gates for `correction`."""
        degree, targets = around.counts.sum(1), around.hops[-1].edges.targets
        nodes = Nodes(around.nodes < self.users, degree, around.totals / (degree + SHRINK))
        ids, mean = F.dropout(ids, self.hparams.dropout, self.training), nodes.mean[:targets]
        h = ids
        if self.features:
            h = self.features(around.counts, self._timing.index_select(0, around.nodes), nodes)
        h = self._propagate(h, around, nodes)
        if not self.read_out:
            return Factors(torch.zeros_like(mean), h.float(), mean), None
        scalars, h = self.read_out(h, nodes.is_user[:targets])
        # The first gate starts at the user's mean.
        user_mean = F.pad((mean * nodes.is_user[:targets])[:, None], (0, GATES - 1))
        gates = scalars[:, 1:] + user_mean if self.uses_similar else None
        return Factors(mean + scalars[:, 0], torch.cat([h, ids], 1), mean), gates

    def _propagate(self, h: Tensor, around: Neighbourhood, nodes: Nodes) -> Tensor:
        """[nodes, dim] -> [nodes asked for, dim], by one of the three update strategies"""
        if self.hparams.update == "static":
            return torch.stack([layer(h, around.hops[0], nodes) for layer in self.layers]).mean(0)
        outputs = []
        for layer, hop in zip(self.layers, around.hops, strict=True):
            outputs.append(h := layer(h, hop, nodes))
        if not self.mix:
            return h
        stacked = torch.stack([output[: len(h)] for output in outputs])
        return cast(Tensor, (self.mix(stacked).softmax(0) * stacked).sum(0))

    @cached_property
    def _graph(self) -> Graph:
        (low, high), levels = self.scale, self.sizes["levels"]
        level = ((self.rated_values - low) / (high - low) * (levels - 1)).nan_to_num().round()
        user, item = torch.repeat_interleave(self.rated_start.diff()), self.rated_items.long() + self.users
        return Graph(user, item, self.standardize(self.rated_values), level, self.nodes, levels)

    def rating_graph(self) -> Graph:
        if self._graph.rating.device != self.mean.device:
            self._clear_cache()
        return self._graph

    @cached_property
    def _timing(self) -> Tensor:
        return self._graph.timing(self.rated_days)

    @cached_property
    def _similar(self) -> ItemSimilarity:
        mean = (self._graph.totals / (self._graph.degree + SHRINK))[self.users :].float()
        residual = self.standardize(self.rated_values) - mean[self.rated_items]
        return ItemSimilarity(
            self.rated_start, self.rated_items, self.rated_days, residual, self.sizes["items"]
        )

    def _clear_cache(self, *_: object) -> None:
        """Drop the cached values that derive from the stored ratings."""
        for name in ("_graph", "_timing", "_similar"):
            self.__dict__.pop(name, None)


class Attention(EdgeWeighting):
    """softmax over j of LeakyReLU(a . [W h_i, W h_j]), with a learned term for the edge's rating."""

    def __init__(self, dim: int, levels: int) -> None:
        super().__init__()
        self.a = nn.Parameter(torch.randn(2, dim) * dim**-0.5)  # the halves for node i and for node j
        self.level = nn.Parameter(torch.zeros(levels)) if levels else None

    def forward(self, h: Tensor, w: Tensor, hop: Hop, degree: Tensor) -> Tensor:
        own, other = F.linear(self.a @ w, h).float()  # two numbers a node, so an edge only adds two
        scores = own.index_select(0, hop.edges.target) + other.index_select(0, hop.edges.source)
        if self.level is not None:
            scores = scores + self.level.index_select(0, hop.level.long())
        return hop.edges.softmax(F.leaky_relu(scores, LEAK))


class GAT(GraphModel):
    """A graph model with attention weights on its edges."""

    defaults = RunConfig("gat", NetworkConfig(), TRAINING, RatingDataConfig())

    def weighting(self, dim: int, levels: int) -> EdgeWeighting:
        return Attention(dim, levels)


class ByDegree(EdgeWeighting):
    """1 / sqrt(degree of i * degree of j). Sampled edges are weighted up to stand for the rest."""

    def forward(self, h: Tensor, w: Tensor, hop: Hop, degree: Tensor) -> Tensor:
        edges = hop.edges
        own = degree[: edges.targets].sqrt() / edges.start.diff()
        return own.index_select(0, edges.target) * degree.rsqrt().index_select(0, edges.source)


class GCN(GraphModel):
    """A graph model with degree-normalised edges."""

    defaults = RunConfig("gcn", NetworkConfig(), TRAINING, RatingDataConfig())

    def weighting(self, dim: int, levels: int) -> EdgeWeighting:
        return ByDegree()
