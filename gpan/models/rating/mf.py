"""Matrix factorisation: a bias and a vector for each user and item, learned together by gradient."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from gpan.core.config import RunConfig, TrainConfig, setting
from gpan.models.rating.base import Factors
from gpan.models.rating.bias import Bias, BiasConfig
from gpan.tasks.ratings.collate import RatingBatch
from gpan.tasks.ratings.config import RatingDataConfig
from gpan.tasks.ratings.data import Ratings
from gpan.training.layers import ItemEncoder

INIT_STD = 0.03


@dataclass(frozen=True)
class MFConfig(BiasConfig):
    dim: int = setting(32, at_least=1, at_most=4096)


class MF(Bias):
    """Starts from the `bias` model. Column 0 of the table is a bias's change since then."""

    defaults = RunConfig(
        "mf",
        MFConfig(),
        TrainConfig(epochs=20, batch_size=4096, lr=0.01, l2=10.0, table_rate=1.0, patience=5),
        RatingDataConfig(),
    )

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        self.hparams = cast(MFConfig, config.model)
        self.table = ItemEncoder(
            self.nodes, 1 + self.hparams.dim, INIT_STD, sparse=True, holds=("users", "items")
        )
        self.table.weight[:, 0] = 0

    def fit_statistics(self, train: Ratings) -> None:
        super().fit_statistics(train)
        self._degree = torch.cat([train.user, train.item + self.users]).bincount(minlength=self.nodes)

    def forward(self, batch: RatingBatch) -> Tensor:
        ends, pairs = batch.nodes[batch.pairs], batch.pairs
        rows = self.table(batch.nodes).index_select(0, pairs.flatten()).unflatten(0, pairs.shape)
        bias, vectors = self.bias[ends] + rows[..., 0], rows[..., 1:]
        predicted = bias.sum(0) + (vectors[0] * vectors[1]).sum(1)
        error = predicted - self.standardize(batch.ratings)
        shrink = torch.where(ends < self.users, self.hparams.user_shrink, self.hparams.item_shrink)
        # A node's ratings share its penalty, so that over an epoch it is paid once.
        penalty = (shrink * bias**2 + self.config.train.l2 * (vectors**2).sum(2)) / self._degree[ends]
        loss: Tensor = (error**2).sum() + penalty.sum()
        return loss * self.spread.square()

    def factors(self) -> Factors:
        bias = self.bias + self.table.weight[:, 0]
        return Factors(bias, self.table.weight[:, 1:], bias)
