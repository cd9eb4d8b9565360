"""FGNN of Qiu et al. (2019): weighted graph attention, and a read-out that learns the nodes' order itself."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpan.core.config import RunConfig, setting
from gpan.models.sequence.base import NeuralSessionModel
from gpan.models.sequence.graphs import transitions
from gpan.tasks.sessions.batch import SessionBatch
from gpan.tasks.sessions.config import BASELINE_TRAINING, PlainConfig, SessionDataConfig
from gpan.training.layers import grouped_softmax

LEAK = 0.2


@dataclass(frozen=True)
class FGNNConfig(PlainConfig):
    layers: int = setting(3, at_least=1, at_most=32)
    heads: int = setting(8, at_least=1, at_most=32)
    steps: int = setting(3, at_least=1, at_most=32)


@dataclass(frozen=True)
class Edges:
    """From each node to itself and to those clicked right after it. Nodes are numbered across the batch.

    A node reads its successors, as in the authors' code. So the last click reaches the other nodes, which is
    all that the model knows of it.
    """

    node: Tensor
    successor: Tensor
    weight: Tensor

    @classmethod
    def of(cls, batch: SessionBatch) -> "Edges":
        counts = transitions(batch)
        weights = torch.where(batch.same, counts.clamp(min=1), counts) * batch.is_node
        slot = batch.slot[batch.latest]
        rows = weights.flatten(0, 1)[slot]
        node, column = rows.nonzero().T
        in_slot = slot.new_zeros(batch.click.numel()).index_copy_(0, slot, torch.arange(len(slot)).to(slot))
        return cls(node, in_slot[(slot - slot % rows.shape[1])[node] + column], rows[node, column])


class WeightedAttention(nn.Module):
    """Attention that also reads how often an edge was taken. The heads are averaged.

    As in the authors' layer, no ReLU follows: it would drop half of the item's row, which is also scored.
    """

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.w = nn.Parameter(torch.eye(dim) + torch.randn(heads, dim, dim) * dim**-0.5)
        self.a = nn.Parameter(torch.randn(heads, dim, 2) * dim**-0.5)  # for node i and for node j
        self.a_count = nn.Parameter(torch.zeros(heads))

    def forward(self, x: Tensor, edges: Edges) -> Tensor:
        """[nodes, dim] -> [nodes, dim]. W is linear, so it is applied after the sum."""
        own, other = (x @ half.T for half in (self.w @ self.a).unbind(2))
        scores = own.index_select(0, edges.node) + other.index_select(0, edges.successor)
        scores = F.leaky_relu(scores + edges.weight[:, None] * self.a_count, LEAK)
        attention = grouped_softmax(scores, edges.node, len(x))
        messages = attention[:, :, None] * x.index_select(0, edges.successor)[:, None]
        sums = messages.new_zeros(len(x), *messages.shape[1:]).index_add_(0, edges.node, messages)
        return sums.flatten(1) @ (self.w.flatten(0, 1) / len(self.w))


class FGNN(NeuralSessionModel):
    """Weighted graph attention layers with a Set2Set read-out."""

    defaults = RunConfig(
        "fgnn", FGNNConfig(), replace(BASELINE_TRAINING, lr=0.0015, table_rate=16.0), SessionDataConfig()
    )

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        hparams = cast(FGNNConfig, config.model)
        self.steps = hparams.steps
        self.layers = nn.ModuleList(
            WeightedAttention(hparams.dim, hparams.heads) for _ in range(hparams.layers)
        )
        self.cell = nn.GRUCell(2 * hparams.dim, hparams.dim)
        self.out = nn.Linear(2 * hparams.dim, hparams.dim, bias=False)

    def encode(self, clicks: Tensor, batch: SessionBatch) -> tuple[Tensor, None]:
        x, prefix, edges = clicks[batch.latest], batch.prefix[batch.latest], Edges.of(batch)
        for layer in self.layers:
            x = layer(x, edges).to(clicks.dtype)
        query = read = x.new_zeros(len(batch.lengths), x.shape[1])
        for _ in range(self.steps):
            query = self.cell(torch.cat([query, read], dim=1), query).to(x.dtype)
            attention = grouped_softmax((x * query.index_select(0, prefix)).sum(1), prefix, len(query))
            read = torch.zeros_like(query).index_add_(0, prefix, attention[:, None] * x)
        return self.out(torch.cat([query, read], dim=1)), None
