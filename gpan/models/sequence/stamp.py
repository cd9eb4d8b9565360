"""STAMP of Liu et al. (2018): attention over the clicks, times the last click."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from gpan.core.config import RunConfig
from gpan.models.sequence.base import NeuralSessionModel
from gpan.tasks.sessions.batch import SessionBatch
from gpan.tasks.sessions.config import BASELINE_TRAINING, PlainConfig, SessionDataConfig


class STAMP(NeuralSessionModel):
    """Attention over the clicks, with priority for the last one."""

    defaults = RunConfig("stamp", PlainConfig(), BASELINE_TRAINING, SessionDataConfig())

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        dim = self.hparams.dim
        self.w0 = nn.Linear(dim, 1, bias=False)
        self.w1, self.w2, self.w3 = (nn.Linear(dim, dim, bias=biased) for biased in (False, False, True))
        self.general, self.current = nn.Linear(dim, dim), nn.Linear(dim, dim)

    def encode(self, clicks: Tensor, batch: SessionBatch) -> tuple[Tensor, None]:
        last = batch.last(clicks)
        context = batch.broadcast(self.w2(last) + self.w3(batch.mean(clicks)))
        attended = batch.sum(self.w0(torch.sigmoid(self.w1(clicks) + context)) * clicks)
        return self.general(attended).tanh() * self.current(last).tanh(), None
