"""Which events a model has learned, so that it is never measured on them."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

MOST_KEYS = 1 << 16


@dataclass(frozen=True)
class Events:
    """A log's events, one entry each. Those of a ready-made test part are not among them."""

    keys: NDArray[np.uint64]
    """Pseudo-random, and the same for the same event in any export."""
    moments: NDArray[np.int64]
    """Nanoseconds if `timed`, and else rows of the file."""
    timed: bool
    held_out: NDArray[np.bool_]
    """Whether the event is in the test part."""
    digest: str
    """Of all that training would read, times included."""

    @property
    def latest(self) -> int:
        return int(self.moments.max())


@dataclass(frozen=True)
class Learned:
    until: int
    """The latest moment learned."""
    timed: bool
    keys: NDArray[np.uint64] = field(default_factory=lambda: np.zeros(0, np.uint64))
    """Ascending: all the keys learned if `complete`, and else the lowest, which are a random sample."""
    complete: bool = False

    @classmethod
    def of(cls, events: Events, *, with_test: bool) -> Self:
        """With times a sample of the keys is enough, since whatever is later than `until` is new."""
        rows = slice(None) if with_test else ~events.held_out
        keys, complete = events.keys[rows], not events.timed or len(events.keys[rows]) <= MOST_KEYS
        keys = np.unique(keys if complete else np.partition(keys, MOST_KEYS)[:MOST_KEYS])
        return cls(int(events.moments[rows].max()), events.timed, keys, complete)

    def holds(self, events: Events) -> NDArray[np.bool_]:
        """For each event, whether it has been learned. In doubt, it has."""
        assert events.timed == self.timed
        early = events.moments <= self.until
        if not len(self.keys):
            return early
        found = pd.Series(events.keys, copy=False).isin(self.keys).to_numpy()
        if self.complete:
            return found
        # The sample can only tell whether the period's events are these, or wholly others (another shop's).
        checked = early & (events.keys <= self.keys[-1])
        return early if found.any() or checked.sum() < 100 else found
