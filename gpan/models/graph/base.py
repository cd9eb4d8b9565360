"""Models that pass messages over the graph of users and items, trained to restore edges that are hidden."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from gpan.core.config import RunConfig, TrainConfig, setting
from gpan.core.dataset import Queries
from gpan.core.histories import Histories
from gpan.models.graph.batch import Bipartite, GraphBatch, GraphCollator
from gpan.models.graph.loss import graph_loss
from gpan.models.neural_lists import EmbeddingConfig, NeuralListModel
from gpan.ranking.network import Embeddings
from gpan.tasks.ratings.sparse import Edges
from gpan.tasks.topn.data import Interactions
from gpan.training.layers import Dropout, ItemEncoder, SparseEmbedding, unit_length

INIT_STD = 0.1
WIDE, NARROW, MAX_WIDE_NODES = 96, 48, 300_000
"""The default widths. A large graph is narrow, to save memory."""


@dataclass(frozen=True)
class GraphConfig(EmbeddingConfig):
    """Adds the embeddings' width, where 0 leaves it to the graph's size."""

    dim: int = setting(0, at_least=0, at_most=4096)

    def width(self, sizes: Mapping[str, int]) -> int:
        return self.dim or (WIDE if sizes["users"] + sizes["items"] <= MAX_WIDE_NODES else NARROW)


@dataclass(frozen=True)
class GraphTrainConfig(TrainConfig):
    """Adds the softmax's draws, and how often an epoch goes through the events."""

    negatives: int = setting(256, at_least=1)
    passes: int = setting(6, at_least=1, at_most=1000)


# A step reads the whole graph, so it takes a fixed share of the events, a quarter, and the cost stays linear.
TRAINING = GraphTrainConfig(
    epochs=4, batch_size=10**9, min_steps=24, lr=0.01, lr_decay=0.05, l2=0.1, patience=4
)


@dataclass(frozen=True)
class Nodes:
    """What message passing leaves for scoring."""

    items: Tensor
    """[items, dim], of unit length"""
    messages: Tensor
    """[items, dim]: what each item sends to its users."""
    degree: Tensor
    """[items]"""


class GraphListModel(NeuralListModel):
    """A graph neural network for lists. A subclass supplies `propagate` and `aggregate`."""

    reads_graph = True
    has_fixed_steps = True

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        hparams = cast(GraphConfig, config.model)
        dim = hparams.width(sizes)
        self.passes = cast(GraphTrainConfig, config.train).passes
        self.scale, self.dropout = hparams.cosine, Dropout(hparams.dropout)
        self.items = ItemEncoder(sizes["items"], dim, INIT_STD, sparse=False)
        self.users = SparseEmbedding(sizes["users"], dim, INIT_STD, sparse=False, holds=("users",))
        self.popularity_weight = nn.Parameter(torch.tensor(0.5))

    @classmethod
    def floats_per_id(cls, config: RunConfig, sizes: Mapping[str, int]) -> int:
        """A step passes messages over the whole graph, and holds some twenty vectors for each node."""
        return 20 * cast(GraphConfig, config.model).width(sizes)

    @abstractmethod
    def propagate(self, graph: Bipartite, users: Tensor, items: Tensor) -> Nodes:
        """Pass messages between the [users, dim] and [items, dim] embeddings."""

    @abstractmethod
    def aggregate(self, nodes: Nodes, edges: Edges, liked: Tensor, shown: Tensor, user: Tensor) -> Tensor:
        """-> [targets, dim]: a direction for each user that `edges` lead to. A `user` may be UNKNOWN."""

    def train_indices(self, train: Interactions) -> Tensor:
        return (~self.is_held_out(train)).nonzero()[:, 0].int().cpu()

    def update_indices(self, train: Interactions, proposed: Tensor) -> Tensor:
        """All of them, since a step reads the whole graph however few events it predicts."""
        return torch.arange(len(train), dtype=torch.int32)

    def collator(self, train: Interactions) -> GraphCollator:
        negatives = cast(GraphTrainConfig, self.config.train).negatives
        return GraphCollator(train, ~self.is_held_out(train), self.sizes, negatives, self.popularity.device)

    def forward(self, batch: GraphBatch) -> Tensor:
        graph = batch.graph()
        with torch.autocast(graph.liked.device.type, enabled=False):  # only the softmax gains from bf16
            own = self.users.weight if graph.context.size == 1 else self.users.weight[graph.users]
            nodes = self.propagate(graph, self.dropout(own), self.dropout(self.items.weight))
            users = self.aggregate(nodes, graph.to_users, graph.liked, graph.shown, self._users[graph.users])
        return graph_loss(unit_length(users, self.scale), nodes.items, self._bias(graph), batch)

    @torch.no_grad()
    def embeddings_of(self, histories: Histories) -> Embeddings:
        graph = Bipartite.of_histories(histories, self.sizes["items"])
        nodes = self.propagate(graph, self.users.weight, self.items.all())

        def users(asked: Queries) -> tuple[Tensor, None]:
            assert isinstance(asked, Histories)
            asked = asked.to(nodes.items.device)
            row, item, _, liked = asked.events()
            edges = Edges.of(row, item, len(asked), self.sizes["items"])
            vectors = self.aggregate(nodes, edges, liked, nodes.degree.new_ones(len(row)), asked.user)
            return unit_length(vectors, self.scale), None

        return Embeddings(users, nodes.items, self._bias(graph))

    def _bias(self, graph: Bipartite) -> Tensor:
        """[items]: a learned multiple of the logarithm of each one's likes."""
        likes = graph.item_totals(graph.shown * graph.liked).log1p()
        return self.popularity_weight * (likes - likes.mean())


def degree_weights(edges: Edges, shown: Tensor, item_degree: Tensor) -> Tensor:
    """[edges] from items to users: 1 / sqrt(the user's degree * the item's), or 0 if it is not shown."""
    of_users = edges.total(shown).clamp_(min=1).rsqrt_().index_select(0, edges.target)
    return of_users.mul_(item_degree.index_select(0, edges.source).rsqrt_()).mul_(shown)
