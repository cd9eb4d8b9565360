"""Models that embed users and items, and rank each user's best candidates."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, cast

import torch
from torch import Tensor

from gpan.core.config import ConfigSection, RunConfig, setting
from gpan.core.dataset import CPU
from gpan.core.histories import Histories
from gpan.core.model import AudienceScorer
from gpan.core.scores import Entries, pair_keys, pairs_of
from gpan.models.lists import HistoryScorer, ListModel
from gpan.ranking.arrivals import season_offset
from gpan.ranking.audience import Audience
from gpan.ranking.model import HeldOut, RankedModel
from gpan.ranking.network import Embeddings
from gpan.ranking.replay import Past, Questions
from gpan.tasks.topn.data import Interactions, ListDataConfig
from gpan.training.layers import resize_on_load

HELD_OUT_SHARE, HELD_OUT_USERS = 0.1, 8000
"""The ranker is fitted on the latest share of the events, for at most this many users."""
DETAILS = {"time": torch.int64, "type": torch.int32, "moment": torch.int32}


@dataclass(frozen=True)
class EmbeddingConfig(ConfigSection):
    """The `model.*` settings that all neural top-N models have."""

    dropout: float = setting(0.4, at_least=0, below=1)
    cosine: float = setting(10.0, above=0, at_most=50)
    rerank: bool = True


class NeuralListModel(RankedModel[Interactions], ListModel):
    """A neural top-N model. A subclass supplies its training and `embeddings_of`."""

    switch = "rerank"
    prior: ClassVar[Mapping[str, float]] = {
        "network.log_probability": 0.5,
        "nearby.walk": 0.7,
        "popularity.liked_share": 0.5,
        "repeats.fading_slowly": 2.0,
    }

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        for name, kind in DETAILS.items():  # empty where the log lacks it
            self.register_buffer(f"history_{name}", torch.zeros(0, dtype=kind))
            resize_on_load(self, f"history_{name}")

    @abstractmethod
    def embeddings_of(self, histories: Histories) -> Embeddings:
        """The present network, for a graph of these histories of the training users."""

    @property
    def histories(self) -> Histories:
        kept = {} if self.kept is None else self.kept
        if "histories" not in kept:
            details = {name: own for name in DETAILS if len(own := getattr(self, f"history_{name}"))}
            kept["histories"] = replace(super().histories, **details)
        return cast(Histories, kept["histories"])

    def fit_statistics(self, train: Interactions) -> None:
        super().fit_statistics(train)
        for name, kind in DETAILS.items():
            if self.has_ranker and (column := getattr(train, name)) is not None:
                setattr(self, f"history_{name}", column.to(kind, copy=True))

    def embeddings(self) -> Embeddings:
        return self.embeddings_of(self.histories)

    def history_scorer(self) -> HistoryScorer:
        raise NotImplementedError("its scores come from `scorer`")

    def audience_scorer(self) -> AudienceScorer:
        return Audience(self.ranking(), self.histories)

    def is_held_out(self, train: Interactions) -> Tensor:
        """For each event, whether it is kept from the gradient, to fit the ranker on."""
        latest = _is_latest(train)
        if not self.has_ranker:
            return torch.zeros_like(latest)
        users = train.user[latest].unique()  # their numbers are in a random order
        began_earlier = cast(ListDataConfig, self.config.data).rules < 4  # its network has had the others
        if began_earlier or not (train.by_time and self.reads_graph):
            users = users[1::2]
        return latest & torch.isin(train.user, users[:HELD_OUT_USERS])

    def past(self, train: Interactions) -> Past:
        return Past(
            train.histories(self.sizes["users"]), train.position if train.by_time else None, train.weight
        )

    def target_shares(self, targets: Interactions) -> Tensor:
        """How much each held-out event counts in the ranker's fit. No user with many may decide it."""
        return targets.user.bincount()[targets.user] ** -0.5

    def held_out(self, train: Interactions) -> HeldOut:
        """They are scored from a graph and counts that end before them."""
        train = train.to(CPU)
        earlier, later = train[~_is_latest(train)], train[self.is_held_out(train) & train.liked]
        targets = later if later.goal is None else later[later.goal]
        histories = earlier.histories(self.sizes["users"])
        users, row = targets.user.unique(return_inverse=True)
        share = self.target_shares(targets)
        share = share if targets.weight is None else share * targets.weight / targets.weight.mean()
        keys, pair = pair_keys(row, targets.item).unique(return_inverse=True)
        wanted = Entries(*pairs_of(keys), share.new_zeros(len(keys)).scatter_reduce_(0, pair, share, "amax"))
        likes = earlier.likes(self.sizes["items"], self.trend_span)
        likes = (likes + 1e-6) * (earlier.item.bincount(minlength=len(likes)) > 0)
        return HeldOut(
            Questions(histories[users], wanted),
            replace(later.histories(self.sizes["users"]), earlier=histories),
            self.past(earlier),
            self.embeddings_of(histories.to(self.popularity.device)),
            likes / likes.sum().clamp(min=1e-30),
            season_offset(train.item[train.position.argsort()].numpy(), len(train) - len(earlier)),
        )


def _is_latest(train: Interactions) -> Tensor:
    """For each event, whether it is among the latest. An order is among them whole, or not at all."""
    position = train.position
    if train.moment is not None:
        starts = (train.moment.diff(prepend=train.moment[:1] - 1) != 0) | (train.moment < 0)
        moment = starts.cumsum(0) - 1
        position = position.scatter_reduce(0, moment, position, "amax", include_self=False)[moment]
    return position >= (1 - HELD_OUT_SHARE) * len(train)
