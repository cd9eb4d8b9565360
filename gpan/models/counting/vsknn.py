"""V-SKNN of Ludewig and Jannach (2018): what the most similar of the latest sessions clicked."""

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
from gpan.models.counting.matrices import (
    Matrix,
    above_popularity,
    filter_entries,
    incidence_matrix,
    rows_of,
    top_per_row,
)
from gpan.models.counting.session_popularity import Pop
from gpan.tasks.sessions.config import SessionDataConfig
from gpan.tasks.sessions.data import Examples


@dataclass(frozen=True)
class VSKNNConfig(ConfigSection):
    neighbours: int = setting(100, at_least=1)
    sample: int = setting(1000, at_least=1)
    window: int = setting(30, at_least=1, at_most=50)
    decay: float = setting(1.0, at_least=0, at_most=4)
    idf: float = setting(1.0, at_least=0, at_most=4)


class VSKNN(Pop):
    """Session-based nearest neighbours, with more weight on recent clicks."""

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

    def session_scorer(self) -> Scorer:
        popular, hparams, items = super().session_scorer(), self.hparams, self.sizes["items"]
        session, item = self.clicks[:, self.clicks[0] >= 0].cpu().numpy()
        sessions = csr_array((np.ones(len(item)), (session, item)), shape=(session.max() + 1, items))
        by_item = sessions.T.tocsr()
        idf = np.log(1 + sessions.shape[0] / np.diff(by_item.indptr).clip(min=1)) ** hparams.idf
        # A session among the latest that share any item is also among the latest of each item it shares.
        by_item = filter_entries(by_item, top_per_row(by_item, hparams.sample))

        def votes(queries: Queries) -> Matrix:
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
            return scores

        return lambda queries: above_popularity(popular(queries), queries, votes)
