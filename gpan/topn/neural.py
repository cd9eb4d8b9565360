"""Models that embed users and items, and rerank each user's best candidates."""

from abc import abstractmethod
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F

from gpan.core.config import ConfigSection, RunConfig, Value, setting
from gpan.core.histories import Histories
from gpan.core.lookup import find_keys
from gpan.core.model import Scorer
from gpan.core.reasons import Explainer
from gpan.core.scores import Entries, pair_keys, pairs_of
from gpan.items.arrivals import season_offset
from gpan.items.content import HeldOut
from gpan.items.model import ReadsFeatures
from gpan.topn.data import Interactions
from gpan.topn.model import HistoryScorer, ListModel, chunks_of
from gpan.topn.reasons import list_explainer
from gpan.topn.reranker import Reranker
from gpan.topn.signals import Embeddings, GraphStatistics, Retriever

CALIBRATION_SHARE, CALIBRATION_USERS = 0.1, 4000
"""The reranker is fitted on the latest share of the events, for at most half of their users and this many."""


@dataclass(frozen=True)
class EmbeddingConfig(ConfigSection):
    """The `model.*` settings that all neural top-N models have."""

    dropout: float = setting(0.4, at_least=0, below=1)
    cosine: float = setting(10.0, above=0, at_most=50)
    rerank: bool = True


class NeuralListModel(ReadsFeatures[Interactions], ListModel):
    """A neural top-N model. A subclass supplies its training and `embeddings`; scoring is here."""

    calibrated = ("reranker.moments", "reranker.weights", *ReadsFeatures.calibrated)

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        reranks = cast(EmbeddingConfig, config.model).rerank
        self.reranker = Reranker() if reranks else None
        self.statistics = GraphStatistics(sizes["items"]) if reranks else None
        self._earlier_statistics: list[GraphStatistics] = []  # in a list, to stay out of the state

    @classmethod
    def screening_overrides(cls, searched: Set[str]) -> Mapping[str, Value]:
        return {} if "model.rerank" in searched else {"model.rerank": False}

    @abstractmethod
    def embeddings(self, histories: Histories) -> Embeddings:
        """The present network, for a graph of these histories of the training users."""

    def fit_statistics(self, train: Interactions) -> None:
        super().fit_statistics(train)
        self._earlier_statistics.clear()
        if self.statistics:
            self.statistics.fit(train, self.sizes["users"])

    def held_out(self, train: Interactions) -> Tensor:
        """For each event, whether it is kept from the gradient to calibrate on."""
        latest = _is_latest(train)
        if not (self.reranker or self.content):
            return torch.zeros_like(latest)
        users = train.user[latest].unique()  # their numbers are in a random order
        return latest & torch.isin(train.user, users[1::2][:CALIBRATION_USERS])

    def calibrate(self, train: Interactions, *, quick: bool = False) -> None:
        """Fit the reranker and the features' weights on the held-out events, from a graph that ends before.

        It has no `quick` form: the events are few already, and any epoch may be the one that is kept.
        """
        if not (self.reranker or self.content):
            return
        earlier, targets = train[~_is_latest(train)], train[self.held_out(train) & train.liked]
        histories, users = earlier.histories(self.sizes["users"]), targets.user.unique()
        if not len(users := users[histories.lengths[users] > 0]):
            return
        network, queries, wanted = self.embeddings(histories), histories[users], _distinct(targets, users)
        if self.reranker and not self._earlier_statistics:
            self._earlier_statistics.append(GraphStatistics(self.sizes["items"]).to(users.device))
            self._earlier_statistics[0].fit(earlier, self.sizes["users"])
        statistics = self._earlier_statistics[0] if self.reranker else None
        if reranking := self._reranking(network, statistics):
            self._fit_reranker(*reranking, queries, wanted)
        if self.content:
            likes = earlier.likes(self.sizes["items"], self.trend_span)
            is_seen = earlier.item.bincount(minlength=len(likes)) > 0
            scorer = self.chunked(self._history_scorer(network, statistics))
            popularity = likes / likes.sum().clamp(min=1e-30)
            in_order = train.item[train.position.argsort()].cpu().numpy()
            season = season_offset(in_order, len(train) - len(earlier))
            self.fit_content(HeldOut(queries, wanted, scorer, is_seen, popularity, self.exclude_seen, season))

    def history_scorer(self) -> HistoryScorer:
        return self._history_scorer(self.embeddings(self.histories), self.statistics)

    def scorer(self) -> Scorer:
        score, items = super().scorer(), self.sizes["items"]
        return self.with_content(lambda queries: score(queries.known(items))) if self.content else score

    def network_vectors(self) -> Tensor:
        return self.embeddings(self.histories).items

    def network_explainer(self) -> Explainer:
        network = self.embeddings(self.histories)
        return list_explainer(network, self._reranking(network, self.statistics))

    def _reranking(
        self, network: Embeddings, statistics: GraphStatistics | None
    ) -> tuple[Retriever, Reranker] | None:
        if not (self.reranker and statistics):
            return None
        return Retriever(network, statistics, repeats=not self.exclude_seen), self.reranker

    def _fit_reranker(
        self, retrieve: Retriever, reranker: Reranker, queries: Histories, wanted: Entries
    ) -> None:
        keys, shares, examples, done = pair_keys(wanted.row, wanted.item), F.pad(wanted.value, (0, 1)), [], 0
        for chunk in chunks_of(queries, self.sizes["items"]):
            found, rows = retrieve(chunk), torch.arange(done, done := done + len(chunk), device=keys.device)
            at, hits = find_keys(keys, pair_keys(rows[:, None], found.items))
            hits &= found.valid
            scores = found.retrieval.gather(1, found.items).masked_fill(~found.valid, -1e4)
            examples.append([column[hits.any(1)] for column in (found.signals, scores, hits * shares[at])])
        signals, retrieval, hit_shares = map(torch.cat, zip(*examples, strict=True))
        reranker.fit(signals, retrieval, hit_shares, self.config.seed)

    def _history_scorer(self, network: Embeddings, statistics: GraphStatistics | None) -> HistoryScorer:
        if not (reranking := self._reranking(network, statistics)):
            return network.logits
        retrieve, reranker = reranking
        return lambda chunk: reranker.scores(
            retrieve(chunk), chunk.entries()[:2] if self.exclude_seen else None
        )


def _distinct(targets: Interactions, users: Tensor) -> Entries:
    """The distinct pairs of a place in `users` and a target. Each counts less where a user has many."""
    row, has_query = find_keys(users.long(), targets.user.long())
    share = targets.user.bincount()[targets.user] ** -0.5
    share = share if targets.weight is None else share * targets.weight / targets.weight.mean()
    keys, pair = pair_keys(row, targets.item)[has_query].unique(return_inverse=True)
    return Entries(
        *pairs_of(keys), share.new_zeros(len(keys)).scatter_reduce_(0, pair, share[has_query], "amax")
    )


def _is_latest(train: Interactions) -> Tensor:
    return train.position >= (1 - CALIBRATION_SHARE) * len(train)
