"""EASE (Steck, 2019): each item regressed on all the others, in closed form."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor

from gpan.core.config import ConfigSection, RunConfig, TrainConfig, setting
from gpan.core.dataset import Dataset
from gpan.core.errors import InputError
from gpan.core.histories import Histories
from gpan.core.memory import memory_limit
from gpan.models.counting.neighbours import user_item_matrix
from gpan.models.lists import HistoryScorer, ListModel
from gpan.tasks.ratings.sparse import csr_product
from gpan.tasks.topn.config import ListDataConfig
from gpan.tasks.topn.data import Interactions
from gpan.training.layers import resize_on_load

MATRIX_COPIES = 6
"""Items-by-items matrices at the peak: in the inversion, and while a model is updated and saved."""


@dataclass(frozen=True)
class EASEConfig(ConfigSection):
    l2: float = setting(60.0, above=0)
    user_damping: float = setting(0.3, at_least=0, at_most=1)
    damping: float = setting(0.2, at_least=-0.5, at_most=0.5)
    disliked: float = setting(0.8, at_least=-1, at_most=1)


class EASE(ListModel):
    """A dense items-by-items matrix of weights, with a zero diagonal."""

    defaults = RunConfig("ease", EASEConfig(), TrainConfig(), ListDataConfig())
    weights: Tensor

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        self.hparams = cast(EASEConfig, config.model)
        self.register_buffer("weights", torch.zeros(0, 0))
        resize_on_load(self, "weights")  # made only when it is filled, so that `check_sizes` comes first

    @classmethod
    def check_sizes(cls, sizes: Mapping[str, int]) -> None:
        if (needed := _matrix_bytes(sizes)) > (limit := memory_limit()):
            raise InputError(
                f"ease holds a weight for each pair of items. For {sizes['items']:,} items that takes about "
                f"{needed / 2**30:,.1f} GiB, and this process may use {limit / 2**30:,.1f}. "
                "Train gat or itemknn."
            )

    @classmethod
    def training_memory(cls, config: RunConfig, data: Dataset[Interactions]) -> int:
        return super().training_memory(config, data) + _matrix_bytes(data.sizes)

    def fit_statistics(self, train: Interactions) -> None:
        self.check_sizes(self.sizes)
        super().fit_statistics(train)
        hparams = self.hparams
        matrix = user_item_matrix(self.histories, self.sizes["items"], hparams.disliked)
        sizes, weighted = np.diff(matrix.indptr), matrix.copy()
        weighted.data *= np.repeat((sizes.clip(min=1) / sizes.mean()) ** -hparams.user_damping, sizes)
        gram = torch.from_numpy((matrix.T @ weighted).toarray()).to(self.popularity.device)
        counts = gram.diagonal().clamp(min=1)
        gram.diagonal().add_(hparams.l2)
        factor, failed = torch.linalg.cholesky_ex(gram)
        if failed:
            raise InputError(f"model.l2={hparams.l2:g} is too small for this data. Raise it.")
        del gram
        inverse = torch.cholesky_inverse(factor).T  # symmetric, and row-major this way round
        weights = inverse.mul_(-(counts**-hparams.damping) / inverse.diagonal()).fill_diagonal_(0)
        self.weights = weights.contiguous()

    def history_scorer(self) -> HistoryScorer:
        def score(chunk: Histories) -> Tensor:
            rows = user_item_matrix(chunk, self.sizes["items"], self.hparams.disliked)
            start, item, weight = (
                torch.from_numpy(c).to(self.weights.device) for c in (rows.indptr, rows.indices, rows.data)
            )
            return csr_product(start.long(), item.long(), weight, self.weights)

        return score


def _matrix_bytes(sizes: Mapping[str, int]) -> int:
    return MATRIX_COPIES * 4 * sizes["items"] ** 2
