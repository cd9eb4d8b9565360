"""Assembles the batches of a neural session model, and samples their candidates."""

from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor

from gpan.core.config import RunConfig
from gpan.core.dataset import Tensors
from gpan.core.sampling import Integers, PopularitySampler, Sampler, UniformSampler
from gpan.core.softmax import SoftmaxLayout
from gpan.core.sorting import counts_of
from gpan.core.task import BatchIndices
from gpan.sessions.batch import SessionBatch
from gpan.sessions.config import NeuralConfig, SoftmaxTrainConfig
from gpan.sessions.data import Examples


@dataclass(frozen=True)
class TrainingBatch(Tensors):
    """The input of a neural session model's `forward`. All but `items` and `shared` is this worker's share.

    An example's own logits are those of its clicks, latest first, and then that of its target.
    """

    prefixes: SessionBatch
    items: Tensor | None
    """The distinct items that the step reads on any worker, or None for the whole catalogue."""
    clicks: Tensor
    targets: Tensor
    shared: Tensor | None
    """These three hold places in `items`. None is all of them."""
    own_bias: Tensor
    """[prefixes, own]: 0 for the logits that count; -inf for spare places and an item's earlier clicks."""
    layout: SoftmaxLayout


class SessionCollator:
    """Turns the indices of a step into a `TrainingBatch`, on the CPU."""

    def __init__(self, config: RunConfig, items: int, train: Examples) -> None:
        settings = cast(SoftmaxTrainConfig, config.train)
        self.window, self.train = cast(NeuralConfig, config.model).window, train
        self.sampler: Sampler | None = None
        if settings.negatives and settings.sampler == "uniform":
            self.sampler = UniformSampler(items, settings.negatives)
        elif settings.negatives:
            counts = counts_of(train.prefixes.values.numpy(), items)
            self.sampler = PopularitySampler(counts, settings.negatives, settings.sampler_power)
        # Maps from an item, of which a step writes and reads only the entries of its own items.
        self._place, self._column = np.arange(items), np.full(items, -1) if self.sampler else np.arange(items)

    def __call__(self, indices: BatchIndices) -> TrainingBatch:
        prefixes = self.train.prefixes[indices.examples].last(self.window)
        all_targets = self.train.targets.numpy()[indices.examples.numpy()].astype(np.int64)
        batch, targets = SessionBatch.of(prefixes[indices.share]), all_targets[indices.share]
        clicked, items, sample = batch.item.numpy(), None, None
        if self.sampler:
            all_clicked = clicked if len(targets) == len(all_targets) else prefixes.host_entries()[1]
            batch_items = _distinct(all_clicked, all_targets)
            sample = self.sampler(batch_items, indices.rng)
            items = _distinct(batch_items, sample.items)
            self._place[items], self._column[sample.items] = (
                np.arange(len(items)),
                np.arange(len(sample.items)),
            )

        own = np.full((len(targets), int(batch.lengths.max()) + 1), -1)
        own[batch.prefix.numpy(), batch.back.numpy()], own[:, -1] = (
            np.where(batch.latest.numpy(), clicked, -1),
            targets,
        )
        target_place = (own == targets[:, None]).argmax(1)
        own[target_place < own.shape[1] - 1, -1] = -1  # a repeat is scored as a click, with any bonus
        duplicates = np.where(own < 0, -1, self._column[own])
        if sample:
            self._column[sample.items] = -1
        tensor = torch.from_numpy
        return TrainingBatch(
            batch,
            None if items is None else tensor(items),
            tensor(self._place[clicked]),
            tensor(self._place[targets]),
            tensor(self._place[sample.items]) if sample else None,
            tensor(np.where(own < 0, np.float32(-np.inf), np.float32(0))),
            SoftmaxLayout(
                tensor(target_place),
                tensor(duplicates),
                tensor(sample.log_weights).float() if sample else None,
                self.train.weights(indices.examples[indices.share]),
            ),
        )


def _distinct(*items: Integers) -> Integers:
    """Ascending. A sort of 32-bit numbers is several times as fast as `np.unique`."""
    ordered = np.sort(np.concatenate(items, dtype=np.int32))
    return ordered[np.diff(ordered, prepend=-1) > 0].astype(np.int64)
