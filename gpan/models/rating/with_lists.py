"""Rating models whose lists come from a top-N model of the same ratings."""

import math
import time
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, cast

import numpy as np
import torch
from torch import Tensor

from gpan.core.config import RunConfig, Value
from gpan.core.dataset import CPU, FEATURE_COLUMNS, DataReport, Dataset
from gpan.core.distributed_context import DistributedContext
from gpan.core.histories import Histories
from gpan.core.model import AudienceScorer, ListScorer
from gpan.core.reasons import Explainer
from gpan.events.moments import run_starts
from gpan.models.counting.lists import Pop
from gpan.models.graph.gat import ListGAT
from gpan.models.lists import ListModel
from gpan.models.neural_lists import NeuralListModel
from gpan.models.rating.base import RatingModel
from gpan.models.rating.baselines import Mean
from gpan.models.rating.network import GAT, NetworkConfig
from gpan.tasks.ratings.data import Ratings
from gpan.tasks.topn.data import Interactions
from gpan.training.trainer import build_model, fit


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
        for _ in fit(self.ranker, data, context, on_step=on_step, only=only):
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


@dataclass(frozen=True)
class RankingGATConfig(NetworkConfig):
    ranking: bool = True


class RankingGAT(RankedRatingModel, GAT):
    """The rating GAT, with the top-N GAT as its ranker."""

    defaults = replace(GAT.defaults, model=RankingGATConfig())
    presets: ClassVar[Mapping[str, Mapping[str, Value]]] = {
        "paper": {**GAT.presets["paper"], "model.ranking": False}
    }
    trial_overrides: ClassVar[Mapping[str, Value]] = {"model.ranking": False}
    bytes_per_example = 500

    @classmethod
    def floats_per_id(cls, config: RunConfig, sizes: Mapping[str, int]) -> int:
        ranks = getattr(config.model, "ranking", False)
        return super().floats_per_id(config, sizes) + ranks * ListGAT.floats_per_id(ListGAT.defaults, sizes)

    @property
    def catalogue_size(self) -> int:
        return self.ranker.catalogue_size if self.ranker else super().catalogue_size

    def item_vectors(self) -> Tensor | None:
        return self.ranker.item_vectors() if self.ranker else super().item_vectors()

    def explainer(self) -> Explainer:
        return self.ranker.explainer() if self.ranker else super().explainer()

    def ranker_config(self) -> tuple[type[ListModel], RunConfig] | None:
        """The ranker's defaults, since what suits squared error does not suit a softmax.

        It follows the seed and the update strategy, drops what is turned off, and is shortened in proportion.
        """
        hparams = cast(RankingGATConfig, self.config.model)
        if not getattr(hparams, "ranking", False):  # a subclass may have its own section
            return None
        ranker = ListGAT.defaults
        epochs = math.ceil(ranker.train.epochs * min(1, self.config.train.epochs / GAT.defaults.train.epochs))
        turned_off = {key: 0 for key in ("model.dropout", "train.l2") if not self.config.flat()[key]}
        shared = {"seed": self.config.seed, "model.update": hparams.update, "train.epochs": epochs}
        return ListGAT, ranker.override(shared | turned_off)


class RatingPop(RankedRatingModel, Mean):
    """The baseline for a rating model's lists."""

    defaults = replace(Mean.defaults, name="pop")

    def ranker_config(self) -> tuple[type[ListModel], RunConfig]:
        return Pop, Pop.defaults
