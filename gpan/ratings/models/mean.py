"""The mean training rating, whoever asks about whatever."""

from gpan.core.config import ConfigSection, RunConfig, TrainConfig
from gpan.ratings.config import RatingDataConfig
from gpan.ratings.model import Factors, RatingModel


class Mean(RatingModel):
    defaults = RunConfig("mean", ConfigSection(), TrainConfig(), RatingDataConfig())

    def factors(self) -> Factors:
        nothing = self.mean.new_zeros(self.nodes)
        return Factors(nothing, nothing.new_zeros(self.nodes, 0), nothing)
