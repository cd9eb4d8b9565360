"""FPMC of Rendle et al. (2010). A visitor is anonymous, so only its factorised Markov chain is left."""

from dataclasses import dataclass

from torch import Tensor

from gpan.core.config import RunConfig, setting
from gpan.sessions.batch import SessionBatch
from gpan.sessions.data import SessionDataConfig
from gpan.sessions.neural import NeuralSessionModel, PlainConfig, SoftmaxTrainConfig


@dataclass(frozen=True)
class FPMCConfig(PlainConfig):
    window: int = setting(1, at_least=1, at_most=512)
    """The clicks that make up the previous basket."""


class FPMC(NeuralSessionModel):
    defaults = RunConfig("fpmc", FPMCConfig(), SoftmaxTrainConfig(), SessionDataConfig())
    tied = False

    def encode(self, clicks: Tensor, batch: SessionBatch) -> tuple[Tensor, None]:
        return batch.mean(clicks), None
