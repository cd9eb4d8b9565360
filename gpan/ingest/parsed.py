"""Events as compact columns, with an account of the rows that they came from."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pyarrow as pa

from gpan.ingest.ids import Ids
from gpan.ingest.table import Flags

LARGE = 20_000_000
BYTES_AN_EVENT = 48
"""At the peak, from parsing to a ready dataset."""


@dataclass
class Facts:
    """What became of the rows, as JSON for the cache. Counts add up, lists join, and a first row stays."""

    counts: Counter[str] = field(default_factory=Counter)
    """`rows`, `remarks`, and the rows dropped for each reason."""
    types: Counter[str] = field(default_factory=Counter)
    first: dict[str, str] = field(default_factory=dict)
    """By reason, or kind of doubt: the first such row, in words."""
    tables: list[dict[str, Any]] = field(default_factory=list)
    """Each has a `name` and a `header`; and the `labels` of its roles, or the `error` that says why not."""
    notes: list[list[str]] = field(default_factory=list)
    """Pairs of a topic and a value."""

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        whole = cls()
        for part in parts:
            whole.counts.update(part.counts)
            whole.types.update(part.types)
            whole.first = part.first | whole.first
            whole.tables += part.tables
        whole.notes = [list(note) for note in dict.fromkeys(tuple(n) for part in parts for n in part.notes)]
        return whole

    def noted(self, topic: str) -> list[str]:
        return [value for own, value in self.notes if own == topic]


@dataclass
class Parsed:
    columns: dict[str, Any]
    """By role: Ids, or an array of numbers."""
    facts: Facts

    def __getitem__(self, rows: Flags | slice) -> Self:
        return type(self)({role: column[rows] for role, column in self.columns.items()}, self.facts)

    @property
    def peak_bytes(self) -> int:
        ids = sum(column.values.nbytes for column in self.columns.values() if isinstance(column, Ids))
        return int(BYTES_AN_EVENT * self.facts.counts["rows"] + 2 * ids)

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        """End to end, with the roles that all have. It empties their columns, to free them one by one."""
        facts, filled = Facts.joined([part.facts for part in parts]), [p.columns for p in parts if p.columns]
        columns = {}
        for role in [role for role in (filled[0] if filled else ()) if all(role in own for own in filled)]:
            pieces = [own.pop(role) for own in filled]
            columns[role] = Ids.joined(pieces) if isinstance(pieces[0], Ids) else np.concatenate(pieces)
            del pieces
            if facts.counts["rows"] > LARGE:  # Arrow would keep what it has freed
                pa.default_memory_pool().release_unused()
        return cls(columns, facts)
