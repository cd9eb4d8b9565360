"""A session model's network on each user's history in order: it predicts every event from earlier ones."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from gpan.core.config import RunConfig
from gpan.core.dataset import Queries, Tensors
from gpan.core.histories import Histories
from gpan.core.task import BatchIndices
from gpan.ranking.network import Embeddings
from gpan.sessions.config import NeuralConfig
from gpan.sessions.data import Examples
from gpan.sessions.neural import NeuralSessionModel
from gpan.topn.data import Interactions
from gpan.topn.neural import NeuralListModel


class SequenceListModel(NeuralListModel):
    """A subclass names the network, and supplies its settings."""

    network_class: ClassVar[type[NeuralSessionModel]]

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        shape = {key: value for key, value in asdict(config.model).items() if key != self.switch}
        self.network = self.network_class(
            replace(config, model=self.network_config(**shape, blend=False)),
            {"items": sizes["items"], "clicks": sizes["events"], "repeats": sizes["repeats"]},
        )
        self.passes = self.network.passes
        self.run_length = self.network.run_length

    @abstractmethod
    def network_config(self, **shape: Any) -> NeuralConfig:
        """The network's `model.*` settings, from this model's."""

    def train_indices(self, train: Interactions) -> Tensor:
        return (_is_target(train) & ~self.is_held_out(train)).nonzero()[:, 0].cpu()

    def update_indices(self, train: Interactions, proposed: Tensor) -> Tensor:
        return proposed[_is_target(train)[proposed]]

    def initialize_items(self, train: Interactions, new: Tensor) -> None:
        self.network.initialize_items(self._examples(train), new)

    def collator(self, train: Interactions) -> Callable[[BatchIndices], Tensors]:
        return self.network.collator(self._examples(train))

    def forward(self, batch: Tensors) -> Tensor:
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
