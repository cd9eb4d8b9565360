"""Models that embed users and items, and rerank each user's best candidates."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from gpan.core.config import ConfigSection, RunConfig, setting
from gpan.core.histories import Histories
from gpan.core.scores import pair_keys
from gpan.topn.data import Interactions
from gpan.topn.model import HistoryScorer, ListModel, chunks_of
from gpan.topn.reranker import Reranker
from gpan.topn.signals import Embeddings, GraphStatistics, Retriever

CALIBRATION_SHARE, CALIBRATION_USERS = 0.1, 4000
"""The reranker is fitted on the latest share of the events, for at most half of their users and this many."""


@dataclass(frozen=True)
class EmbeddingConfig(ConfigSection):
    """The `model.*` settings that all neural top-N models have."""

    dropout: float = setting(0.4, at_least=0, below=1)
    cosine: float = setting(10.0, above=0)
    rerank: bool = True


class NeuralListModel(ListModel):
    """A neural top-N model. A subclass supplies its training and `embeddings`; scoring is here."""

    calibrated = ("reranker.moments", "reranker.weights")

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        reranks = cast(EmbeddingConfig, config.model).rerank
        self.reranker = Reranker() if reranks else None
        self.statistics = GraphStatistics(sizes["items"]) if reranks else None
        self._earlier_statistics: list[GraphStatistics] = []  # in a list, to stay out of the state

    @abstractmethod
    def embeddings(self, histories: Histories) -> Embeddings:
        """The present network, for a graph of these histories of the training users."""

    def fit_statistics(self, train: Interactions) -> None:
        super().fit_statistics(train)
        self._earlier_statistics.clear()
        if self.statistics:
            self.statistics.fit(train, self.sizes["users"])

    def held_out(self, train: Interactions) -> Tensor:
        """For each event, whether it is kept from the gradient to fit the reranker on."""
        latest = _is_latest(train)
        if not self.reranker:
            return torch.zeros_like(latest)
        users = train.user[latest].unique()  # their numbers are in a random order
        return latest & torch.isin(train.user, users[1::2][:CALIBRATION_USERS])

    def calibrate(self, train: Interactions, *, quick: bool = False) -> None:
        """Fit the reranker to find the held-out events, from a graph that ends before them.

        It has no `quick` form: the events are few already, and any epoch may be the one that is kept.
        """
        if not self.reranker:
            return
        earlier, targets = train[~_is_latest(train)], train[self.held_out(train) & train.liked]
        histories, users = earlier.histories(self.sizes["users"]), targets.user.unique()
        if not len(users := users[histories.lengths[users] > 0]):
            return
        if not self._earlier_statistics:
            self._earlier_statistics.append(GraphStatistics(self.sizes["items"]).to(users.device))
            self._earlier_statistics[0].fit(earlier, self.sizes["users"])
        retrieve = Retriever(
            self.embeddings(histories), self._earlier_statistics[0], repeats=not self.exclude_seen
        )
        wanted, sizes = pair_keys(targets.user, targets.item), targets.user.bincount()
        examples = []
        for chunk in chunks_of(histories[users], self.sizes["items"]):
            found = retrieve(chunk)
            hits = torch.isin(pair_keys(chunk.user[:, None], found.items), wanted) & found.valid
            scores = found.retrieval.gather(1, found.items).masked_fill(~found.valid, -1e4)
            columns = found.signals, scores, hits * sizes[chunk.user, None] ** -0.5
            examples.append([column[hits.any(1)] for column in columns])
        signals, retrieval, shares = map(torch.cat, zip(*examples, strict=True))
        self.reranker.fit(signals, retrieval, shares, self.config.seed)

    def history_scorer(self) -> HistoryScorer:
        network, reranker = self.embeddings(self.histories), self.reranker
        if not (reranker and self.statistics):
            return network.logits
        retrieve = Retriever(network, self.statistics, repeats=not self.exclude_seen)
        return lambda chunk: reranker.scores(
            retrieve(chunk), chunk.entries()[:2] if self.exclude_seen else None
        )


def _is_latest(train: Interactions) -> Tensor:
    return train.position >= (1 - CALIBRATION_SHARE) * len(train)
