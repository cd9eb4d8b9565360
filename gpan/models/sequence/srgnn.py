"""SR-GNN of Wu et al. (2019): a gated graph network on the session, then attention from the last click."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from gpan.core.config import RunConfig, setting
from gpan.models.sequence.base import NeuralSessionModel
from gpan.models.sequence.graphs import transitions
from gpan.tasks.sessions.batch import SessionBatch
from gpan.tasks.sessions.config import BASELINE_TRAINING, PlainConfig, SessionDataConfig


@dataclass(frozen=True)
class SRGNNConfig(PlainConfig):
    layers: int = setting(1, at_least=1, at_most=32)
    """Steps of propagation, which share their weights."""


class SRGNN(NeuralSessionModel):
    """A gated graph network with an attention read-out."""

    defaults = RunConfig("srgnn", SRGNNConfig(), BASELINE_TRAINING, SessionDataConfig())

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        dim, self.steps = self.hparams.dim, cast(SRGNNConfig, config.model).layers
        self.outgoing, self.incoming = nn.Linear(dim, dim), nn.Linear(dim, dim)
        self.cell = nn.GRUCell(2 * dim, dim)
        self.w1, self.w2 = nn.Linear(dim, dim), nn.Linear(dim, dim, bias=False)
        self.q = nn.Linear(dim, 1, bias=False)
        self.w3 = nn.Linear(2 * dim, dim, bias=False)

    def encode(self, clicks: Tensor, batch: SessionBatch) -> tuple[Tensor, None]:
        counts, nodes = transitions(batch), batch.is_node
        edges = [(adjacency * nodes).to(clicks.dtype) for adjacency in (counts, counts.mT)]
        edges = [adjacency / adjacency.sum(2, keepdim=True).clamp(min=1) for adjacency in edges]
        h = clicks
        for _ in range(self.steps):
            slots = batch.pack(h)
            out, into = (batch.unpack(adjacency @ slots) for adjacency in edges)
            h = self.cell(torch.cat([self.outgoing(out), self.incoming(into)], dim=1).to(h.dtype), h)
        local = batch.last(h)
        overall = batch.sum(self.q(torch.sigmoid(batch.broadcast(self.w1(local)) + self.w2(h))) * h)
        return self.w3(torch.cat([local, overall], dim=1)), None
