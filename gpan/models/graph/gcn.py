"""LightGCN (He et al., 2020), trained as the GAT is, by a sampled softmax where the paper has BPR."""

from dataclasses import dataclass
from typing import cast

from torch import Tensor

from gpan.core.config import RunConfig, setting
from gpan.core.dataset import UNKNOWN
from gpan.models.graph.base import TRAINING, GraphConfig, GraphListModel, Nodes, degree_weights
from gpan.models.graph.batch import Bipartite
from gpan.tasks.ratings.sparse import Edges
from gpan.tasks.topn.data import ListDataConfig
from gpan.training.layers import unit_length


@dataclass(frozen=True)
class LightGCNConfig(GraphConfig):
    dropout: float = setting(0.2, at_least=0, below=1)
    layers: int = setting(3, at_least=1, at_most=8)
    own: float = setting(0.1, at_least=0, at_most=1)
    """The weight of a user's own embedding beside the layers' outputs. The paper's is 1."""
    rerank: bool = False


class LightGCN(GraphListModel):
    """Degree-normalised sums with no weights and no activation. A node's vector is the sum of its layers'."""

    defaults = RunConfig("gcn", LightGCNConfig(), TRAINING, ListDataConfig())

    def propagate(self, graph: Bipartite, users: Tensor, items: Tensor) -> Nodes:
        degree, layers = graph.item_degree, cast(LightGCNConfig, self.config.model).layers
        to_users = degree_weights(graph.to_users, graph.shown, degree)
        to_items, messages, total = to_users.index_select(0, graph.by_item), items, items
        for layer in range(1, layers + 1):
            heard = graph.to_users.product(to_users, items) if layer < layers else users
            users, items = heard, graph.item_sums(to_items, users)
            messages, total = total, total + items
        return Nodes(unit_length(total), messages, degree)

    def aggregate(self, nodes: Nodes, edges: Edges, liked: Tensor, shown: Tensor, user: Tensor) -> Tensor:
        """The sum of a user's layers is one product with the sum of the items' layers before them."""
        own = cast(LightGCNConfig, self.config.model).own * (user != UNKNOWN)[:, None]
        heard = edges.product(degree_weights(edges, shown, nodes.degree), nodes.messages)
        return heard.addcmul(self.users.weight.index_select(0, user.clamp(min=0)), own)
