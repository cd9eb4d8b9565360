"""The sequence networks on users' histories: each predicts an event from the ones before it."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, cast

import numpy as np
import torch
from torch import Tensor

from gpan.core.config import RunConfig, setting
from gpan.core.dataset import UNKNOWN, Queries, Tensors
from gpan.core.histories import Histories
from gpan.core.task import BatchIndices
from gpan.events.moments import run_starts
from gpan.models.neural_lists import EmbeddingConfig, NeuralListModel
from gpan.models.sequence.base import NeuralSessionModel
from gpan.models.sequence.gpan import GPAN, GPANConfig
from gpan.models.sequence.sasrec import CausalTrainConfig, SASRec, SASRecConfig
from gpan.ranking.network import Embeddings
from gpan.tasks.sessions.config import NeuralConfig, SoftmaxTrainConfig
from gpan.tasks.sessions.data import Examples
from gpan.tasks.topn.data import Interactions, ListDataConfig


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
        self.passes, self.has_fixed_steps = self.network.passes, self.network.has_fixed_steps
        self.run_length = self.network.run_length

    @abstractmethod
    def network_config(self, **shape: Any) -> NeuralConfig:
        """The network's `model.*` settings, from this model's."""

    def train_indices(self, train: Interactions) -> Tensor:
        return (_is_target(train) & ~self.is_held_out(train)).nonzero()[:, 0].cpu()

    def update_indices(self, train: Interactions, proposed: Tensor) -> Tensor:
        return proposed[_is_target(train)[proposed]]

    def initialize_items(self, train: Interactions, new: Tensor) -> None:
        self.network.initialize_items(self._examples(train, torch.ones_like(train.liked)), new)

    def collator(self, train: Interactions) -> Callable[[BatchIndices], Tensors]:
        """In a random split a held-out event lies amid its history, where later examples must not read it."""
        is_trained = ~self.is_held_out(train)
        trained_so_far = is_trained.cumsum(0)
        last = train.histories(self.sizes["users"]).end[train.user] - 1
        return self.network.collator(
            self._examples(train, is_trained | (trained_so_far == trained_so_far[last]))
        )

    def forward(self, batch: Tensors) -> Tensor:
        return cast(Tensor, self.network(batch))

    def target_shares(self, targets: Interactions) -> Tensor:
        """Its network predicts what comes next, so a user's nth held-out step counts 1 / n."""
        user = targets.user.numpy()
        moment = np.full(len(user), UNKNOWN) if targets.moment is None else targets.moment.numpy()
        step = (run_starts(user, moment) | (moment == UNKNOWN)).cumsum()
        shares = np.bincount(step)[step] ** -0.5 / (1 + step - step[user.searchsorted(user)])
        return torch.from_numpy(shares).float()

    def embeddings_of(self, histories: Histories) -> Embeddings:
        network = self.network.embeddings()
        return replace(network, encode=lambda asked: (network.encode(asked)[0], None))

    def _examples(self, train: Interactions, visible: Tensor) -> Examples:
        """An example for every event, in the same order. Its prefix has the earlier `visible` events."""
        earlier = visible.cumsum(0) - visible.long()
        start = earlier[train.histories(self.sizes["users"]).start[train.user]]
        prefixes = Queries(train.item[visible], start, earlier)
        return Examples(prefixes, train.item, torch.zeros_like(train.liked), train.user, train.weight)


def _is_target(train: Interactions) -> Tensor:
    """For each event, whether it is liked and follows another of its user's."""
    return train.liked & (train.user.diff(prepend=train.user[:1] - 1) == 0)


@dataclass(frozen=True)
class HistoryConfig(EmbeddingConfig):
    dim: int = setting(64, at_least=1, at_most=4096)
    dropout: float = setting(0.3, at_least=0, below=1)
    cosine: float = setting(9.0, above=0)
    window: int = setting(16, at_least=1, at_most=512)
    layers: int = setting(1, at_least=1, at_most=32)


class HistoryGPAN(SequenceListModel):
    defaults = RunConfig("gpan", HistoryConfig(), SoftmaxTrainConfig(epochs=6, patience=6), ListDataConfig())
    network_class = GPAN

    def network_config(self, **shape: Any) -> GPANConfig:
        return GPANConfig(**shape, heads=1)


WINDOWS = (16, 32, 64)
"""By default, the window is the first of these that holds a history of the mean length, or else the last."""


@dataclass(frozen=True)
class HistorySASRecConfig(EmbeddingConfig):
    dim: int = setting(64, at_least=1, at_most=4096)
    dropout: float = setting(0.2, at_least=0, below=1)
    cosine: float = setting(16.0, at_least=0)
    window: int = setting(0, at_least=0, at_most=512)
    layers: int = setting(2, at_least=1, at_most=32)
    heads: int = setting(2, at_least=1)

    def __post_init__(self) -> None:
        SASRecConfig(dim=self.dim, heads=self.heads)  # it checks the pair


class HistorySASRec(SequenceListModel):
    defaults = RunConfig(
        "sasrec",
        HistorySASRecConfig(),
        CausalTrainConfig(
            batch_size=4096,
            lr=0.005,
            optimizer="adamw",
            l2=0.1,
            table_rate=2.0,
            patience=4,
            negatives=512,
            sampler_power=0.5,
        ),
        ListDataConfig(),
    )
    network_class = SASRec

    def network_config(self, **shape: Any) -> SASRecConfig:
        length = self.sizes["events"] / self.sizes["users"]
        window = shape["window"] or next((size for size in WINDOWS if size >= length), WINDOWS[-1])
        shape["window"] = window
        return SASRecConfig(**shape)
