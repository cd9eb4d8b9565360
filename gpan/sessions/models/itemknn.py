"""Item-KNN, as Hidasi et al. (2016) use it: the items that most often share a session with the last click."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from gpan.core.config import ConfigSection, RunConfig, TrainConfig, setting
from gpan.core.dataset import Queries
from gpan.core.model import Scorer
from gpan.sessions.config import SessionDataConfig
from gpan.sessions.counting import (
    Matrix,
    above_popularity,
    filter_entries,
    incidence_matrix,
    rows_of,
    top_per_row,
)
from gpan.sessions.data import Examples
from gpan.sessions.models.pop import Pop

CHUNK_ITEMS = 1024


@dataclass(frozen=True)
class ItemKNNConfig(ConfigSection):
    neighbours: int = setting(100, at_least=1, at_most=1000)
    shrink: float = setting(20.0, at_least=0)
    damping: float = setting(0.5, at_least=0, at_most=1)


class ItemKNN(Pop):
    """Scores items by their co-occurrence similarity to the last click."""

    defaults = RunConfig("itemknn", ItemKNNConfig(), TrainConfig(), SessionDataConfig())
    window = 1
    neighbour: Tensor
    similarity: Tensor
    """[items, neighbours]; 0 in a spare place."""

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        self.hparams = cast(ItemKNNConfig, config.model)
        self.register_buffer("similarity", torch.zeros(sizes["items"], self.hparams.neighbours))
        self.register_buffer("neighbour", torch.zeros_like(self.similarity, dtype=torch.int32))

    def fit_statistics(self, train: Examples) -> None:
        """Shared sessions, over a geometric mean of the two items' own sessions plus `shrink`."""
        super().fit_statistics(train)
        sessions = incidence_matrix(train.whole(), self.sizes["items"])
        by_item, support = sessions.T.tocsr(), sessions.sum(0) + self.hparams.shrink
        for first in range(0, len(support), CHUNK_ITEMS):
            shared = by_item[first : first + CHUNK_ITEMS] @ sessions
            item, other = rows_of(shared) + first, shared.indices
            shared.data /= (
                support[item] ** (1 - self.hparams.damping) * support[other] ** self.hparams.damping
            )
            shared = filter_entries(shared, item != other)
            best = filter_entries(shared, top_per_row(shared, self.hparams.neighbours))
            places = rows_of(best) + first, np.arange(best.nnz) - best.indptr[rows_of(best)]
            self.neighbour[places] = torch.from_numpy(best.indices).to(self.neighbour)
            self.similarity[places] = torch.from_numpy(best.data).to(self.similarity)

    def session_scorer(self) -> Scorer:
        popular = super().session_scorer()

        def similar(queries: Queries) -> Matrix:
            query, item, _ = queries.last(1).entries()
            row, place = self.similarity[item].nonzero().T
            found = self.similarity[item[row], place], query[row], self.neighbour[item[row], place]
            value, *where = (column.cpu().numpy() for column in found)
            return csr_array((value, tuple(where)), shape=(len(queries), self.sizes["items"]))

        return lambda queries: above_popularity(popular(queries), queries, similar)
