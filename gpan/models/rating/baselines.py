"""The baselines for ratings: the mean, biases, and two ways to factorise what the biases leave."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.linalg import svds
from torch import Tensor

from gpan.core.config import ConfigSection, RunConfig, TrainConfig, setting
from gpan.models.rating.base import Factors, RatingModel
from gpan.tasks.ratings.data import RatingBatch, RatingDataConfig, Ratings
from gpan.training.layers import ItemEncoder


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
        hparams = cast(BiasConfig, self.config.model)
        rating = self.standardize(train.rating).double()
        user_count = train.user.bincount(minlength=self.users).clamp(min=1) + hparams.user_shrink
        item_count = train.item.bincount(minlength=self.sizes["items"]).clamp(min=1) + hparams.item_shrink
        user = item = rating.new_zeros(self.users)
        for _ in range(ROUNDS):
            item = train.item.bincount(rating - user[train.user], len(item_count)) / item_count
            user = train.user.bincount(rating - item[train.item], len(user_count)) / user_count
        self.bias.copy_(torch.cat([user, item]))

    def factors(self) -> Factors:
        return Factors(self.bias, self.bias.new_zeros(self.nodes, 0), self.bias)


@dataclass(frozen=True)
class SVDConfig(BiasConfig):
    dim: int = setting(16, at_least=1, at_most=4096)
    gain: float = setting(1.0, at_least=0)


class SVD(Bias):
    """The bias model plus a truncated SVD of its residuals, with gaps as zeros."""

    defaults = RunConfig("svd", SVDConfig(), TrainConfig(), RatingDataConfig())
    vectors: Tensor

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        self.register_buffer("vectors", torch.zeros(self.nodes, cast(SVDConfig, config.model).dim))

    def fit_statistics(self, train: Ratings) -> None:
        super().fit_statistics(train)
        hparams = cast(SVDConfig, self.config.model)
        left = self.standardize(train.rating) - self.bias[train.user] - self.bias[train.item + self.users]
        residuals, user, item = (column.cpu().numpy() for column in (left.double(), train.user, train.item))
        matrix = csr_array((residuals, (user, item)), shape=(self.users, self.sizes["items"]))
        if not residuals.any():
            return
        u: NDArray[np.float64]
        vt: NDArray[np.float64]
        if hparams.dim < min(matrix.shape):
            u, s, vt = svds(matrix, hparams.dim, rng=np.random.default_rng(self.config.seed))
        else:  # ARPACK cannot find every singular value
            u, s, vt = np.linalg.svd(matrix.toarray(), full_matrices=False)
        self.vectors[:, : len(s)] = torch.from_numpy(np.vstack([u, vt.T]) * np.sqrt(hparams.gain * s))

    def factors(self) -> Factors:
        return Factors(self.bias, self.vectors, self.bias)


INIT_STD = 0.03


@dataclass(frozen=True)
class MFConfig(BiasConfig):
    dim: int = setting(32, at_least=1, at_most=4096)


class MF(Bias):
    """Matrix factorisation: biases and vectors, learned together by gradient.

    It starts from the `bias` model. Column 0 of the table is a bias's change since then.
    """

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
