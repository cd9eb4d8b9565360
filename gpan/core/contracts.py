"""What the trainer, the tuner and the saved format ask of data and of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gpan.core.config import RunConfig, Value
from gpan.core.dataset import Dataset, P, Part, Queries, Vocabulary
from gpan.core.group import Group
from gpan.core.intervals import Outcomes
from gpan.core.learned import Events, Learned
from gpan.core.scores import Scores

Metrics = dict[str, float]

Scorer = Callable[[Queries], Iterator[Scores]]
"""Scores for the whole catalogue, a few queries at a time and in their order.

The caller may overwrite a piece, and the next piece may reuse its memory. An empty query gets the
task's fallback.
"""


CHECK_EXAMPLES = 2000


@dataclass(frozen=True)
class Update:
    """What brings a model from its training part up to the end of its log."""

    train: Part
    """The whole log."""
    vocabularies: Mapping[str, Vocabulary]
    sizes: Mapping[str, int]
    new: Tensor
    """The numbers of the examples that were not in the training part."""
    latest: Callable[[Mapping[str, Vocabulary]], Part]
    """About CHECK_EXAMPLES of those, to measure a model with these vocabularies on."""


@dataclass(frozen=True)
class Layout:
    """How a log's events belong together. Each has an entry for every event."""

    group: NDArray[np.int64]
    """What is held out whole, such as a session; ascending, and the latest last."""
    unit: NDArray[np.integer]
    """The session or user."""
    is_example: NDArray[np.bool_]


class Log(Protocol):
    """Events as read, with their test part set aside."""

    @property
    def name(self) -> str: ...

    @property
    def fingerprint(self) -> str: ...

    @property
    def dropped(self) -> Mapping[str, int]:
        """The rows that are in no part, by reason."""

    @property
    def raw(self) -> bool:
        """Whether it is the user's own, and no benchmark."""

    @property
    def test_is_given(self) -> bool:
        """Whether the test part came ready-made. Then no model ever learns it."""

    @property
    def max_share(self) -> float:
        """Of a figure's examples, the most that one session or user may have."""

    @property
    def events(self) -> Events: ...

    @property
    def layout(self) -> Layout: ...

    def split(self, config: RunConfig) -> Dataset[Any]:
        """Cut validation from training. The ids known are training's."""

    def test_examples(self, config: RunConfig, vocabularies: Mapping[str, Vocabulary]) -> Part:
        """The test part, for a saved model."""

    def update(self, config: RunConfig) -> Update | None:
        """None where the training part of `split` is already all there is."""

    def with_test(self, train: NDArray[np.bool_], test: NDArray[np.bool_], asked: NDArray[np.int64]) -> Self:
        """The log cut anew, from flags on its events. Only the events at `asked` are test examples."""

    def without_learned_test(self, learned: Learned) -> Self:
        """Without the examples of a ready-made test part that a model has learned."""


@dataclass(frozen=True)
class Task:
    name: str
    goals: Mapping[str, int]
    """The metrics that a run may optimise, the default first: 1 where more is better, -1 where less is."""
    headline: tuple[str, ...]
    """The metrics that a result table shows."""
    baselines: tuple[str, ...]
    """The no-training models that stand beside every result."""
    queries: str
    """The vocabulary that a query's ids come from: `items` for a session, `users` for one user."""
    exclude_seen: bool
    """Whether recommendations leave out what the query has seen, unless told otherwise."""
    must_beat: tuple[str, ...]
    """The baselines that a retrained model must clearly beat."""
    margin: float
    """The share by which it may trail the champion: about the noise between two good models."""

    @property
    def metric(self) -> str:
        return next(iter(self.goals))


@dataclass(frozen=True)
class Step:
    """One batch. Every worker gets the same `examples` and `rng`, and its own `share` of the examples."""

    examples: Tensor
    share: slice
    rng: np.random.Generator
    on_host: Tensor | None = None
    """`examples` again, where those are on a GPU: the host can work out shapes without waiting for it."""


class Model(nn.Module, ABC, Generic[P]):
    """A recommender whose whole state is its `state_dict`. One without parameters only counts."""

    task: ClassVar[Task]
    defaults: ClassVar[RunConfig]
    presets: ClassVar[Mapping[str, Mapping[str, Value]]] = {}
    window: int | None = None
    """How many of a query's last known ids its scores depend on, if not all."""
    repeats_unknown: bool = False
    """Whether it can recommend an item that it knows only from the query."""
    calibrated: ClassVar[tuple[str, ...]] = ()
    """The buffers that are fitted on held-out examples. An update has none, and keeps these as they are."""

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__()
        self.config = config
        self.sizes = dict(sizes)

    @property
    def weight_decay(self) -> float:
        """The optimiser's part of `train.l2`. A model that adds its own penalty to the loss returns 0."""
        return self.config.train.l2

    @abstractmethod
    def observe(self, train: P) -> None:
        """Take from the training part whatever needs no gradient: counts, a graph, a closed-form fit."""

    def lessons(self, train: P) -> Tensor:
        """The numbers of the training examples that the gradient may see, on the CPU."""
        return torch.arange(len(train))

    def calibration(self) -> dict[str, Tensor]:
        return {name: buffer for name, buffer in self.named_buffers() if name in self.calibrated}

    def reading(self) -> dict[str, Value]:
        """Overrides that make later data mean what the training data did."""
        return {}

    def initialize_items(self, train: P, new: Tensor) -> None:
        """In an update, give the items that `new` flags a better start than random weights."""

    def calibrate(self, train: P) -> None:
        """Fit what needs examples that the gradient has not seen."""

    def forward(self, train: P, step: Step) -> Tensor:
        """The loss, summed over this worker's share of the batch."""
        raise NotImplementedError

    @abstractmethod
    def evaluate(self, part: P, group: Group) -> Metrics:
        """Metrics without their prefix, the same on every worker and for any number of workers."""

    def validate(self, part: P, group: Group) -> Metrics:
        """`evaluate`, after choosing on `part` whatever is chosen on validation (kept in buffers)."""
        return self.evaluate(part, group)

    @classmethod
    def settled(cls, metrics: Metrics) -> dict[str, Value]:
        """What `validate` chose, read from its `val/` metrics, as overrides for a refit that has none."""
        return {}

    @abstractmethod
    def examine(self, part: P) -> tuple[Metrics, dict[str, Outcomes]]:
        """`evaluate` on one worker, and from the same pass some of its metrics example by example."""

    def outcomes(self, part: P) -> Outcomes:
        """The task's first goal, example by example."""
        return self.examine(part)[1][self.task.metric.removeprefix("val/")]

    @abstractmethod
    def scorer(self) -> Scorer:
        """A scorer for the present weights, with everything that queries share worked out once."""

    @abstractmethod
    def seen(self, queries: Queries) -> tuple[Tensor, Tensor]:
        """The (query, item) pairs that `exclude_seen` removes."""

    def predictor(self) -> Callable[[Tensor, Tensor], Tensor] | None:
        """([n] users, [n] items, either may be UNKNOWN) -> [n] ratings, if the task has ratings."""
        return None
