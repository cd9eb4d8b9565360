"""Which events a model has learned, so that it is never measured on them."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpan.core.dataset import hash_ids, splitmix64

MAX_KEYS = 1 << 18
NEVER = int(np.iinfo(np.int64).min)
MAX_UTC_OFFSET = 14 * 3600 * 10**9
MIN_OVERLAP_EVENTS = 200


@dataclass(frozen=True)
class EventKeys:
    """A log's events, one entry each. Those of a ready-made test split are not among them."""

    keys: NDArray[np.uint64]
    """Pseudo-random, and the same for the same event in the next export."""
    timestamps: NDArray[np.int64]
    """Nanoseconds if `timed`, and else rows of the file."""
    timed: bool
    held_out: NDArray[np.bool_]
    """Whether the event is in the test split."""
    digest: str
    """A hash of all that training would read, times included."""
    keys_hold_times: bool = False
    """Whether keys depend on times, and so change when an export rounds or shifts them."""
    neighbours: NDArray[np.uint64] | None = None
    """[2, events], for keys that rest on session ids: keys from the items of the sessions around."""

    @property
    def latest(self) -> int:
        return int(self.timestamps.max())


@dataclass(frozen=True)
class LearnedEvents:
    """The set of events that a model was trained on: their keys, and a time up to which all count."""

    until: int
    """The latest timestamp learned."""
    timed: bool
    keys: NDArray[np.uint64] = field(default_factory=lambda: np.zeros(0, np.uint64))
    """Those of the learned events that are later than `horizon`."""
    horizon: int = NEVER
    """Every event up to this timestamp counts as learned."""
    older_rules: bool = False
    """Whether the events were cleaned and ordered by other rules than today's, which may change some keys."""

    @classmethod
    def of(cls, events: EventKeys, *, with_test: bool, and_all_earlier: bool = False) -> Self:
        """`and_all_earlier` is for a model that started from another, which may know any earlier event."""
        rows = np.ones(len(events.keys), bool) if with_test else ~events.held_out
        timestamps = events.timestamps[rows]
        horizon = int(timestamps.min()) - 1 if and_all_earlier and events.timed else NEVER
        if events.keys_hold_times and len(timestamps) > MAX_KEYS:
            horizon = int(np.partition(timestamps, -MAX_KEYS - 1)[-MAX_KEYS - 1])
        rows &= events.timestamps > horizon
        keys = [events.keys[rows], *([] if events.neighbours is None else events.neighbours[:, rows])]
        return cls(int(timestamps.max()), events.timed, np.unique(np.concatenate(keys)), horizon)

    def contains(self, events: EventKeys, *, assume_same_keys: bool = False) -> NDArray[np.bool_]:
        """For each event, whether it has been learned.

        An export may come again with other session numbers, or with its times rounded or in another zone.
        Its keys then all look new, so a fallback matching is used, unless `assume_same_keys`.
        """
        assert events.timed == self.timed
        found = self._contains(events.keys) | (events.timestamps <= self.horizon)
        if events.neighbours is not None:
            by_items = self._contains(events.neighbours[0]) | self._contains(events.neighbours[1])
            return by_items if 4 * (found & by_items).sum() < by_items.sum() else found
        if not events.keys_hold_times:
            return found
        overlap = (events.timestamps > self.horizon) & (events.timestamps < self.until)
        known = found | (self.older_rules & (events.timestamps <= self.until))
        if assume_same_keys or overlap.sum() < min(MIN_OVERLAP_EVENTS, len(overlap) / 2):
            return known
        share = found[overlap].mean()  # rounding loses most keys, and another zone loses all
        return known if share > 0.6 else events.timestamps <= self.until + MAX_UTC_OFFSET * (share < 0.05)

    def without_user(self, user: str, items: NDArray[np.object_]) -> Self:
        """Without the keys of that user's events on these items, from which their id would tell the history.

        Such a key is the pair's hash XOR the `splitmix64` of a second or a count, or else that hash alone.
        """
        keep = np.ones(len(self.keys), bool)
        for pair in splitmix64(splitmix64(hash_ids(np.array([user], object))) ^ hash_ids(items)):
            keep &= np.abs(_invert_splitmix64(self.keys ^ pair).view(np.int64)) >= 2**32
        return replace(self, keys=self.keys[keep])

    def new_among(self, events: EventKeys) -> NDArray[np.bool_]:
        """The unlearned events from the end of the learned ones on, or if there are none, all unlearned ones.

        An earlier one has come late, or was dropped when the model read its log, as repeats may be.
        Without times, a row's place tells that only in a file that has grown at its end.
        """
        unlearned = ~self.contains(events)
        later = unlearned & (events.timestamps >= self.until)
        in_order = events.timed or events.timestamps[~unlearned].max(initial=NEVER) == self.until
        return later if in_order and later.any() else unlearned

    def _contains(self, keys: NDArray[np.uint64]) -> NDArray[np.bool_]:
        return pd.Series(keys, copy=False).isin(self.keys).to_numpy()


def _invert_splitmix64(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Its three shifts and two multiplications undone, last first."""
    numbers = (numbers ^ (numbers >> 31) ^ (numbers >> 62)) * np.uint64(pow(0x94D049BB133111EB, -1, 2**64))
    numbers = (numbers ^ (numbers >> 27) ^ (numbers >> 54)) * np.uint64(pow(0xBF58476D1CE4E5B9, -1, 2**64))
    return np.asarray(numbers ^ (numbers >> 30) ^ (numbers >> 60), np.uint64)
