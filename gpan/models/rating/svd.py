"""Truncated SVD of the rating matrix, centred by the mean and the biases, with gaps as zeros."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.linalg import svds
from torch import Tensor

from gpan.core.config import RunConfig, TrainConfig, setting
from gpan.models.rating.base import Factors
from gpan.models.rating.bias import Bias, BiasConfig
from gpan.tasks.ratings.config import RatingDataConfig
from gpan.tasks.ratings.data import Ratings


@dataclass(frozen=True)
class SVDConfig(BiasConfig):
    dim: int = setting(16, at_least=1, at_most=4096)
    gain: float = setting(1.0, at_least=0)


class SVD(Bias):
    """The bias model plus a truncated SVD of its residuals."""

    defaults = RunConfig("svd", SVDConfig(), TrainConfig(), RatingDataConfig())
    vectors: Tensor

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        self.register_buffer("vectors", torch.zeros(self.nodes, cast(SVDConfig, config.model).dim))

    def fit_statistics(self, train: Ratings) -> None:
        super().fit_statistics(train)
        hparams = cast(SVDConfig, self.config.model)
        residuals, user, item = (
            t.cpu().numpy() for t in (self.residuals(train).double(), train.user, train.item)
        )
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
