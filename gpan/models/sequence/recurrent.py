"""The recurrent models: GRU4Rec of Hidasi et al. (2016), and NARM of Li et al. (2017)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from gpan.core.config import RunConfig, setting
from gpan.models.sequence.base import NeuralSessionModel
from gpan.tasks.sessions.batch import SessionBatch
from gpan.tasks.sessions.config import BASELINE_TRAINING, PlainConfig, SessionDataConfig, SoftmaxTrainConfig
from gpan.training.layers import Dropout


def gru_states(gru: nn.GRU, clicks: Tensor, batch: SessionBatch) -> Tensor:
    """[clicks, dim] -> [clicks, dim]: the state after each click."""
    position = batch.lengths[batch.prefix] - 1 - batch.back
    batch_sizes = position.bincount()
    # torch wants all the first clicks, then all the second ones, and so on, longer prefixes first.
    rank = batch.lengths.argsort(descending=True, stable=True).argsort()
    place = (batch_sizes.cumsum(0) - batch_sizes)[position] + rank[batch.prefix]
    packed = PackedSequence(torch.empty_like(clicks).index_copy(0, place, clicks), batch_sizes.cpu())
    with torch.autocast(clicks.device.type, enabled=False):  # rounding would add up click by click
        output: PackedSequence = gru(packed)[0]
    return output.data.index_select(0, place)


@dataclass(frozen=True)
class GRU4RecConfig(PlainConfig):
    dropout: float = setting(0.15, at_least=0, below=1)
    cosine: float = setting(12.0, at_least=0)
    window: int = setting(6, at_least=1, at_most=512)
    tied: bool = True


class GRU4Rec(NeuralSessionModel):
    """A GRU's last state, scored by its cosine with each item's input embedding."""

    defaults = RunConfig(
        "gru4rec",
        GRU4RecConfig(),
        SoftmaxTrainConfig(lr=0.008),
        SessionDataConfig(),
    )

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        self.gru = nn.GRU(self.hparams.dim, self.hparams.dim)

    def ties_tables(self) -> bool:
        return cast(GRU4RecConfig, self.config.model).tied

    def encode(self, clicks: Tensor, batch: SessionBatch) -> tuple[Tensor, None]:
        return self.dropout(batch.last(gru_states(self.gru, clicks, batch))), None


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
