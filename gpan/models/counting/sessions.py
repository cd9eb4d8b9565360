"""The baselines for sessions, which only count: popularity, recency, item-KNN and session-KNN."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn
from torch.nn import functional as F

from gpan.core.config import ConfigSection, RunConfig, TrainConfig, setting
from gpan.core.dataset import Queries
from gpan.core.model import Scorer
from gpan.core.ranking import chunk_rows
from gpan.core.scores import Entries, pair_keys, pairs_of
from gpan.models.counting.matrices import (
    Matrix,
    Neighbours,
    filter_entries,
    incidence_matrix,
    popularity_scorer,
    rows_of,
    shared_users,
    top_per_row,
)
from gpan.models.sessions import SessionModel
from gpan.tasks.sessions.config import SessionDataConfig
from gpan.tasks.sessions.data import Examples

SHORTLIST = 256
WINDOW = 200
Preferred = Callable[[Queries], Entries]


class Pop(SessionModel):
    """The most clicked items."""

    defaults = RunConfig("pop", ConfigSection(), TrainConfig(), SessionDataConfig())

    def session_scorer(self) -> Scorer:
        return popularity_scorer(self.popularity, SHORTLIST, chunk_rows(8 * SHORTLIST), self.preferred())

    def preferred(self) -> Preferred | None:
        """A function that gives the items to put before the popular ones. Their scores are above 1."""
        return None

    def _entries(self, scores: Matrix) -> Entries:
        columns = rows_of(scores), scores.indices.astype(np.int64), (1 + scores.data).astype(np.float32)
        return Entries(*(torch.from_numpy(column).to(self.popularity.device) for column in columns))


@dataclass(frozen=True)
class RecentConfig(ConfigSection):
    repeat_unknown: bool = True


class Recent(Pop):
    """The session's own items, the latest first, and then the most clicked."""

    defaults = RunConfig("recent", RecentConfig(), TrainConfig(), SessionDataConfig())
    window = WINDOW

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        self.repeats_unknown = cast(RecentConfig, config.model).repeat_unknown

    def preferred(self) -> Preferred:
        def own_items(queries: Queries) -> Entries:
            query, item, back = queries.last(WINDOW).entries()
            pairs, pair = pair_keys(query, item).unique(return_inverse=True)
            latest = back.new_full(pairs.shape, WINDOW).scatter_reduce_(0, pair, back, "amin")
            return Entries(*pairs_of(pairs), 1 + 1 / (1 + latest))

        return own_items


@dataclass(frozen=True)
class ItemKNNConfig(ConfigSection):
    neighbours: int = setting(100, at_least=1, at_most=1000)
    shrink: float = setting(20.0, at_least=0)
    damping: float = setting(0.5, at_least=0, at_most=1)


class ItemKNN(Pop):
    """As Hidasi et al. (2016) use it: the items that most often share a session with the last click."""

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

    def preferred(self) -> Preferred:
        def similar(queries: Queries) -> Entries:
            query, item, _ = queries.last(1).entries()
            _, place, weight = (column.cpu().numpy() for column in self.neighbours.expand(query, item))
            items = self.sizes["items"]
            return self._entries(csr_array((weight, np.divmod(place, items)), shape=(len(queries), items)))

        return similar


def _from_padded_tables(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Up to format 3, the neighbours were stored as two [items, neighbours] tables, padded with 0."""
    if f"{prefix}similarity" in state:
        weight = state.pop(f"{prefix}similarity")
        used = weight > 0
        state[f"{prefix}neighbours.start"] = F.pad(used.sum(1).cumsum(0), (1, 0))
        state[f"{prefix}neighbours.item"] = state.pop(f"{prefix}neighbour")[used]
        state[f"{prefix}neighbours.weight"] = weight[used]


@dataclass(frozen=True)
class VSKNNConfig(ConfigSection):
    neighbours: int = setting(100, at_least=1)
    sample: int = setting(1000, at_least=1)
    window: int = setting(30, at_least=1, at_most=50)
    decay: float = setting(1.0, at_least=0, at_most=4)
    idf: float = setting(1.0, at_least=0, at_most=4)


class VSKNN(Pop):
    """V-SKNN of Ludewig and Jannach (2018): what the most similar of the latest sessions clicked."""

    defaults = RunConfig("vsknn", VSKNNConfig(), TrainConfig(), SessionDataConfig())
    clicks: Tensor
    """[2, clicks]: the training sessions, as each click's session (0 is the latest) and item; then -1s."""

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        self.hparams = cast(VSKNNConfig, config.model)
        self.window = self.hparams.window
        self.register_buffer("clicks", torch.full((2, sizes["clicks"]), -1, dtype=torch.int32))

    def fit_statistics(self, train: Examples) -> None:
        super().fit_statistics(train)
        found = incidence_matrix(train.whole(), self.sizes["items"])
        entries = np.stack([found.shape[0] - 1 - rows_of(found), found.indices])
        self.clicks[:, : found.nnz] = torch.from_numpy(entries)

    def preferred(self) -> Preferred:
        hparams, items = self.hparams, self.sizes["items"]
        session, item = self.clicks[:, self.clicks[0] >= 0].cpu().numpy()
        sessions = csr_array((np.ones(len(item)), (session, item)), shape=(session.max() + 1, items))
        by_item = sessions.T.tocsr()
        idf = np.log(1 + sessions.shape[0] / np.diff(by_item.indptr).clip(min=1)) ** hparams.idf
        # A session among the latest that share any item is also among the latest of each item it shares.
        by_item = filter_entries(by_item, top_per_row(by_item, hparams.sample))

        def votes(queries: Queries) -> Entries:
            query, item, back = queries.last(hparams.window).host_entries()
            latest = len(item) - 1 - np.unique((query * items + item)[::-1], return_index=True)[1]
            where, back = (query[latest], item[latest]), back[latest]
            length = queries.lengths.clamp(max=hparams.window).cpu().numpy()[where[0]]
            # One product gives two sums over the shared items: of their weights, which rise with their
            # position, and of 2 ** -back, whose exponent tells how far back the latest of them is.
            both = csr_array((length - back + 1j * 0.5**back, where), shape=(len(queries), items)) @ by_item
            both = filter_entries(both, top_per_row(both, hparams.sample, np.zeros(both.nnz)))
            both = filter_entries(both, top_per_row(both, hparams.neighbours, both.data.real))
            similarity = both.data.real / np.bincount(where[0], length - back)[rows_of(both)]
            weights = similarity / (2.0 - np.frexp(both.data.imag)[1]) ** hparams.decay
            scores: Matrix = csr_array((weights, both.indices, both.indptr), shape=both.shape) @ sessions
            scores.data *= idf[scores.indices]
            return self._entries(scores)

        return votes
