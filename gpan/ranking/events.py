"""Sessions or histories as flat NumPy columns, which the counts and the signals read."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.dataset import NO_TIME, UNKNOWN, Queries

Integers = NDArray[np.int64]
Floats = NDArray[np.float32]
Flags = NDArray[np.bool_]
ITEM_BITS = 0xFFFFFFFF
"""A (query, item) pair has the key `(query << 32) + item`, which sorts as the pair does."""


def log1p(values: NDArray[Any]) -> NDArray[Any]:
    """Faster than NumPy's own, which only AVX-512 vectorises. No signal needs its last digits."""
    return np.asarray(np.log(1 + values))


@dataclass(frozen=True)
class FlatEvents:
    """The events of some queries, end to end and each query's oldest first. Columns are [events]."""

    start: Integers
    """[queries + 1]: query q's events are `start[q]:start[q + 1]`."""
    row: Integers
    """The event's query."""
    item: Integers
    back: Integers
    """How many events follow it in its query."""
    liked: Flags
    seconds: NDArray[np.float64] | None
    """Unix time, or NaN."""
    type: NDArray[Any] | None
    moment: NDArray[Any] | None

    @classmethod
    def of(cls, queries: Queries) -> Self:
        row, position, back = queries.positions()

        def column(values: Tensor | None) -> Any:
            return None if values is None else values.cpu().numpy()[position]

        time = column(queries.time)
        liked = column(getattr(queries, "liked", None))
        return cls(
            start=row.searchsorted(np.arange(len(queries) + 1)),
            row=row,
            item=column(queries.values).astype(np.int64),
            back=back,
            liked=np.ones(len(row), bool) if liked is None else liked,
            seconds=None if time is None else np.where(time == NO_TIME, np.nan, time / 1e9),
            type=column(queries.type),
            moment=column(queries.moment),
        )

    @property
    def queries(self) -> int:
        return len(self.start) - 1

    @cached_property
    def lengths(self) -> Integers:
        """[queries]"""
        return self.start[1:] - self.start[:-1]

    @cached_property
    def steps_back(self) -> Integers:
        """As `back`, where the events of one moment, such as an order's lines, are one step."""
        if self.moment is None:
            return self.back
        steps = np.ones(len(self.row), np.int64)
        steps[1:] = (self.moment[1:] != self.moment[:-1]) | (self.moment[1:] == UNKNOWN)
        steps = steps.cumsum()
        return np.asarray(steps[np.arange(len(steps)) + self.back] - steps)

    def total(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """[events] -> [queries]: each query's sum."""
        return np.asarray(np.bincount(self.row, values, self.queries), np.float64)

    def shares(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """[events] -> [events], adding up to 1 in each query that has any."""
        return np.asarray(values / np.maximum(self.total(values), 1e-9)[self.row])

    def last(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """[events] -> [queries]: the value of each query's last event, or 0."""
        return self.total(values * (self.back == 0))
