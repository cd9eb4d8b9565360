"""Assembles the batches of a neural session model, and samples their candidates."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from gpan.core.config import RunConfig
from gpan.core.sampling import Candidates
from gpan.core.task import BatchIndices
from gpan.sessions.batch import SessionBatch
from gpan.sessions.config import NeuralConfig, SoftmaxTrainConfig
from gpan.sessions.data import Examples


@dataclass(frozen=True)
class TrainingBatch:
    """The input of a neural session model's `forward`."""

    prefixes: SessionBatch
    targets: Tensor
    """[prefixes]. Both are this worker's share."""
    clicked: Tensor | None = None
    """[clicks]: the items in the prefixes of all workers. Like `candidates`, only for a sampled softmax."""
    candidates: Candidates | None = None


class SessionCollator:
    """Turns the indices of a step into a `TrainingBatch`."""

    def __init__(self, config: RunConfig, items: int, train: Examples, on_host: Examples) -> None:
        self.window = cast(NeuralConfig, config.model).window
        self.negatives = cast(SoftmaxTrainConfig, config.train).negatives
        self.items, self.train, self.on_host = items, train, on_host

    def __call__(self, indices: BatchIndices) -> TrainingBatch:
        prefixes = self.train.prefixes[indices.examples].last(self.window)
        targets, share = self.train.targets[indices.examples].long(), indices.share
        on_host = indices.examples if indices.on_host is None else indices.on_host
        lengths = self.on_host.prefixes[on_host].last(self.window).lengths
        own = SessionBatch.of(prefixes[share], lengths[share])
        if not self.negatives:
            return TrainingBatch(own, targets[share])
        clicked = prefixes.entries(int(lengths.sum()))[1]
        candidates = Candidates.draw(torch.cat([clicked, targets]), self.items, self.negatives, indices.rng)
        return TrainingBatch(own, targets[share], clicked, candidates)
