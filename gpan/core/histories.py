"""Users as queries: each is a history of items, looked up by id or given by the caller."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from gpan.core.dataset import NO_TIME, UNKNOWN, Queries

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
        return replace(self, start=self.start[index], end=self.end[index], user=self.user[index])

    def events(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """`entries`, and for each whether it is liked."""
        query, item, back = self.entries()
        return query, item, back, self.liked[self.end[query] - 1 - back]

    def of_users(self, users: Tensor) -> Self:
        """From the histories of all users in order, those of some. An UNKNOWN user's is empty."""
        found = self[users.clamp(min=0)]
        return replace(found, end=found.end.where(users != UNKNOWN, found.start), user=users)

    def with_lists(self, lists: Queries) -> Self:
        """With each query's list in place of its history, where that list is not empty."""
        if not len(lists.values):
            return self
        stored = torch.from_numpy(self.positions()[1])
        columns: dict[str, Any] = {}
        for name, missing in _MISSING.items():
            own, given = getattr(self, name), getattr(lists, name, None)
            if own is not None:
                given = own.new_full(lists.values.shape, missing) if given is None else given
                columns[name] = torch.cat([own[stored], given])
            elif given is not None:
                columns[name] = torch.cat([given.new_full(stored.shape, missing), given])
        listed = lists.lengths > 0
        end = torch.where(listed, len(stored) + lists.end, self.lengths.cumsum(0))
        return replace(self, start=end - torch.where(listed, lists.lengths, self.lengths), end=end, **columns)


def is_list(query: object) -> bool:
    """Whether a query is a list of items, and not a user's id."""
    return isinstance(query, Iterable) and not isinstance(query, str | bytes)
