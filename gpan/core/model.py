"""The contract of a model: what the trainer, the tuner and the saved format ask of it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Generic, Protocol, Self, final, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gpan.core.config import RunConfig, Value
from gpan.core.dataset import Dataset, ItemFeatures, Queries, S
from gpan.core.distributed_context import SINGLE_PROCESS, DistributedContext
from gpan.core.errors import InputError
from gpan.core.intervals import PerExampleMetric
from gpan.core.reasons import Explainer
from gpan.core.scores import Entries, Ranked, Scores
from gpan.core.task import Evaluation, Task

Scorer = Callable[[Queries], Iterator[Scores]]
"""Scores for the whole catalogue, a few queries at a time and in their order.

The caller may overwrite a chunk, and the next chunk may reuse its memory. An empty query gets the
task's fallback.
"""
ListScorer = Callable[[Queries], Iterator[Ranked]]
"""A `Scorer`, or a ranker that scores only what is asked of it."""
AudienceScorer = Callable[[NDArray[np.int64], int, bool], Entries]
"""(items, k, exclude_seen) -> for each item in turn its best users: its place, the user, the score."""
BYTES_PER_ID = 350
"""What a training takes for each item and user besides its vectors: its name and its counts."""


class Model(nn.Module, ABC, Generic[S]):
    """A recommender whose state is its `state_dict` and `item_features`. It needs no parameters."""

    task: ClassVar[Task[Any, Any]]
    defaults: ClassVar[RunConfig]
    presets: ClassVar[Mapping[str, Mapping[str, Value]]] = {}
    search_space: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """What `gpan tune` searches, spelt as in a search space file, unless search_spaces/ has a file for it."""
    trial_overrides: ClassVar[Mapping[str, Value]] = {}
    """Settings that make a search's trials cheaper and change no validation metric. The refit has its own."""
    calibrated: ClassVar[tuple[str, ...]] = ()
    """How the names start of the state that is fitted on held-out examples. An update keeps it as it is."""
    constant_buffers: ClassVar[tuple[str, ...]] = ()
    """The names of large statistics that no step changes, so that the best epoch needs no copy of them."""
    l2_in_loss: ClassVar[bool] = False
    """Whether `forward` adds the `train.l2` penalty itself. Otherwise it is the optimiser's weight decay."""
    bytes_per_example: ClassVar[int] = 200
    """About what a training takes at its peak, for each of its examples."""

    is_member: bool = False
    """Whether it is only a network under another model's ranker, and so fits no counts and no ranker."""
    is_trial: bool = False
    """Whether it is only measured and never shipped, and so needs no heads for carts or live events."""
    has_fixed_steps: bool = False
    """Whether a batch's shape alone, one of a few, decides what a step does. No step reads the device."""
    passes: int = 1
    """How often an epoch goes through the training examples. An update's does so half as often."""
    run_length: int = 1
    """So many consecutive examples stay together when they are shuffled, to share their computation."""
    window: int | None = None
    """How many of a query's last known ids its scores depend on, if not all."""
    repeats_unknown: bool = False
    """Whether it can recommend an item that it knows only from the query."""
    reads_graph: bool = False
    """Whether each step reads all events, and new ones reach its vectors without a gradient step."""
    item_features: ItemFeatures | None = None
    """Those of the item table, if there is one. They never change in training, so no checkpoint has them."""
    kept: dict[str, Any] | None = None
    """In a `view` whose weights no longer change: what has been worked out from them, such as an index."""

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        """`sizes` has the number of `items`, and whatever else the task counts."""
        super().__init__()
        self.config = config
        self.sizes = dict(sizes)

    @classmethod
    def check_sizes(cls, sizes: Mapping[str, int]) -> None:
        """Raise an InputError if the model cannot be fitted on data of these sizes."""

    @classmethod
    def floats_per_id(cls, config: RunConfig, sizes: Mapping[str, int]) -> int:
        """What training holds for each item and user.

        That is six vectors: the weights, Adam's two moments, the best epoch's, and two for scoring.
        """
        return 6 * getattr(config.model, "dim", 0)

    @classmethod
    def training_memory(cls, config: RunConfig, data: Dataset[S]) -> int:
        """A training's peak in bytes, roughly. It says if a run fits, and how many share a machine."""
        ids = sum(data.sizes[name] for name in data.vocabularies)
        bytes_per_id = BYTES_PER_ID + 4 * cls.floats_per_id(config, data.sizes)
        return cls.bytes_per_example * len(data.train) + bytes_per_id * ids

    @property
    def exclude_seen(self) -> bool:
        """Whether its recommendations leave out what the query has seen, unless told otherwise."""
        return self.task.exclude_seen

    @property
    def catalogue_size(self) -> int:
        """How many items it can recommend: those of training and, if it reads features, the unseen ones."""
        return self.sizes["items"]

    def item_counts(self) -> Tensor | None:
        """[items]: the training events of each, if it keeps them."""
        return None

    def item_vectors(self) -> Tensor | None:
        """[catalogue, dim], whose cosines say how similar two items are; None if it has no vectors."""
        return None

    def explainer(self) -> Explainer:
        """A function that gives the reasons for the scores of `scorer`."""
        raise InputError(f"{self.config.name} gives no reasons. For explain, train gpan, gat or the like.")

    def audience_scorer(self) -> AudienceScorer:
        """A function that ranks the training users for items."""
        raise InputError(
            f"This {self.config.name} cannot rank users. For audience, train gat with --task topn."
        )

    @abstractmethod
    def fit_statistics(self, train: S) -> None:
        """Take from the training split whatever needs no gradient: counts, a graph, a closed-form fit."""

    def forward(self, batch: Any) -> Tensor:
        """The loss, summed over this worker's share of a batch from the task's collator."""
        raise NotImplementedError

    @abstractmethod
    def scorer(self) -> ListScorer:
        """A scorer for the present weights, with everything that queries share worked out once."""

    def cart_scorer(self) -> ListScorer:
        """A scorer for what completes a cart. By default a cart is a query like any other."""
        return self.scorer()

    @property
    def has_ranker(self) -> bool:
        """Whether a ranker follows its network. That is fitted after the last epoch, on held-out examples."""
        return False

    def add_member(self, member: "Model[S]") -> None:
        """Put another model's network under this one's ranker."""
        raise InputError(f"{self.config.name} has no ranker, so it can have no members.")

    def fit_counts(self, train: S) -> None:
        """Count what the ranker reads. The network's training needs none of it."""

    def fit_ranker(self, train: S) -> None:
        """Fit the ranker on the training examples that got no gradient step."""

    def drop_ranker(self) -> None:
        """From now on, score with the network alone."""

    def initialize_items(self, train: S, new: Tensor) -> None:
        """In an update, give the items that `new` flags a better start than random weights."""

    @final
    def use_features(self, features: ItemFeatures | None) -> None:
        """Give these features to the model, and to any model inside it."""
        for module in self.modules():
            if isinstance(module, Model) and features is not None:
                module.item_features = features

    @final
    def view(self, **attributes: Any) -> Self:
        """A model that shares its weights and buffers. It, and any model inside it, has these attributes."""
        view = copy.copy(self)
        vars(view).update(attributes, _modules=dict(self._modules))
        for name, child in self.named_children():
            if isinstance(child, Model):
                setattr(view, name, child.view(**attributes))
        return view

    @final
    def calibration(self) -> dict[str, Tensor]:
        """The `calibrated` part of its state."""
        return {name: own for name, own in self.state_dict().items() if name.startswith(self.calibrated)}

    @final
    def evaluate(self, split: S, context: DistributedContext = SINGLE_PROCESS) -> Evaluation:
        """The task's metrics for this model on `split`."""
        with torch.no_grad():
            return self.task.evaluate(self, split, context)

    @final
    def evaluate_per_example(self, split: S) -> PerExampleMetric:
        """The task's default objective, example by example."""
        return self.evaluate(split).per_example[self.task.metric.removeprefix("val/")]


@runtime_checkable
class RatingPredictor(Protocol):
    """A model that also predicts ratings."""

    def predictor(self) -> Callable[[Tensor, Tensor], Tensor]:
        """([n] users, [n] items, either may be UNKNOWN) -> [n] ratings"""
