"""A log's rows as the cleaning rules read them, and what a rule finds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

SECOND = 10**9
MINUTE, DAY = 60 * SECOND, 86_400 * SECOND
NAMED = 3
"""How many ids or values a note names."""


@dataclass(frozen=True)
class EventTable:
    name: str
    rows: pd.DataFrame
    """First `session` or `user`, as numbers; a categorical `item`; perhaps time, order, type and rating."""
    owner_ids: "pd.Index[str]"
    """What the first column's numbers stand for."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def owner_role(self) -> str:
        return str(self.rows.columns[0])

    @property
    def owners(self) -> NDArray[Any]:
        return self.rows[self.owner_role].to_numpy()

    @property
    def items(self) -> NDArray[Any]:
        return self.rows["item"].cat.codes.to_numpy()

    @property
    def times(self) -> NDArray[np.int64] | None:
        return self.rows["time"].to_numpy() if "time" in self.rows else None

    def without(self, dropped: NDArray[np.bool_]) -> Self:
        return replace(self, rows=self.rows[~dropped].reset_index(drop=True))

    def owner_name(self, owner: int) -> str:
        return f"{self.owner_role} {self.owner_ids[owner][:60]!r}"

    def first_of(self, rows: NDArray[np.bool_]) -> str:
        """The first of these rows, in words that let the user find it."""
        row = int(rows.argmax())
        when = "" if self.times is None else f" at {moment(self.times[row])}"
        return f"{self.owner_name(self.owners[row])}, item {self.rows['item'].iloc[row][:60]!r}{when}"


@dataclass(frozen=True)
class Finding:
    rows: NDArray[np.bool_]
    """Those to drop."""
    note: str
    """Which they are, and the setting that keeps them."""


def moment(nanoseconds: int) -> str:
    return f"{pd.Timestamp(nanoseconds):%Y-%m-%d %H:%M:%S}"


def listed(names: Sequence[str], count: int) -> str:
    """The first few of `count` things."""
    return ", ".join(names[:NAMED]) + f" and {count - NAMED:,} more" * (count > NAMED)


def is_coarse(times: NDArray[np.int64]) -> bool:
    """Whether the times are rounded to minutes, or further."""
    return not (times[:1000] % MINUTE).any() and not (times % MINUTE).any()
