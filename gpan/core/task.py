"""The contract of a task: its batches, its metrics and the form of its queries."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.config import Value
from gpan.core.dataset import Dataset, Queries, S, Tensors, Vocabulary
from gpan.core.distributed_context import SINGLE_PROCESS, DistributedContext
from gpan.core.intervals import PerExampleMetric
from gpan.core.metrics import Metrics

M = TypeVar("M")
"""What the task needs of its models."""
Vocabularies = Mapping[str, Vocabulary]


@dataclass(frozen=True)
class BatchIndices:
    """The examples of one step. All workers get the same `examples` and `rng`, and each its own `share`."""

    examples: Tensor
    share: slice
    rng: np.random.Generator
    context: DistributedContext = SINGLE_PROCESS


@dataclass(frozen=True)
class Evaluation:
    """A model's metrics on one split, without a prefix such as `val/`."""

    metrics: Metrics
    per_example: dict[str, PerExampleMetric]
    """The metrics that get confidence intervals, before averaging."""

    def beside(self, prefix: str, other: "Evaluation") -> "Evaluation":
        """With those of `other`'s metrics that get intervals, under a `prefix`."""
        added = {prefix + name: own for name, own in other.per_example.items()}
        metrics = {name: own.metric for name, own in added.items()}
        return Evaluation(self.metrics | metrics, self.per_example | added)


@dataclass(frozen=True)
class GateScores:
    """What the gate compares two models by, example by example."""

    objective: PerExampleMetric
    lists: PerExampleMetric | None = None
    """The task's `list_check` metric, if it has one."""

    def select(self, examples: NDArray[np.bool_]) -> "GateScores":
        """The scores on some of the examples."""
        return GateScores(self.objective.select(examples), self.lists and self.lists.select(examples))


@dataclass(frozen=True)
class EncodedQueries:
    """A caller's queries, as the model's numbers."""

    queries: Queries
    unknown_items: NDArray[np.object_]
    """The ids behind item numbers past the catalogue, which the model may recommend as repeats."""
    fallback: NDArray[np.bool_]
    """For each query, whether the model knows none of its ids."""
    raters: Tensor | None = None
    """Each query's user or UNKNOWN, where an answer also has that user's predicted rating."""
    unknown_ids: Sequence[str] = ()
    """Of queries from a table: the ids in them that the model does not know."""


class Task(ABC, Generic[S, M]):
    """A kind of recommendation problem. The rest of gpan calls these methods, and never tests its name."""

    name: str
    objectives: Mapping[str, int]
    """The metrics that a run may optimise, the default first: 1 where more is better, -1 where less is."""
    headline: tuple[str, ...]
    """The metrics that a result table shows."""
    baselines: tuple[str, ...]
    """The no-training models that stand beside every result, the most trivial first."""
    must_beat: tuple[str, ...]
    """The baselines that hold a retrained model back if they are clearly better."""
    list_check: tuple[str, str] | None = None
    """Where the objective is not about lists: the metric by which the gate checks them, and its baseline."""
    margin: float
    """The share by which a retrained model may trail the champion: about the noise between good models."""
    exclude_seen: bool
    """Whether recommendations leave out what the query has seen, unless told otherwise."""

    @property
    def metric(self) -> str:
        """The default objective."""
        return next(iter(self.objectives))

    # Training

    def train_indices(self, model: M, train: S) -> Tensor:
        """The training examples that get gradient steps, on the CPU. The others calibrate the model."""
        return torch.arange(len(train))

    def update_indices(self, model: M, train: S, proposed: Tensor) -> Tensor:
        """The examples that an update fine-tunes on. It has `proposed` the new ones and a few old ones."""
        return proposed

    @abstractmethod
    def collator(self, model: M, train: S) -> Callable[[BatchIndices], Tensors]:
        """A function that samples and assembles what `model.forward` takes.

        `train` and the indices are on the CPU. The trainer moves each batch to the model's device.
        """

    # Metrics

    def ranks(self, model: M) -> bool:
        """Whether the model was trained for its lists. If not, they need not be as good as a baseline's."""
        return True

    @abstractmethod
    def evaluate(self, model: M, split: S, context: DistributedContext) -> Evaluation:
        """Score `split`. The result is the same on every worker, and for any number of workers."""

    def gate_scores(self, evaluation: Evaluation) -> GateScores:
        """The part of an evaluation that the gate judges."""
        scores = evaluation.per_example
        return GateScores(
            scores[self.metric.removeprefix("val/")], self.list_check and scores[self.list_check[0]]
        )

    def evaluate_objectives(self, model: M, split: S, context: DistributedContext) -> Evaluation:
        """`evaluate` for a validation split: it may leave out what is dear, and that no search ranks by."""
        return self.evaluate(model, split, context)

    def validate(self, model: M, split: S, context: DistributedContext) -> Metrics:
        """Score the validation split, after choosing on it any threshold that the model keeps."""
        return self.evaluate_objectives(model, split, context).metrics

    def refit_overrides(self, metrics: Metrics) -> dict[str, Value]:
        """What `validate` chose, read from its `val/` metrics, as settings for a refit without validation."""
        return {}

    def evaluation_overrides(self, model: M) -> dict[str, Value]:
        """Settings under which later data is read as the model's training data was."""
        return {}

    # Queries

    @abstractmethod
    def encode_queries(
        self, model: M, vocabularies: Vocabularies, queries: Iterable[Any], *, in_full: bool
    ) -> EncodedQueries:
        """Check and number a caller's queries. Unless `in_full`, ids that cannot affect a score may go."""

    def item_queries(self, model: M, items: Sequence[str]) -> list[Any]:
        """For each item, the query that has nothing but that item."""
        return [[item] for item in items]

    @abstractmethod
    def seen_items(self, model: M, queries: Queries) -> tuple[Tensor, Tensor]:
        """The (query, item) pairs that `exclude_seen` removes."""

    @abstractmethod
    def parse_query(self, vocabularies: Vocabularies, words: Sequence[str]) -> Any:
        """The one query that the ids on a command line stand for."""

    @abstractmethod
    def example_queries(self, vocabularies: Vocabularies, count: int) -> list[Any]:
        """Up to `count` valid queries of known ids."""

    def sample_queries(self, data: Dataset[S], count: int) -> list[Any]:
        """Up to `count` queries that the log's visitors made, as a caller would give them."""
        return self.example_queries(data.vocabularies, count)
