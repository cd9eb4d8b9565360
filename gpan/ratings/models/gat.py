"""The sparse graph attention network: each node learns a weight for each neighbour."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpan.core.config import RunConfig
from gpan.ratings.config import RatingDataConfig
from gpan.ratings.graph import Hop
from gpan.ratings.layers import LEAK, EdgeWeighting
from gpan.ratings.network import TRAINING, GraphModel, NetworkConfig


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
