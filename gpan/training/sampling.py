"""Chooses the items that all examples of one step of a sampled softmax are scored against."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpan.training.softmax import FAR_BELOW

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Sample:
    items: Integers
    """Distinct."""
    log_weights: NDArray[np.float64]
    """Added to each one's logit: the logarithm of how many items it stands for."""


Sampler = Callable[[Integers, np.random.Generator], Sample]
"""Takes the distinct items of a batch, ascending."""


class PopularitySampler:
    """Draws items in proportion to their count to a `power`, one from each of `draws` equal strata.

    An item that would be expected more than once is expected just once, and leaves its draws to the others.
    """

    def __init__(self, counts: Integers, draws: int, power: float) -> None:
        self.draws = min(draws, len(counts))
        mass = counts.clip(min=1).astype(float) ** power
        descending = -np.sort(-mass)
        # With the n most popular items certain, the others share the remaining draws at this rate.
        rates = (self.draws - np.arange(self.draws)) / descending[::-1].cumsum()[::-1][: self.draws]
        rate = rates[np.argmax(rates * descending[: self.draws] <= 1 + 1e-9)]
        self.expected = np.minimum(rate * mass, 1)
        self._edges = self.expected.cumsum()[:-1]

    def first_places(self) -> Integers:
        """[items]: in a row of `rows`, an item that is drawn first stands at this place, or at the next."""
        return np.append(0, self._edges).astype(np.int64).clip(max=self.draws - 1)

    def __call__(self, batch_items: Integers, rng: np.random.Generator) -> Sample:
        items, log_weights = (row[0] for row in self.rows(1, rng))
        return Sample(items[log_weights > FAR_BELOW], log_weights[log_weights > FAR_BELOW])

    def rows(self, count: int, rng: np.random.Generator) -> tuple[Integers, NDArray[np.float64]]:
        """[count, draws]: samples, each ascending. Of an item drawn twice, the first has the weight."""
        items = self._edges.searchsorted(
            np.arange(self.draws) + rng.random((count, self.draws)), side="right"
        )
        is_again, times = items[:, 1:] == items[:, :-1], np.ones(items.shape)
        times[:, :-1] += is_again
        log_weights = np.log(times / self.expected[items])
        log_weights[:, 1:][is_again] = FAR_BELOW
        return items, log_weights


@dataclass(frozen=True)
class UniformSampler:
    """Takes the batch's own items, then one draw from each of `draws` equal runs of the other items.

    Items are numbered in a random order, so a run is a random set.
    """

    catalogue: int
    draws: int

    def __call__(self, batch_items: Integers, rng: np.random.Generator) -> Sample:
        own, rest = len(batch_items), self.catalogue - len(batch_items)
        draws = min(rest, self.draws)
        edges = np.arange(draws + 1) * rest // max(1, draws)
        nth = edges[:-1] + (rng.random(own + draws)[own:] * np.diff(edges)).astype(np.int64)
        # The n-th item outside the batch lies past as many of its items as have at most n others before them.
        drawn = nth + np.searchsorted(batch_items - np.arange(own), nth, side="right")
        return Sample(
            np.concatenate([batch_items, drawn]), np.concatenate([np.zeros(own), np.log(np.diff(edges))])
        )
