"""GPAN on each user's history in order: it predicts every event from the ones before it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from gpan.core.config import RunConfig, setting
from gpan.core.dataset import Queries
from gpan.core.histories import Histories
from gpan.ranking.network import Embeddings
from gpan.sessions.collate import SessionCollator, TrainingBatch
from gpan.sessions.config import SoftmaxTrainConfig
from gpan.sessions.data import Examples
from gpan.sessions.models.gpan import GPAN, GPANConfig
from gpan.topn.config import ListDataConfig
from gpan.topn.data import Interactions
from gpan.topn.neural import EmbeddingConfig, NeuralListModel


@dataclass(frozen=True)
class HistoryConfig(EmbeddingConfig):
    dim: int = setting(64, at_least=1, at_most=4096)
    dropout: float = setting(0.3, at_least=0, below=1)
    cosine: float = setting(9.0, above=0)
    window: int = setting(16, at_least=1, at_most=512)
    layers: int = setting(1, at_least=1, at_most=32)


class HistoryGPAN(NeuralListModel):
    """The session model's network, on each user's latest events."""

    defaults = RunConfig("gpan", HistoryConfig(), SoftmaxTrainConfig(epochs=6, patience=6), ListDataConfig())

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        own = cast(HistoryConfig, config.model)
        shape = {key: getattr(own, key) for key in ("dim", "window", "layers", "dropout", "cosine")}
        network = replace(config, model=GPANConfig(**shape, heads=1, blend=False))
        self.network = GPAN(network, {"items": sizes["items"], "clicks": sizes["events"]})

    def train_indices(self, train: Interactions) -> Tensor:
        return (_is_target(train) & ~self.is_held_out(train)).nonzero()[:, 0].cpu()

    def update_indices(self, train: Interactions, proposed: Tensor) -> Tensor:
        return proposed[_is_target(train)[proposed]]

    def initialize_items(self, train: Interactions, new: Tensor) -> None:
        self.network.initialize_items(self._examples(train), new)

    def collator(self, train: Interactions) -> SessionCollator:
        return SessionCollator(self.network.config, self.sizes["items"], self._examples(train))

    def forward(self, batch: TrainingBatch) -> Tensor:
        return cast(Tensor, self.network(batch))

    def embeddings_of(self, histories: Histories) -> Embeddings:
        network = self.network.embeddings()
        return replace(network, encode=lambda asked: (network.encode(asked)[0], None))

    def _examples(self, train: Interactions) -> Examples:
        """An example for every event, in the same order. A user's first has an empty prefix."""
        start = train.histories(self.sizes["users"]).start[train.user]
        prefixes = Queries(train.item, start, torch.arange(len(train)))
        return Examples(prefixes, train.item, torch.zeros_like(train.liked), train.user, train.weight)


def _is_target(train: Interactions) -> Tensor:
    """For each event, whether it is liked and follows another of its user's."""
    return train.liked & (train.user.diff(prepend=train.user[:1] - 1) == 0)
