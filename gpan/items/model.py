"""What the neural models of all tasks share: an item table's features, item vectors and reasons."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

from gpan.core.config import RunConfig
from gpan.core.dataset import FEATURE_COLUMNS, ItemFeatures, S
from gpan.core.model import Model, Scorer
from gpan.core.reasons import Explainer
from gpan.items.content import ContentRanker, HeldOut
from gpan.items.content_scorer import ContentScorer


class ReadsFeatures(Model[S]):
    """A model that has a `content` ranker where there is an item table.

    A subclass passes its scorer through `with_content`, and calls `fit_content` when it calibrates.
    """

    calibrated: ClassVar[tuple[str, ...]] = ("content.weights", "content.pool")
    popularity: Tensor

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        self.content = ContentRanker(sizes) if sizes.get(FEATURE_COLUMNS) else None

    @abstractmethod
    def network_vectors(self) -> Tensor:
        """[seen items, dim]"""

    @abstractmethod
    def network_explainer(self) -> Explainer:
        """The parts of the scores, before any features are added."""

    @property
    def catalogue_size(self) -> int:
        return len(self._features) if self.content else super().catalogue_size

    def with_content(self, scorer: Scorer) -> Scorer:
        """`scorer`, which knows the seen items, combined with the features if there are any."""
        if not self.content:
            return scorer
        return self.content.scorer(scorer, self._features, self.popularity, self.window)

    def fit_content(self, held_out: HeldOut) -> None:
        assert self.content
        self.content.fit(self._features, held_out, self.window)

    def item_vectors(self) -> Tensor:
        vectors = self.network_vectors()
        return self.content.vectors(vectors, self._features) if self.content else vectors

    def explainer(self) -> Explainer:
        explain = self.network_explainer()
        return (
            scorer.explainer(explain)
            if isinstance(scorer := self.content and self.scorer(), ContentScorer)
            else explain
        )

    @property
    def _features(self) -> ItemFeatures:
        assert self.item_features is not None, "a model with an item table needs use_features"
        return self.item_features
