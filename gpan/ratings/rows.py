"""Ratings as read, in the user's ids, and as models see them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.dataset import UNKNOWN, Ids, Split, Vocabulary, hash_ids, splitmix64
from gpan.core.event_table import EventTable
from gpan.events.moments import run_starts

DAY = 86_400 * 10**9


@dataclass(frozen=True)
class Ratings(Split):
    """Rating examples, sorted by user and then item. Outside training, either may be UNKNOWN."""

    user: Tensor
    item: Tensor
    rating: Tensor
    liked: Tensor
    day: Tensor
    """Days since 1970 (UTC), or all 0 where the data has no times."""
    origin: Tensor | None = None
    """[ratings, 3], outside training: each one's place, user and item as the source numbers them."""
    position: Tensor | None = None
    """In training: each one's place in the order that the log is split in."""
    time: Tensor | None = None
    """In training, where the data has times: nanoseconds."""

    numbered = ("user", "item")

    def __len__(self) -> int:
        return len(self.rating)

    def has_unseen_item(self, trained_items: int) -> Tensor:
        """For each example, whether training lacks its item, though an item table may list it."""
        return (self.item == UNKNOWN) | (self.item >= trained_items)

    def time_order(self) -> Tensor:
        return super().time_order() if self.position is None else self.position


@dataclass(frozen=True)
class Rows:
    """Ratings in the user's ids. `user` and `item` are positions in `user_ids` and `item_ids`."""

    user_ids: NDArray[np.object_]
    item_ids: NDArray[np.object_]
    user: NDArray[np.int32]
    item: NDArray[np.int32]
    rating: NDArray[np.float64]
    time: NDArray[np.int64] | None = None
    row: NDArray[np.int64] | None = None
    """In the file: what stands in for a missing time when retraining."""
    weight: NDArray[np.float32] | None = None
    """How much each event counts, if not all the same."""
    moment: NDArray[np.int32] | None = None
    """The same for the events that are a set, which stand together."""
    type: NDArray[np.int32] | None = None
    type_ids: tuple[str, ...] = ()

    @classmethod
    def of(cls, table: pd.DataFrame) -> Self:
        """From the columns user and item (text), rating and, if there is one, time (nanoseconds)."""
        user, item = pd.Categorical(table["user"]), pd.Categorical(table["item"])
        return cls(
            user.categories.to_numpy(object),
            item.categories.to_numpy(object),
            user.codes.astype(np.int32),
            item.codes.astype(np.int32),
            table["rating"].to_numpy(np.float64),
            table["time"].to_numpy(np.int64) if "time" in table else None,
        )

    def __len__(self) -> int:
        return len(self.rating)

    def __getitem__(self, index: slice | NDArray[np.int64] | NDArray[np.bool_]) -> Self:
        return replace(self, **{name: column[index] for name, column in self._columns().items()})

    def joined(self, more: Self) -> Self:
        """With more rows of the same file."""
        assert more.user_ids is self.user_ids
        others = more._columns()
        both: dict[str, Any] = {
            name: np.concatenate([c, others[name]]) for name, c in self._columns().items()
        }
        return replace(self, **both)

    def _columns(self) -> dict[str, Any]:
        return {name: c for name, c in vars(self).items() if c is not None and not name.endswith("_ids")}

    def pairs(self) -> NDArray[np.uint64]:
        """A hash of each rating's (user, item) ids. It is the only source of randomness in a split."""
        return splitmix64(splitmix64(hash_ids(self.user_ids))[self.user] ^ hash_ids(self.item_ids)[self.item])

    def latest(self) -> Self:
        """Each pair's latest rating (of equal times, the later row), in the order of `pairs`."""
        rows = self if self.time is None else self[np.argsort(self.time, kind="stable")]
        pair = rows.user.astype(np.int64) * len(self.item_ids) + rows.item
        rows = rows[~pd.Index(pair).duplicated(keep="last")]
        return rows[np.argsort(rows.pairs())]

    @property
    def timestamps(self) -> NDArray[np.int64]:
        """Each rating's time, or else its row."""
        if self.time is not None:
            return self.time
        return np.arange(len(self)) if self.row is None else self.row

    def details(self) -> list[Any]:
        """The types and moments, as a fingerprint takes them."""
        types = None if self.type is None else (hash_ids(np.array(self.type_ids, object)), self.type)
        return [types, None if self.moment is None else run_starts(self.moment)]

    def table(self) -> EventTable:
        columns = {"user": self.user, "time": self.time, "type": self.type, "moment": self.moment}
        present = {role: column for role, column in columns.items() if column is not None}
        return EventTable("", present, pd.RangeIndex(0), self.item_ids, type_names=self.type_ids)

    def moment_starts(self) -> NDArray[np.int64]:
        """The first row of each moment. Without moments, that is every row."""
        return np.arange(len(self)) if self.moment is None else np.flatnonzero(run_starts(self.moment))

    def whole_moments(self, count: int) -> int:
        """The most rows, up to `count`, that can be taken from the start without cutting a moment."""
        if self.moment is None:
            return count
        starts = np.append(self.moment_starts(), len(self))
        return int(starts[np.searchsorted(starts, count, side="right") - 1])

    def by_position_in_history(self) -> NDArray[np.int64]:
        """For rows in order of time, the order with every user's first rating first and their latest last.

        A user's n ratings stand at even steps of 1 / n from a random start, so any share taken from the end
        is about that share of every user's ratings.
        """
        place, count = pd.Series(self.user).groupby(self.user).cumcount().to_numpy(), np.bincount(self.user)
        start = splitmix64(hash_ids(self.user_ids)) / 2.0**64
        return np.argsort((place + start[self.user]) / count[self.user] * (place > 0), kind="stable")

    def thinned(self, share: float) -> Self:
        """Without `share` of the ratings. What a smaller share removes, a larger one removes too."""
        if not share:
            return self
        return self[np.sort(np.argsort(splitmix64(self.pairs()))[round(share * len(self)) :])]

    def vocabularies(self) -> dict[str, Vocabulary]:
        sides = {"users": (self.user_ids, self.user), "items": (self.item_ids, self.item)}
        return {
            name: Vocabulary.shuffled(ids[np.bincount(used, minlength=len(ids)) > 0])
            for name, (ids, used) in sides.items()
        }

    def examples(self, known: Mapping[str, Vocabulary], liked: float, *, only_known: bool = False) -> Ratings:
        """These ratings as tensors, numbered by the `known` vocabularies. `liked` is the threshold."""
        user = known["users"].encode(self.user_ids)[self.user]
        item = known["items"].encode(self.item_ids)[self.item]
        order = np.argsort(user * (len(known["items"]) + 1) + item, kind="stable")
        if only_known:
            order = order[((user != UNKNOWN) & (item != UNKNOWN))[order]]
        day = np.zeros(len(self)) if self.time is None else self.time // DAY
        columns = user, item, self.rating.astype(np.float32), self.rating >= liked, day.astype(np.int32)
        origin = (
            None
            if only_known
            else torch.from_numpy(np.stack([order, self.user[order], self.item[order]], axis=1))
        )
        user_of, item_of, rating, likes, days = (torch.from_numpy(column[order]) for column in columns)
        position = torch.from_numpy(order) if only_known else None
        time = torch.from_numpy(self.time[order]) if only_known and self.time is not None else None
        return Ratings(user_of, item_of, rating, likes, days, origin, position, time)


def with_listed(seen: Mapping[str, Vocabulary], listed: Ids) -> dict[str, Vocabulary]:
    """The vocabularies of training, with the items that only a table lists after the others."""
    return {**seen, "items": seen["items"].followed_by(listed)}
