"""The `pop` of the task `ratings`: the most liked items as everyone's list, and the mean as every rating."""

from dataclasses import replace

from gpan.core.config import RunConfig
from gpan.ratings.models.mean import Mean
from gpan.topn.model import ListModel
from gpan.topn.models.pop import Pop
from gpan.topn.ranked_ratings import RankedRatingModel


class RatingPop(RankedRatingModel, Mean):
    """The baseline for a rating model's lists."""

    defaults = replace(Mean.defaults, name="pop")

    def ranker_config(self) -> tuple[type[ListModel], RunConfig]:
        return Pop, Pop.defaults
