"""The mean training rating, whoever asks about whatever."""

from gpan.core.config import ConfigSection, RunConfig, TrainConfig
from gpan.ratings.config import RatingDataConfig
from gpan.ratings.model import Factors, RatingModel


class Mean(RatingModel):
    """The global-mean baseline."""

    defaults = RunConfig("mean", ConfigSection(), TrainConfig(), RatingDataConfig())

    def factors(self) -> Factors:
        zeros = self.mean.new_zeros(self.nodes)
        return Factors(zeros, zeros.new_zeros(self.nodes, 0), zeros)
