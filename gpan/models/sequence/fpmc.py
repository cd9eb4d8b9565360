"""FPMC of Rendle et al. (2010). A visitor is anonymous, so only its factorised Markov chain is left.

The clicks so far are the previous basket.
"""

from dataclasses import replace

from torch import Tensor

from gpan.core.config import RunConfig
from gpan.models.sequence.base import NeuralSessionModel
from gpan.tasks.sessions.batch import SessionBatch
from gpan.tasks.sessions.config import BASELINE_TRAINING, PlainConfig, SessionDataConfig


class FPMC(NeuralSessionModel):
    """The mean of the clicks' input embeddings, scored against separate output embeddings."""

    defaults = RunConfig(
        "fpmc", PlainConfig(), replace(BASELINE_TRAINING, table_rate=12.0), SessionDataConfig()
    )

    def ties_tables(self) -> bool:
        return False

    def encode(self, clicks: Tensor, batch: SessionBatch) -> tuple[Tensor, None]:
        return batch.mean(clicks), None
