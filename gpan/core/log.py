"""What the workflows need of a task's events: splitting them, holding some out, and updating on the rest."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.config import RunConfig
from gpan.core.dataset import Dataset, Ids, ItemFeatures, Split, Vocabulary
from gpan.core.learned import EventKeys, LearnedEvents

CHECK_EXAMPLES = 2000


@dataclass(frozen=True)
class UpdateData:
    """What brings a model from its training split up to the end of its log."""

    train: Split
    """The whole log."""
    vocabularies: Mapping[str, Vocabulary]
    sizes: Mapping[str, int]
    new: Tensor
    """The numbers of the examples that were not in the training split."""
    latest: Callable[[Mapping[str, Vocabulary]], Split]
    """About CHECK_EXAMPLES of those, to measure a model with these vocabularies on."""
    features: ItemFeatures | None = None


@dataclass(frozen=True)
class EventGroups:
    """How a log's events belong together. Each has an entry for every event."""

    group: NDArray[np.int64]
    """What is held out whole, such as a session; numbered in the order that the log is split in."""
    unit: NDArray[np.integer]
    """The session or user."""
    is_example: NDArray[np.bool_]
    user_ids: NDArray[np.object_] | None = None
    """Where the units are users: the id that each number in `unit` stands for."""


class Log(Protocol):
    """Events as read, with their test split set aside."""

    @property
    def name(self) -> str: ...

    @property
    def fingerprint(self) -> str: ...

    @property
    def dropped(self) -> Mapping[str, int]:
        """The rows that are in no split, by reason."""

    @property
    def raw(self) -> bool:
        """Whether it is the user's own, and no benchmark."""

    @property
    def test_is_given(self) -> bool:
        """Whether the test split came ready-made. Then no model ever learns it."""

    @property
    def max_share(self) -> float:
        """Of a figure's examples, the most that one session or user may have."""

    @property
    def item_ids(self) -> NDArray[np.object_]:
        """The distinct items of the source, a ready-made test split aside."""

    @property
    def events(self) -> EventKeys: ...

    @property
    def groups(self) -> EventGroups: ...

    def split(self, config: RunConfig, listed: Ids = ()) -> Dataset[Any]:
        """Cut validation from training. The ids known are training's, and then the other `listed` items."""

    def test_examples(self, config: RunConfig, vocabularies: Mapping[str, Vocabulary]) -> Split:
        """The test split, for a saved model."""

    def update(self, config: RunConfig, listed: Ids = ()) -> UpdateData | None:
        """The data for updating a model on the whole log, or None if `split` already trains on all of it."""

    def with_test(
        self, train: NDArray[np.bool_], test: NDArray[np.bool_], positions: NDArray[np.int64]
    ) -> Self:
        """The log split anew by masks on its events. Only the events at `positions` are test examples."""

    def without_learned_test(self, learned: LearnedEvents) -> Self:
        """Without the examples of a ready-made test split that a model has learned."""
