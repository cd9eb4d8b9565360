"""Users' events as models see them, and the `data.*` settings of the task `topn`."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from gpan.core.config import setting
from gpan.core.dataset import Split
from gpan.core.histories import Histories
from gpan.events.cleaning.config import AUTO, DROP, KEEP
from gpan.tasks.scale import UserDataConfig


@dataclass(frozen=True)
class ListDataConfig(UserDataConfig):
    """Adds how the events are split, and whether a user's return to an item is an event."""

    split: str = setting(AUTO, choices=(AUTO, "time", "user", "last", "random"))
    repeats: str = setting(AUTO, choices=(AUTO, KEEP, DROP))
    event_types: str = setting("")
    event_weights: str = setting("")
    goal: str = setting("")


TREND_SPAN = 0.1
"""The share of a log over which an event's weight in what is popular lately falls by a factor of e."""
_COLUMNS = ("user", "item", "liked", "position", "weight", "time", "type", "moment", "goal")


@dataclass(frozen=True)
class Interactions(Split):
    """Events, each tensor [events]. In training they are sorted by user, and each user's oldest first.

    Elsewhere they are in the source's order, a user may be UNKNOWN, and unknown items have negative numbers.
    """

    user: Tensor
    item: Tensor
    liked: Tensor
    position: Tensor
    """In the order that the log is split in, where later events are held out first."""
    by_time: bool
    """Whether that is the order of time."""
    unit: Tensor | None = None
    """Outside training: the user's number in the source, whatever the vocabulary."""
    earlier: Histories | None = None
    """Outside training: for each event, its user's history. None stands for the one that a model stored."""
    weight: Tensor | None = None
    """How much each event counts (`data.event_weights`), if not 1."""
    time: Tensor | None = None
    type: Tensor | None = None
    moment: Tensor | None = None
    """In training, these three are as `Queries` has them."""
    goal: Tensor | None = None
    """In training, with `data.goal`: whether the event has that type."""

    numbered = ("user", "item", "earlier")

    def __len__(self) -> int:
        return len(self.item)

    def time_order(self) -> Tensor:
        return self.position

    def __getitem__(self, index: Tensor) -> Self:
        """Some events of a training split."""
        columns = {name: getattr(self, name) for name in _COLUMNS}
        return replace(self, **{name: own[index] for name, own in columns.items() if own is not None})

    def histories(self, users: int) -> Histories:
        """A training split as the history of each of its `users`."""
        edges = F.pad(self.user.bincount(minlength=users).cumsum(0), (1, 0))
        everyone = torch.arange(users, device=edges.device)
        histories = Histories(self.item, edges[:-1], edges[1:], self.liked, everyone)
        return replace(histories, time=self.time, type=self.type, moment=self.moment)

    def likes(self, items: int, span: float = 0.0) -> Tensor:
        """[items]: the liked events of each. With a `span` and an order of time, recent ones weigh more."""
        weight = self.liked.double() if self.weight is None else self.liked * self.weight.double()
        if span and self.by_time and len(self):
            weight = weight * ((self.position - self.position.max()) / (span * len(self))).exp()
        return weight.new_zeros(items).index_add_(0, self.item, weight).float()
