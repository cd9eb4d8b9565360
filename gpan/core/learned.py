"""Which events a model has learned, so that it is never measured on them."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

MOST_KEYS = 1 << 18
NEVER = int(np.iinfo(np.int64).min)
WIDEST_ZONE = 14 * 3600 * 10**9
FEWEST_TO_JUDGE = 200


@dataclass(frozen=True)
class EventKeys:
    """A log's events, one entry each. Those of a ready-made test part are not among them."""

    keys: NDArray[np.uint64]
    """Pseudo-random, and the same for the same event in the next export."""
    moments: NDArray[np.int64]
    """Nanoseconds if `timed`, and else rows of the file."""
    timed: bool
    held_out: NDArray[np.bool_]
    """Whether the event is in the test part."""
    digest: str
    """Of all that training would read, times included."""
    keys_hold_times: bool = False
    """Then a key is lost when an export spells its time otherwise; else it lasts as long as the ids do."""
    neighbours: NDArray[np.uint64] | None = None
    """[2, events], for keys that rest on session ids: keys from the items of the sessions around."""

    @property
    def latest(self) -> int:
        return int(self.moments.max())


@dataclass(frozen=True)
class LearnedEvents:
    until: int
    """The latest moment learned."""
    timed: bool
    keys: NDArray[np.uint64] = field(default_factory=lambda: np.zeros(0, np.uint64))
    """Those of the learned events that are later than `horizon`."""
    horizon: int = NEVER
    """Every event up to this moment counts as learned."""

    @classmethod
    def of(cls, events: EventKeys, *, with_test: bool, and_all_earlier: bool = False) -> Self:
        """`and_all_earlier` is for a model that started from another, which may know any earlier event."""
        rows = np.ones(len(events.keys), bool) if with_test else ~events.held_out
        moments = events.moments[rows]
        horizon = int(moments.min()) - 1 if and_all_earlier and events.timed else NEVER
        if events.keys_hold_times and len(moments) > MOST_KEYS:
            horizon = int(np.partition(moments, -MOST_KEYS - 1)[-MOST_KEYS - 1])
        rows &= events.moments > horizon
        keys = [events.keys[rows], *([] if events.neighbours is None else events.neighbours[:, rows])]
        return cls(int(moments.max()), events.timed, np.unique(np.concatenate(keys)), horizon)

    def holds(self, events: EventKeys, *, vouched_for: bool = False) -> NDArray[np.bool_]:
        """For each event, whether it has been learned.

        An export may come again with other session numbers, or with its times rounded or in another zone.
        Its keys then say that all is new, which is believed only of events that the user has `vouched_for`.
        """
        assert events.timed == self.timed
        found = self._has(events.keys) | (events.moments <= self.horizon)
        if events.neighbours is not None:
            familiar = self._has(events.neighbours[0]) | self._has(events.neighbours[1])
            return familiar if 4 * (found & familiar).sum() < familiar.sum() else found
        inside = (events.moments > self.horizon) & (events.moments < self.until)
        if not events.keys_hold_times or vouched_for or inside.sum() < min(FEWEST_TO_JUDGE, len(inside) / 2):
            return found
        share = found[inside].mean()  # rounding loses most keys, and another zone loses all
        return found if share > 0.6 else events.moments <= self.until + WIDEST_ZONE * (share < 0.05)

    def _has(self, keys: NDArray[np.uint64]) -> NDArray[np.bool_]:
        return pd.Series(keys, copy=False).isin(self.keys).to_numpy()
