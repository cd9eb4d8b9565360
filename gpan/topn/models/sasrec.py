"""SASRec on each user's history."""

from dataclasses import dataclass
from typing import Any

from gpan.core.config import RunConfig, setting
from gpan.sessions.models.sasrec import CausalTrainConfig, SASRec, SASRecConfig
from gpan.topn.config import ListDataConfig
from gpan.topn.neural import EmbeddingConfig
from gpan.topn.sequence import SequenceListModel

WINDOWS = (16, 32, 64)
"""By default, the window is the first of these that holds a history of the mean length, or else the last."""


@dataclass(frozen=True)
class HistorySASRecConfig(EmbeddingConfig):
    dim: int = setting(64, at_least=1, at_most=4096)
    dropout: float = setting(0.2, at_least=0, below=1)
    cosine: float = setting(16.0, at_least=0)
    window: int = setting(0, at_least=0, at_most=512)
    layers: int = setting(2, at_least=1, at_most=32)
    heads: int = setting(2, at_least=1)

    def __post_init__(self) -> None:
        SASRecConfig(dim=self.dim, heads=self.heads)  # it checks the pair


class HistorySASRec(SequenceListModel):
    defaults = RunConfig(
        "sasrec",
        HistorySASRecConfig(),
        CausalTrainConfig(
            batch_size=4096,
            lr=0.005,
            optimizer="adamw",
            l2=0.1,
            table_rate=2.0,
            patience=4,
            negatives=512,
            sampler_power=0.5,
        ),
        ListDataConfig(),
    )
    network_class = SASRec

    def network_config(self, **shape: Any) -> SASRecConfig:
        length = self.sizes["events"] / self.sizes["users"]
        window = shape["window"] or next((size for size in WINDOWS if size >= length), WINDOWS[-1])
        return SASRecConfig(**shape | {"window": window})
