"""A session model of your own. From this folder: gpan tune own_model:MeanPool --data clicks.csv"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn

from gpan.models import (
    NeuralConfig,
    NeuralSessionModel,
    RunConfig,
    SessionBatch,
    SessionDataConfig,
    SoftmaxTrainConfig,
    setting,
)


@dataclass(frozen=True)
class MeanPoolConfig(NeuralConfig):
    decay: float = setting(0.6, above=0, at_most=1)
    """`model.decay`: how much a click counts against the one after it."""


class MeanPool(NeuralSessionModel):
    """A session is the weighted mean of its clicks, plus a learned transform of that."""

    defaults = RunConfig("meanpool", MeanPoolConfig(), SoftmaxTrainConfig(), SessionDataConfig())
    search_space: ClassVar = {**NeuralSessionModel.search_space, "model.decay": {"low": 0.2, "high": 1.0}}

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        assert isinstance(config.model, MeanPoolConfig)
        self.decay = config.model.decay
        self.transform = nn.Linear(config.model.dim, config.model.dim)

    def encode(self, clicks: Tensor, batch: SessionBatch) -> tuple[Tensor, None]:
        """[clicks, dim] -> [prefixes, dim]. `batch.back` counts back from a prefix's last click, from 0."""
        pooled = batch.mean(clicks * (self.decay**batch.back)[:, None])
        return pooled + self.transform(pooled), None
