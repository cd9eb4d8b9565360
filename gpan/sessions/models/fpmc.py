"""FPMC of Rendle et al. (2010). A visitor is anonymous, so only its factorised Markov chain is left.

The clicks so far are the previous basket.
"""

from dataclasses import replace

from torch import Tensor

from gpan.core.config import RunConfig
from gpan.sessions.batch import SessionBatch
from gpan.sessions.config import BASELINE_TRAINING, PlainConfig, SessionDataConfig
from gpan.sessions.neural import NeuralSessionModel


class FPMC(NeuralSessionModel):
    """The mean of the clicks' input embeddings, scored against separate output embeddings."""

    defaults = RunConfig(
        "fpmc", PlainConfig(), replace(BASELINE_TRAINING, table_rate=12.0), SessionDataConfig()
    )

    def ties_tables(self) -> bool:
        return False

    def encode(self, clicks: Tensor, batch: SessionBatch) -> tuple[Tensor, None]:
        return batch.mean(clicks), None
