"""Item-KNN: the items that share the most users with a user's own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

from torch import Tensor

from gpan.core.config import ConfigSection, RunConfig, TrainConfig, setting
from gpan.core.histories import Histories
from gpan.models.counting.neighbours import MAX_HISTORY, Neighbours, shared_users, user_item_matrix
from gpan.models.lists import HistoryScorer, ListModel
from gpan.tasks.topn.config import ListDataConfig
from gpan.tasks.topn.data import Interactions

TIE_BREAK = 1e-6


@dataclass(frozen=True)
class ItemKNNConfig(ConfigSection):
    neighbours: int = setting(200, at_least=1, at_most=2000)
    shrink: float = setting(5.0, at_least=0)
    damping: float = setting(0.4, at_least=0, at_most=1)
    user_damping: float = setting(0.7, at_least=0, at_most=2)
    disliked: float = setting(0.5, at_least=-1, at_most=1)


class ItemKNN(ListModel):
    """The sum of similarities to a user's items. Its settings span the cosine and the walk RP3beta."""

    defaults = RunConfig("itemknn", ItemKNNConfig(), TrainConfig(), ListDataConfig())

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        self.hparams = cast(ItemKNNConfig, config.model)
        self.neighbours = Neighbours(sizes["items"])

    def fit_statistics(self, train: Interactions) -> None:
        super().fit_statistics(train)
        hparams = self.hparams
        matrix = user_item_matrix(self.histories.last(MAX_HISTORY), self.sizes["items"])
        blocks = shared_users(matrix, hparams.user_damping, hparams.damping, hparams.shrink)
        self.neighbours.fill(blocks, hparams.neighbours)

    def history_scorer(self) -> HistoryScorer:
        def score(chunk: Histories) -> Tensor:
            row, item, _, liked = chunk.last(MAX_HISTORY).events()
            which, place, weight = self.neighbours.expand(row, item)
            scores = (TIE_BREAK * self.popularity).repeat(len(chunk), 1)
            scores.view(-1).scatter_add_(0, place, weight.where(liked[which], self.hparams.disliked * weight))
            return scores

        return score
