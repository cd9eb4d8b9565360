"""Item-KNN, as Hidasi et al. (2016) use it: the items that most often share a session with the last click."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from scipy.sparse import csr_array
from torch import Tensor, nn
from torch.nn import functional as F

from gpan.core.config import ConfigSection, RunConfig, TrainConfig, setting
from gpan.core.dataset import Queries
from gpan.core.model import Scorer
from gpan.models.counting.matrices import Matrix, above_popularity, incidence_matrix
from gpan.models.counting.neighbours import Neighbours, shared_users
from gpan.models.counting.session_popularity import Pop
from gpan.tasks.sessions.config import SessionDataConfig
from gpan.tasks.sessions.data import Examples


@dataclass(frozen=True)
class ItemKNNConfig(ConfigSection):
    neighbours: int = setting(100, at_least=1, at_most=1000)
    shrink: float = setting(20.0, at_least=0)
    damping: float = setting(0.5, at_least=0, at_most=1)


class ItemKNN(Pop):
    """Scores items by their co-occurrence similarity to the last click."""

    defaults = RunConfig("itemknn", ItemKNNConfig(), TrainConfig(), SessionDataConfig())
    window = 1

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        self.neighbours = Neighbours(sizes["items"])
        self.register_load_state_dict_pre_hook(_from_padded_tables)  # type: ignore[no-untyped-call]

    def fit_statistics(self, train: Examples) -> None:
        super().fit_statistics(train)
        hparams = cast(ItemKNNConfig, self.config.model)
        sessions = incidence_matrix(train.whole(), self.sizes["items"])
        self.neighbours.fill(shared_users(sessions, 0, hparams.damping, hparams.shrink), hparams.neighbours)

    def session_scorer(self) -> Scorer:
        popular = super().session_scorer()
        items = self.sizes["items"]

        def similar(queries: Queries) -> Matrix:
            query, item, _ = queries.last(1).entries()
            _, place, weight = (column.cpu().numpy() for column in self.neighbours.expand(query, item))
            return csr_array((weight, np.divmod(place, items)), shape=(len(queries), items))

        return lambda queries: above_popularity(popular(queries), queries, similar)


def _from_padded_tables(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Up to format 3, the neighbours were stored as two [items, neighbours] tables, padded with 0."""
    if f"{prefix}similarity" in state:
        weight = state.pop(f"{prefix}similarity")
        used = weight > 0
        state[f"{prefix}neighbours.start"] = F.pad(used.sum(1).cumsum(0), (1, 0))
        state[f"{prefix}neighbours.item"] = state.pop(f"{prefix}neighbour")[used]
        state[f"{prefix}neighbours.weight"] = weight[used]
