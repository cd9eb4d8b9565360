"""Users as queries: each is a history of items, looked up by id or given by the caller."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.dataset import NO_TIME, UNKNOWN, Queries
from gpan.core.sorting import among, occurrences

_MISSING = {"values": UNKNOWN, "time": NO_TIME, "type": UNKNOWN, "moment": UNKNOWN, "liked": True}


@dataclass(frozen=True)
class Histories(Queries):
    """Each query's items, oldest first. All of them are in the catalogue."""

    liked: Tensor
    """Beside `values`: false for an item that the user rated low."""
    user: Tensor
    """[queries]: the user's number, or UNKNOWN."""

    per_event = (*Queries.per_event, "liked")

    def __getitem__(self, index: slice | Tensor) -> Self:
        found = super().__getitem__(index)
        return self if found is self else replace(found, user=self.user[index])

    def events(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """`entries`, and for each whether it is liked."""
        query, position, back = (torch.from_numpy(own).to(self.values.device) for own in self.positions())
        return query, self.values.take(position).long(), back, self.liked.take(position)

    def of_users(self, users: Tensor) -> Self:
        """From the histories of all users in order, those of some. An UNKNOWN user's is empty."""
        asked = users.clamp(min=0)
        start, end = self.start.index_select(0, asked), self.end.index_select(0, asked)
        return replace(self, start=start, end=end.where(users != UNKNOWN, start), user=users)

    def followed_by(self, later: Queries) -> Self:
        """With each query's `later` events after its own."""
        if not len(later.values):
            return self
        row, position, _ = self.positions()
        later_row, later_position, _ = later.positions()
        order = torch.from_numpy(np.append(row, later_row).argsort(kind="stable"))
        columns: dict[str, Any] = {}
        for name, missing in _MISSING.items():
            own: Any = getattr(self, name)
            given: Any = getattr(later, name, None)
            if own is None and given is None:
                continue
            own = given.new_full(row.shape, missing) if own is None else own[position]
            given = own.new_full(later_row.shape, missing) if given is None else given[later_position]
            if name == "moment" and len(own):
                given = given.where(given == UNKNOWN, given + own.max() + 1)
            columns[name] = torch.cat([own, given])[order]
        lengths = self.lengths + later.lengths
        end = lengths.cumsum(0)
        return replace(self, start=end - lengths, end=end, **columns)

    def lacks(self, later: Queries, is_old: NDArray[np.bool_], *, repeats: bool) -> NDArray[np.bool_]:
        """For each of the `later` events, whether it adds to its query's history.

        With `repeats` all do, but for those that `is_old` flags and that the history has. Else an item counts
        once.
        """
        own, given = ((row << 32) + item for row, item, _ in (self.host_entries(), later.host_entries()))
        if not repeats:
            return np.asarray((occurrences(given) == 0) & ~np.isin(given, own))
        is_new = ~is_old
        is_new[is_old] = ~among(given[is_old], own)
        return is_new


def is_list(query: object) -> bool:
    """Whether a query is a list of items, and not a user's id."""
    return type(query) is list or (isinstance(query, Iterable) and not isinstance(query, str | bytes))
