"""The latest events of each session and user, in a store that is added to and never changed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gpan.core.sorting import ranges

MAX_EVENTS = 1_000_000
"""An event is dropped once this many later ones have arrived. So an idle session or user expires."""
KEPT = 200
"""The latest events of one session or user that are kept."""
RUN_RATIO = 4
"""Each run is at least this many times as long as the next."""


@dataclass(frozen=True)
class Rows:
    """Columns of equal length, by name."""

    columns: dict[str, NDArray[Any]]

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """End to end, with the columns of the first."""
        return cls({name: np.concatenate([part[name] for part in parts]) for name in parts[0].columns})

    def __len__(self) -> int:
        return len(self.columns["item"])

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self.columns[name]

    def take(self, rows: NDArray[Any] | slice) -> Self:
        return type(self)({name: column[rows] for name, column in self.columns.items()})

    def sorted_by(self, *names: str) -> Self:
        """Equal rows keep their order."""
        return self.take(np.lexsort([self[name] for name in reversed(names)]))

    def with_columns(self, **columns: NDArray[Any]) -> Self:
        return type(self)(self.columns | columns)


@dataclass(frozen=True)
class RecentEvents:
    """Rows by their column `key`, as in a log-structured merge tree.

    New rows form a sorted run, and runs of similar length are merged. So adding costs what is added, times a
    logarithm, and an older store keeps its own runs. The column `number` counts the events as they arrive.
    """

    runs: tuple[Rows, ...]
    """Oldest first. Each is in order of key, and then of arrival."""
    arrived: int = 0

    def add(self, rows: Rows, arrived: int) -> Self:
        """With these rows, which are in order of key and arrival, and `arrived` more events to its count."""
        added = replace(self, arrived=self.arrived + arrived)
        runs = list(self.runs)
        rows = Rows({name: rows[name] for name in runs[0].columns})
        while runs and len(runs[-1]) < RUN_RATIO * len(rows) + 1000:
            rows = added._latest(Rows.joined([runs.pop(), rows]), "key")
        return replace(added, runs=(*runs, rows))

    def find(self, keys: NDArray[np.uint64]) -> Rows:
        """The rows of each of the `keys` in order of arrival, with that key's place as the column `row`."""
        parts: list[Rows] = []
        for run in self.runs:
            end = run["key"].searchsorted(keys, "right")
            lengths = np.minimum(end - run["key"].searchsorted(keys), KEPT)
            if lengths.any() or not parts:
                found = run.take(ranges(end - lengths, lengths))
                parts.append(found.with_columns(row=np.arange(len(keys)).repeat(lengths)))
        return self._latest(Rows.joined(parts), "row")

    def holds(self, keys: NDArray[np.uint64]) -> NDArray[np.bool_]:
        """For each of the `keys`, whether `find` has a row."""
        found = np.zeros(len(keys), bool)
        for run in filter(None, self.runs):
            last = run["key"].searchsorted(keys, "right") - 1
            found |= (run["key"][last] == keys) & (run["number"][last] >= self.arrived - MAX_EVENTS)
        return found

    def _latest(self, rows: Rows, group: str) -> Rows:
        """In order of the column `group`, without the rows that have expired."""
        order = rows[group].argsort(kind="stable")
        groups = rows[group][order]
        kept = rows["number"][order] >= self.arrived - MAX_EVENTS
        kept[:-KEPT] &= groups[:-KEPT] != groups[KEPT:]
        return rows.take(order[kept])
