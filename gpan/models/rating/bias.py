"""The baselines for ratings: the mean, and a bias for each user and item."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from gpan.core.config import ConfigSection, RunConfig, TrainConfig, setting
from gpan.models.rating.base import Factors, RatingModel
from gpan.tasks.ratings.config import RatingDataConfig
from gpan.tasks.ratings.data import Ratings


class Mean(RatingModel):
    """The global-mean baseline."""

    defaults = RunConfig("mean", ConfigSection(), TrainConfig(), RatingDataConfig())

    def factors(self) -> Factors:
        zeros = self.mean.new_zeros(self.nodes)
        return Factors(zeros, zeros.new_zeros(self.nodes, 0), zeros)


ROUNDS = 15


@dataclass(frozen=True)
class BiasConfig(ConfigSection):
    user_shrink: float = setting(4.0, at_least=0)
    item_shrink: float = setting(6.0, at_least=0)


class Bias(RatingModel):
    """The baseline of user and item biases."""

    defaults = RunConfig("bias", BiasConfig(), TrainConfig(), RatingDataConfig())
    bias: Tensor

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        self.register_buffer("bias", torch.zeros(self.nodes))

    def fit_statistics(self, train: Ratings) -> None:
        """Ridge regression, solved for the items and the users in turn."""
        super().fit_statistics(train)
        hparams, rating = cast(BiasConfig, self.config.model), self.standardize(train.rating).double()
        user_count, item_count = (
            ids.bincount(minlength=self.sizes[side]).clamp(min=1) + shrink
            for ids, side, shrink in (
                (train.user, "users", hparams.user_shrink),
                (train.item, "items", hparams.item_shrink),
            )
        )
        user = item = rating.new_zeros(self.users)
        for _ in range(ROUNDS):
            item = train.item.bincount(rating - user[train.user], len(item_count)) / item_count
            user = train.user.bincount(rating - item[train.item], len(user_count)) / user_count
        self.bias.copy_(torch.cat([user, item]))

    def residuals(self, split: Ratings) -> Tensor:
        """What the biases leave unexplained, in standard deviations."""
        return self.standardize(split.rating) - self.bias[split.user] - self.bias[split.item + self.users]

    def factors(self) -> Factors:
        return Factors(self.bias, self.bias.new_zeros(self.nodes, 0), self.bias)
