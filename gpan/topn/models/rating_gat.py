"""The `gat` of the task `ratings`: one graph attention network predicts ratings, and another ranks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, cast

from torch import Tensor

from gpan.core.config import RunConfig, Value
from gpan.core.reasons import Explainer
from gpan.ratings.models.gat import GAT
from gpan.ratings.network import NetworkConfig
from gpan.topn.model import ListModel
from gpan.topn.models.gat import ListGAT
from gpan.topn.ranked_ratings import RankedRatingModel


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
        hparams, train, ranker = (
            cast(RankingGATConfig, self.config.model),
            self.config.train,
            ListGAT.defaults,
        )
        if not getattr(hparams, "ranking", False):  # a subclass may have its own section
            return None
        epochs = math.ceil(ranker.train.epochs * min(1, train.epochs / GAT.defaults.train.epochs))
        turned_off = {key: 0 for key in ("model.dropout", "train.l2") if not self.config.flat()[key]}
        shared = {"seed": self.config.seed, "model.update": hparams.update, "train.epochs": epochs}
        return ListGAT, ranker.override(shared | turned_off)
