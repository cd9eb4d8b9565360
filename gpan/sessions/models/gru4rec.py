"""GRU4Rec of Hidasi et al. (2016): one GRU layer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

from torch import Tensor, nn

from gpan.core.config import RunConfig, setting
from gpan.sessions.batch import SessionBatch
from gpan.sessions.config import PlainConfig, SessionDataConfig, SoftmaxTrainConfig
from gpan.sessions.neural import NeuralSessionModel
from gpan.sessions.recurrent import gru_states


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
