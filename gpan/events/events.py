"""Events as columns, from the reader to a query; and what a cleaning rule finds in them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from gpan.core.dataset import hash_ids, splitmix64
from gpan.core.sorting import CHUNK_SIZE, counts_of, is_sorted, stable_order

SECOND = 10**9
MINUTE, DAY = 60 * SECOND, 86_400 * SECOND
NAMED = 3
"""How many ids or values a note names."""


@dataclass
class Events:
    """Events as columns. Cleaning changes them in place, since a large log has no room for a copy."""

    name: str
    columns: dict[str, NDArray[Any]]
    """First the owner, which is `session` or `user`, and then `item`, as numbers. Any of these may follow:

    - `user` or `session`, whichever is not the owner; `type`; `rating`; and `weight`, which is else 1.
    - `time` in nanoseconds; `order`, for equal times; and `row`, the place in a file without times.
    - `moment`, equal for the neighbours that are one set.
    - `example`, whether the event is measured; and `visit`, the one that a ready-made example was cut from.
    """
    owner_ids: "pd.Index[Any]"
    """What the first column's numbers stand for: text, integers that spell the same, or uint64 hashes."""
    item_ids: NDArray[np.object_]
    other_ids: "pd.Index[Any] | None" = None
    """As `owner_ids`, for a `user` beside a session or a `session` beside a user. -1 is a row with none."""
    type_names: tuple[str, ...] = ()
    """What the numbers of `type` stand for, in lower case."""
    is_basket: bool = False
    """Whether `session` is an order or a basket, whose lines are a set, and not a visit."""
    extra_roles: tuple[str, ...] = ()
    """The columns that the task could do without. They do not tell a row from its duplicate."""
    mostly_sets: bool = False
    """Whether most events share their `moment` with the one before, as the lines of orders do."""

    @classmethod
    def of(
        cls, owner_ids: Sequence[Any] | NDArray[Any], item_ids: NDArray[np.object_], **columns: Any
    ) -> Self:
        """From `columns`, the owner first, and the texts that the owners' and items' numbers stand for."""
        return cls("", columns, pd.Index(owner_ids, dtype=object), item_ids)

    def __len__(self) -> int:
        return len(self.owners)

    @property
    def owner_role(self) -> str:
        return next(iter(self.columns))

    @property
    def other_role(self) -> str:
        return "user" if self.owner_role == "session" else "session"

    @property
    def owners(self) -> NDArray[Any]:
        return self.columns[self.owner_role]

    @property
    def items(self) -> NDArray[Any]:
        return self.columns["item"]

    @property
    def times(self) -> NDArray[np.int64] | None:
        return self.columns.get("time")

    @property
    def timestamps(self) -> NDArray[np.int64]:
        """Each event's time, or else its row."""
        found = self.columns.get("time", self.columns.get("row"))
        return np.arange(len(self)) if found is None else found

    @property
    def ratings(self) -> NDArray[np.float64]:
        """Without a rating column, each event has the rating 1."""
        return self.columns.get("rating", np.broadcast_to(1.0, len(self)))

    @property
    def user_hashes(self) -> NDArray[np.uint64]:
        """A hash of each user's id, and then 0, which the number -1 finds."""
        ids = self.owner_ids if self.other_ids is None or self.owner_role == "user" else self.other_ids
        return np.append(hashes_of(ids), np.uint64(0))

    def __getitem__(self, rows: slice | NDArray[Any]) -> Self:
        return replace(self, columns={role: column[rows] for role, column in self.columns.items()})

    def without(self, *indices: NDArray[np.int64]) -> Self:
        if not any(map(len, indices)):
            return self
        keep = np.ones(len(self), bool)
        keep[np.concatenate(indices)] = False
        return self[keep]

    def with_columns(self, **columns: NDArray[Any]) -> Self:
        return replace(self, columns=self.columns | columns)

    def distinct_items(self) -> NDArray[np.object_]:
        """The ids of the items that have an event."""
        return self.item_ids[counts_of(self.items, len(self.item_ids)) > 0]

    def distinct_owners(self) -> NDArray[np.object_]:
        return self.owner_texts(counts_of(self.owners, len(self.owner_ids)) > 0)

    def type_counts(self) -> dict[str, int]:
        """The events of each type that has any."""
        counts = counts_of(self.columns["type"], len(self.type_names)).tolist()
        return {name: count for name, count in zip(self.type_names, counts, strict=True) if count}

    def pairs(self) -> NDArray[np.uint64]:
        """A hash of each event's (owner, item) ids. It is the only source of randomness in a split."""
        owners = splitmix64(hashes_of(self.owner_ids))[self.owners]
        return splitmix64(owners ^ hash_ids(self.item_ids)[self.items])

    @property
    def key_columns(self) -> dict[str, NDArray[Any]]:
        return {role: column for role, column in self.columns.items() if role not in self.extra_roles}

    def keep(self, rows: NDArray[Any]) -> None:
        for role in self.columns:
            self.columns[role] = self.columns[role][rows]

    def sort_by_time(self) -> None:
        """Equal times go by `order`, and then stay as they are."""
        if "time" in self.columns and "order" in self.columns:
            self.keep(np.argsort(self.columns["order"], kind="stable"))
        if "time" in self.columns and not is_sorted(self.columns["time"]):
            self.keep(stable_order(self.columns["time"]))

    def owner_texts(self, owners: NDArray[Any] | slice = slice(None)) -> NDArray[np.object_]:
        return _texts(self.owner_ids[owners])

    def owner_name(self, owner: int) -> str:
        return f"{self.owner_role} {str(self.owner_ids[owner])[:60]!r}"

    def first_of(self, rows: NDArray[np.bool_]) -> str:
        """The first of these rows, in words that let the user find it."""
        row = int(rows.argmax())
        when = "" if self.times is None else f" at {format_time(self.times[row])}"
        return f"{self.owner_name(self.owners[row])}, item {self.item_ids[self.items[row]][:60]!r}{when}"


@dataclass(frozen=True)
class Finding:
    """The result of a cleaning rule."""

    rows: NDArray[np.bool_]
    """The rows to drop."""
    note: str
    """Which they are, and the setting that keeps them."""


def hashes_of(ids: "pd.Index[Any]") -> NDArray[np.uint64]:
    """A hash of each id's text, which is never held for all. Unsigned ids are such hashes already."""
    if ids.dtype == np.uint64:
        return ids.to_numpy()
    chunks = (ids[first : first + CHUNK_SIZE] for first in range(0, len(ids), CHUNK_SIZE))
    return np.concatenate([hash_ids(_texts(chunk)) for chunk in chunks])


def _texts(ids: "pd.Index[Any]") -> NDArray[np.object_]:
    if ids.dtype == np.int64:  # Arrow spells them several times as fast as pandas
        return np.asarray(pa.array(ids.to_numpy()).cast(pa.string()))
    return ids.to_numpy() if ids.dtype == object else ids.astype("str").to_numpy(object, na_value="")


def format_time(nanoseconds: int) -> str:
    """Format a timestamp for a message."""
    return f"{pd.Timestamp(nanoseconds):%Y-%m-%d %H:%M:%S}"


def listed(names: Sequence[str], count: int) -> str:
    """Join the first few of `count` names for a message, and say how many are left out."""
    return ", ".join(names[:NAMED]) + f" and {count - NAMED:,} more" * (count > NAMED)


def is_coarse(times: NDArray[np.int64]) -> bool:
    """Whether the times are rounded to minutes, or further."""
    return not (times[:1000] % MINUTE).any() and not (times % MINUTE).any()


Rule = Callable[[Events, Any], Finding | None]
