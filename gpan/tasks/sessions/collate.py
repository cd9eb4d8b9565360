"""Assembles the batches of a neural session model, and samples their candidates."""

from dataclasses import dataclass, replace
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor

from gpan.core.config import RunConfig
from gpan.core.dataset import Tensors
from gpan.core.sorting import counts_of, distinct
from gpan.core.task import BatchIndices
from gpan.tasks.sessions.batch import SessionBatch
from gpan.tasks.sessions.config import NeuralConfig, SoftmaxTrainConfig
from gpan.tasks.sessions.data import Examples
from gpan.training.padding import SPARE_EXAMPLES, fixed_size, padded
from gpan.training.sampling import Integers, PopularitySampler, Sampler, UniformSampler
from gpan.training.softmax import SoftmaxLayout


@dataclass(frozen=True)
class SoftmaxBatch(Tensors):
    """What a neural session model's `forward` takes. All but `items` and `shared` is this worker's share."""

    prefixes: SessionBatch
    items: Tensor | None
    """The distinct items that the step reads on any worker, or None for the whole catalogue."""
    clicks: Tensor
    targets: Tensor
    shared: Tensor | None
    """These three hold places in `items`. None is all of them."""
    layout: SoftmaxLayout

    def padded(self) -> Self:
        """In one of a few shapes, and with the same loss."""
        prefixes, items, shared = self.prefixes.padded(), self.items, self.shared
        examples = fixed_size(len(self.targets)) + SPARE_EXAMPLES
        return replace(
            self,
            prefixes=prefixes,
            items=None if items is None else padded(items, fixed_size(len(items)), items[-1]),
            clicks=padded(self.clicks, len(prefixes.item)),
            targets=padded(self.targets, examples),
            shared=None if shared is None else padded(shared, fixed_size(len(shared))),
            layout=self.layout.padded(examples),
        )


@dataclass(frozen=True)
class TrainingBatch(SoftmaxBatch):
    """An example is a prefix. Its own logits are those of its clicks, latest first, and then its target's."""

    own_bias: Tensor
    """[prefixes, own]: 0 for the logits that count; -inf for spare places and an item's earlier clicks."""

    def padded(self) -> Self:
        batch = super().padded()
        return replace(batch, own_bias=padded(self.own_bias, len(batch.targets)))


@dataclass(frozen=True)
class Candidates:
    """The items of one step. `items` and `shared` are as in `SoftmaxBatch`."""

    place: Integers
    """[catalogue]: each one's place in `items`, for those that are there."""
    column: Integers
    """[catalogue]: each one's place in `shared`, or -1."""
    count: int
    """Of the shared ones."""
    items: Tensor | None = None
    shared: Tensor | None = None
    log_weights: Tensor | None = None

    def places(self, items: Integers) -> Tensor:
        return torch.from_numpy(self.place[items])


class CandidateSampler:
    """Draws the candidates of each step. A call reuses the memory of the last one's."""

    def __init__(self, config: RunConfig, items: int, train: Examples) -> None:
        settings = cast(SoftmaxTrainConfig, config.train)
        self.sampler: Sampler | None = None
        if settings.negatives and settings.sampler == "uniform":
            self.sampler = UniformSampler(items, settings.negatives)
        elif settings.negatives:
            counts = counts_of(train.prefixes.values.numpy(), items)
            self.sampler = PopularitySampler(counts, settings.negatives, settings.sampler_power)
        # Maps from an item, of which a step writes and reads only the entries of its own items.
        self._place, self._column, self._drawn = np.arange(items), np.arange(items), np.arange(items)

    def __call__(self, clicked: Integers, targets: Integers, rng: np.random.Generator) -> Candidates:
        """From the clicks and targets of all workers."""
        if not self.sampler:
            return Candidates(self._place, self._column, len(self._column))
        batch_items = _distinct(clicked, targets)
        sample = self.sampler(batch_items, rng)
        items = _distinct(batch_items, sample.items)
        self._place[items] = np.arange(len(items))
        self._column[self._drawn] = -1
        self._drawn = sample.items
        self._column[self._drawn] = np.arange(len(self._drawn))
        shared = torch.from_numpy(self._place[self._drawn])
        log_weights = torch.from_numpy(sample.log_weights).float()
        return Candidates(
            self._place, self._column, len(shared), torch.from_numpy(items), shared, log_weights
        )


class SessionCollator:
    """Turns the indices of a step into a `TrainingBatch`, on the CPU."""

    def __init__(self, config: RunConfig, items: int, train: Examples) -> None:
        self.window, self.train = cast(NeuralConfig, config.model).window, train
        self.sample = CandidateSampler(config, items, train)

    def __call__(self, indices: BatchIndices) -> TrainingBatch:
        prefixes = self.train.prefixes[indices.examples].last(self.window)
        all_targets = self.train.targets.numpy()[indices.examples.numpy()].astype(np.int64)
        batch, targets = SessionBatch.of(prefixes[indices.share]), all_targets[indices.share]
        clicked = batch.item.numpy()
        all_clicked = clicked if len(targets) == len(all_targets) else prefixes.host_entries()[1]
        candidates = self.sample(all_clicked, all_targets, indices.rng)

        own = np.full((len(targets), batch.click.shape[1] + 1), -1)
        own[batch.prefix.numpy(), batch.back.numpy()], own[:, -1] = (
            np.where(batch.latest.numpy(), clicked, -1),
            targets,
        )
        target_place = (own == targets[:, None]).argmax(1)
        own[target_place < own.shape[1] - 1, -1] = -1  # a repeat is scored as a click, with any bonus
        duplicates = np.where(own < 0, -1, candidates.column[own])
        tensor = torch.from_numpy
        return TrainingBatch(
            batch,
            candidates.items,
            candidates.places(clicked),
            candidates.places(targets),
            candidates.shared,
            SoftmaxLayout(
                tensor(target_place),
                tensor(duplicates),
                candidates.log_weights,
                self.train.weights(indices.examples[indices.share]),
            ),
            tensor(np.where(own < 0, np.float32(-np.inf), np.float32(0))),
        )


def _distinct(*items: Integers) -> Integers:
    """`union`, by way of 32-bit numbers, which sort faster."""
    return distinct(np.concatenate(items, dtype=np.int32)).astype(np.int64)
