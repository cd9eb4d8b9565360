"""The GAT's network with fixed weights in place of attention, to show what attention adds."""

from torch import Tensor

from gpan.core.config import RunConfig
from gpan.ratings.config import RatingDataConfig
from gpan.ratings.graph import Hop
from gpan.ratings.layers import EdgeWeighting
from gpan.ratings.network import TRAINING, GraphModel, NetworkConfig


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
