"""The baselines for lists, which need no gradient: popularity, each user's own items, item-KNN and EASE."""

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
from gpan.core.model import Scorer
from gpan.core.ranking import chunk_rows
from gpan.core.scores import Entries, pair_keys, pairs_of
from gpan.models.counting.matrices import (
    MAX_HISTORY,
    Neighbours,
    popularity_scorer,
    shared_users,
    user_item_matrix,
)
from gpan.models.lists import HistoryScorer, ListModel
from gpan.tasks.ratings.sparse import csr_product
from gpan.tasks.topn.data import TREND_SPAN, Interactions, ListDataConfig
from gpan.training.layers import resize_on_load

SHORTLIST = 1024


@dataclass(frozen=True)
class PopConfig(ConfigSection):
    span: float = setting(TREND_SPAN, at_least=0)


class Pop(ListModel):
    """The popularity baseline. Where the log is split by time, it is what is popular lately."""

    defaults = RunConfig("pop", PopConfig(), TrainConfig(), ListDataConfig())

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        self.trend_span = cast(PopConfig, config.model).span

    def history_scorer(self) -> HistoryScorer:
        return lambda chunk: self.popularity.repeat(len(chunk), 1)

    def scorer(self) -> Scorer:
        """As `history_scorer`, at a cost that does not grow with the catalogue."""
        return popularity_scorer(self.popularity, SHORTLIST, chunk_rows(4 * SHORTLIST), None)


@dataclass(frozen=True)
class PersonalConfig(PopConfig):
    fade: float = setting(300.0, above=0)


class PersonalPop(Pop):
    """A user's events on each item, where an event's weight falls by e over their next `fade` events."""

    defaults = RunConfig("personal", PersonalConfig(), TrainConfig(), ListDataConfig())

    def scorer(self) -> Scorer:
        return popularity_scorer(self.popularity, SHORTLIST, chunk_rows(4 * SHORTLIST), self._own_items)

    def _own_items(self, histories: Histories) -> Entries:
        row, item, back, liked = histories.events()
        keys, pair = pair_keys(row, item)[liked].unique(return_inverse=True)
        weight = (back[liked] / -cast(PersonalConfig, self.config.model).fade).exp()
        row, item = pairs_of(keys)
        # No share of the likes exceeds 1, so a user's own items come first.
        return Entries(row, item, (1 + self.popularity[item]).index_add_(0, pair, weight))


TIE_BREAK = 1e-6


@dataclass(frozen=True)
class ItemKNNConfig(ConfigSection):
    neighbours: int = setting(200, at_least=1, at_most=2000)
    shrink: float = setting(5.0, at_least=0)
    damping: float = setting(0.4, at_least=0, at_most=1)
    user_damping: float = setting(0.7, at_least=0, at_most=2)
    disliked: float = setting(0.5, at_least=-1, at_most=1)


class ItemKNN(ListModel):
    """The sum of similarities to a user's items. Its settings span the cosine and the walk RP3beta."""

    defaults = RunConfig("itemknn", ItemKNNConfig(), TrainConfig(), ListDataConfig())

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        self.hparams = cast(ItemKNNConfig, config.model)
        self.neighbours = Neighbours(sizes["items"])

    def fit_statistics(self, train: Interactions) -> None:
        super().fit_statistics(train)
        hparams = self.hparams
        matrix = user_item_matrix(self.histories.last(MAX_HISTORY), self.sizes["items"])
        blocks = shared_users(matrix, hparams.user_damping, hparams.damping, hparams.shrink)
        self.neighbours.fill(blocks, hparams.neighbours)

    def history_scorer(self) -> HistoryScorer:
        def score(chunk: Histories) -> Tensor:
            row, item, _, liked = chunk.last(MAX_HISTORY).events()
            which, place, weight = self.neighbours.expand(row, item)
            scores = (TIE_BREAK * self.popularity).repeat(len(chunk), 1)
            scores.view(-1).scatter_add_(0, place, weight.where(liked[which], self.hparams.disliked * weight))
            return scores

        return score


MATRIX_COPIES = 6
"""Items-by-items matrices at the peak: in the inversion, and while a model is updated and saved."""


@dataclass(frozen=True)
class EASEConfig(ConfigSection):
    l2: float = setting(60.0, above=0)
    user_damping: float = setting(0.3, at_least=0, at_most=1)
    damping: float = setting(0.2, at_least=-0.5, at_most=0.5)
    disliked: float = setting(0.8, at_least=-1, at_most=1)


class EASE(ListModel):
    """EASE (Steck, 2019): each item regressed on all the others, in closed form, as a dense matrix."""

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
