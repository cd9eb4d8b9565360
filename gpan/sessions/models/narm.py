"""NARM of Li et al. (2017): a GRU's last state, attention over all its states, and a bilinear decoder."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from gpan.core.config import RunConfig, setting
from gpan.core.dropout import Dropout
from gpan.sessions.batch import SessionBatch
from gpan.sessions.config import BASELINE_TRAINING, PlainConfig, SessionDataConfig
from gpan.sessions.neural import NeuralSessionModel
from gpan.sessions.recurrent import gru_states


@dataclass(frozen=True)
class NARMConfig(PlainConfig):
    dropout: float = setting(0.25, at_least=0, below=1)
    output_dropout: float = setting(0.5, at_least=0, below=1)


class NARM(NeuralSessionModel):
    """A GRU with attention over its states."""

    defaults = RunConfig("narm", NARMConfig(), BASELINE_TRAINING, SessionDataConfig())

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        dim = self.hparams.dim
        self.gru = nn.GRU(dim, dim)
        self.a1, self.a2 = nn.Linear(dim, dim, bias=False), nn.Linear(dim, dim, bias=False)
        self.v = nn.Linear(dim, 1, bias=False)
        self.output_dropout = Dropout(cast(NARMConfig, config.model).output_dropout)
        self.b = nn.Linear(2 * dim, dim, bias=False)

    def encode(self, clicks: Tensor, batch: SessionBatch) -> tuple[Tensor, None]:
        h = gru_states(self.gru, clicks, batch)
        last = batch.last(h)
        purpose = batch.sum(self.v(torch.sigmoid(batch.broadcast(self.a1(last)) + self.a2(h))) * h)
        return self.b(self.output_dropout(torch.cat([last, purpose], dim=1))), None
