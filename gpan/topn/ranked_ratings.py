"""Rating models whose lists come from a top-N model of the same ratings."""

import time
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gpan.core.config import RunConfig
from gpan.core.dataset import CPU, FEATURE_COLUMNS, DataReport, Dataset
from gpan.core.distributed_context import DistributedContext
from gpan.core.histories import Histories
from gpan.core.model import AudienceScorer, ListScorer
from gpan.core.trainer import build_model, fit
from gpan.events.moments import run_starts
from gpan.ratings.data import Ratings
from gpan.ratings.model import RatingModel
from gpan.topn.data import Interactions
from gpan.topn.model import ListModel
from gpan.topn.neural import NeuralListModel


class RankedRatingModel(RatingModel):
    """Predicts ratings as its other base class does, and ranks with a `ranker`.

    The items with the highest predicted ratings make poor lists: they say how much a user would like an item,
    and not whether they would choose it. The ranker is trained first and apart, so it cannot change a rating.
    """

    calibrated = (*RatingModel.calibrated, *(f"ranker.{name}" for name in NeuralListModel.calibrated))  # type: ignore[assignment]

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        self.ranker: ListModel | None = None
        if ranking := self.ranker_config():
            own_sizes = {
                "users": sizes["users"],
                "items": sizes["items"],
                "events": sizes["ratings"],
                "repeats": 0,
                FEATURE_COLUMNS: sizes.get(FEATURE_COLUMNS, 0),
            }
            ranker = build_model(*ranking, own_sizes).requires_grad_(False)
            assert isinstance(ranker, ListModel)
            self.ranker = ranker

    @abstractmethod
    def ranker_config(self) -> tuple[type[ListModel], RunConfig] | None:
        """The ranker's class and config, or None to rank by predicted rating."""

    @property
    def histories(self) -> Histories | None:
        return self.ranker.histories if self.ranker else None

    def fit_statistics(self, train: Ratings) -> None:
        super().fit_statistics(train)
        if self.ranker:
            self.ranker.fit_statistics(_as_interactions(train.to(CPU)).to(train.user.device))

    def fit_counts(self, train: Ratings) -> None:
        if self.ranker:
            self.ranker.fit_counts(_as_interactions(train.to(CPU)))

    def pretrain(
        self,
        train: Ratings,
        context: DistributedContext,
        on_step: Callable[[int, int], None] | None,
        only: Tensor | None,
    ) -> float:
        """Train the ranker. An update fine-tunes it on all the ratings, and keeps its calibration."""
        if not self.ranker:
            return 0.0
        started, events = time.perf_counter(), _as_interactions(train)
        report = DataReport("topn", "", "", len(train), {}, self.sizes["items"], {})
        data = Dataset(events, None, None, {}, self.ranker.sizes, report)
        only = self.ranker.update_indices(events, torch.arange(len(events))) if only is not None else None
        self.ranker.requires_grad_(True)
        for _ in fit(self.ranker, data, context, on_step=on_step, only=only, has_statistics=True):
            pass
        self.ranker.requires_grad_(False)  # out of the rating model's optimiser, and out of DDP
        return time.perf_counter() - started

    def scorer(self) -> ListScorer:
        return self.ranker.scorer() if self.ranker else super().scorer()

    def audience_scorer(self) -> AudienceScorer:
        return self.ranker.audience_scorer() if self.ranker else super().audience_scorer()

    def cart_scorer(self) -> ListScorer:
        return self.ranker.cart_scorer() if self.ranker else super().scorer()


def _as_interactions(train: Ratings) -> Interactions:
    position = train.time_order()
    order = position.argsort()
    steps = train.day[order].diff()
    for key in (train.day, train.user):
        order = order[key[order].argsort(stable=True)]
    by_time = bool((steps >= 0).all() and steps.any())
    events = Interactions(train.user, train.item, train.liked, position, by_time, time=train.time)[order]
    if events.time is None:
        return events
    moments = run_starts(events.user.numpy(), events.time.numpy()).cumsum(dtype=np.int32)
    return replace(events, moment=torch.from_numpy(moments))
