"""GPAN on each user's latest events."""

from dataclasses import dataclass
from typing import Any

from gpan.core.config import RunConfig, setting
from gpan.sessions.config import SoftmaxTrainConfig
from gpan.sessions.models.gpan import GPAN, GPANConfig
from gpan.topn.config import ListDataConfig
from gpan.topn.neural import EmbeddingConfig
from gpan.topn.sequence import SequenceListModel


@dataclass(frozen=True)
class HistoryConfig(EmbeddingConfig):
    dim: int = setting(64, at_least=1, at_most=4096)
    dropout: float = setting(0.3, at_least=0, below=1)
    cosine: float = setting(9.0, above=0)
    window: int = setting(16, at_least=1, at_most=512)
    layers: int = setting(1, at_least=1, at_most=32)


class HistoryGPAN(SequenceListModel):
    defaults = RunConfig("gpan", HistoryConfig(), SoftmaxTrainConfig(epochs=6, patience=6), ListDataConfig())
    network_class = GPAN

    def network_config(self, **shape: Any) -> GPANConfig:
        return GPANConfig(**shape, heads=1)
