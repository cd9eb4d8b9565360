"""Click sessions, and the examples that are cut from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.caps import cap, last_of_each
from gpan.core.dataset import Queries, Split, Vocabulary, fingerprint, hash_ids, splitmix64
from gpan.core.event_table import EventTable
from gpan.core.learned import EventKeys
from gpan.core.sorting import counts_of, map_chunks, stable_order
from gpan.events.encoding import details, earlier_events

NEIGHBOUR_SESSIONS = 6
"""Consecutive sessions hashed into one key: enough that equal items imply the same sessions."""
_PER_SESSION, _PER_CLICK = (
    ("lengths", "origin", "owners"),
    ("clicks", "is_target", "timestamps", "weights", "table"),
)


@dataclass(frozen=True)
class Examples(Split):
    """Prefixes of sessions, and the click after each. Unknown items are numbered past the catalogue."""

    prefixes: Queries
    targets: Tensor
    repeated: Tensor
    """Whether the target is in its prefix."""
    session: Tensor
    weight: Tensor | None = None
    """How much each example counts (`data.event_weights`), if not 1."""

    numbered = ("prefixes", "targets")

    def __len__(self) -> int:
        return len(self.targets)

    def weights(self, examples: Tensor) -> Tensor | None:
        return None if self.weight is None else self.weight[examples]

    def unrankable(self, catalogue: int, repeats_unknown: bool) -> Tensor:
        """For each example, whether a model has no way to recommend its target."""
        return (self.targets >= catalogue) & ~(self.repeated & repeats_unknown)

    def whole(self) -> Queries:
        """A training split's sessions, oldest first, each with its last click."""
        last = self.prefixes[self.session.unique_consecutive(return_counts=True)[1].cumsum(0) - 1]
        return replace(last, end=last.end + 1)


@dataclass(frozen=True)
class Sessions:
    """Sessions end to end, oldest first. A click is its item's position in `ids`."""

    ids: NDArray[np.object_]
    clicks: NDArray[np.integer]
    lengths: NDArray[np.int64]
    is_target: NDArray[np.bool_] | None = None
    """For each click, whether it is an example's target. By default all are, but each session's first."""
    origin: NDArray[np.int64] | None = None
    """For ready-made examples, the visit that each was cut from."""
    timestamps: NDArray[np.int64] | None = None
    """In a raw log, each click's time in nanoseconds if `timed`, and else its row."""
    timed: bool = False
    owners: NDArray[np.uint64] | None = None
    """In a raw log without exact times, a hash of each session's id."""
    weights: NDArray[np.float32] | None = None
    """For each click, if they do not all count the same."""
    table: EventTable | None = None
    """In a raw log, all else that it says of each click."""
    visits: tuple[EventTable, ...] = ()
    """Where a visitor's earlier events are looked up."""

    @classmethod
    def of(cls, sessions: Sequence[Sequence[str]], *, last_only: bool = False) -> Self:
        """With `last_only`, each is one ready-made example: a prefix and its answer."""
        clicks, ids = pd.factorize(np.array(list(chain.from_iterable(sessions)), dtype=object))
        lengths = np.array([len(session) for session in sessions], np.int64)
        if not last_only:
            return cls(ids, clicks.astype(np.int64), lengths)
        is_target = np.isin(np.arange(len(clicks)), np.cumsum(lengths) - 1)
        # A visit's examples stand together, each one click longer or shorter than the one before.
        starts_visit = [one[:-1] != other and other[:-1] != one for one, other in pairwise(sessions)]
        return cls(ids, clicks.astype(np.int64), lengths, is_target, np.cumsum([0, *starts_visit]))

    def __len__(self) -> int:
        return len(self.lengths)

    def cut(self, count: int) -> tuple[Self, Self]:
        """The first `count` sessions, and the rest."""
        edge = self.lengths[:count].sum()
        return self._take(slice(count), slice(edge)), self._take(slice(count, None), slice(edge, None))

    def only(self, keep: NDArray[np.bool_]) -> Self:
        """The sessions that `keep` flags."""
        return self if keep.all() else self._take(keep, np.repeat(keep, self.lengths))

    def joined(self, later: Self) -> Self:
        """These sessions, then `later` ones of the same file. All clicks but the first ones are targets."""
        pairs = {name: (getattr(self, name), getattr(later, name)) for name in _PER_SESSION + _PER_CLICK}
        both: dict[str, Any] = {
            name: np.concatenate(pair)
            for name, pair in pairs.items()
            if pair[0] is not None and name not in ("is_target", "table")
        }
        if self.table is not None and later.table is not None:
            both["table"] = self.table.joined(later.table)
        return replace(self, **both, is_target=None)

    def without_singles(self) -> Self:
        """Without the one-click sessions, which give no example."""
        return self.only(self.lengths > 1)

    def session_of_clicks(self) -> NDArray[np.int64]:
        return np.repeat(np.arange(len(self)), self.lengths)

    def targets(self) -> NDArray[np.bool_]:
        """`is_target`, or its default."""
        return (
            np.diff(self.session_of_clicks(), prepend=-1) == 0 if self.is_target is None else self.is_target
        )

    def capped(self, share: float) -> Self:
        """Keep only the last targets of any session that would have over `share` of the examples."""
        limit = cap(self.lengths - 1, share)
        if limit >= self.lengths.max(initial=1) - 1:
            return self
        return replace(self, is_target=self.targets() & last_of_each(self.session_of_clicks(), limit))

    def events(self, held_out_from: int) -> EventKeys:
        """A key for each click: a hash of its item, its second, and the previous item or the session's id."""
        item, starts = hash_ids(self.ids)[self.clicks], np.cumsum(self.lengths) - self.lengths
        timestamps = np.arange(len(item)) if self.timestamps is None else self.timestamps
        context = (timestamps // 10**9).view(np.uint64) * np.uint64(self.timed)
        if self.timed and self.owners is None:
            before = np.roll(item, 1)
            before[starts] = 0
            context += splitmix64(before)
        else:
            context += np.repeat(
                np.arange(len(self), dtype=np.uint64) if self.owners is None else self.owners, self.lengths
            )
        keys, held_out = splitmix64(splitmix64(context) ^ item), np.arange(len(item)) >= held_out_from
        neighbours = None
        if not self.timed and len(self) >= NEIGHBOUR_SESSIONS:
            runs = np.lib.stride_tricks.sliding_window_view(
                splitmix64(np.add.reduceat(item, starts)), NEIGHBOUR_SESSIONS
            ).sum(1)
            first = np.arange(len(self)) - np.array([[0], [NEIGHBOUR_SESSIONS - 1]])
            neighbours = np.repeat(runs.take(first, mode="clip"), self.lengths, axis=1)
        return EventKeys(
            keys, timestamps, self.timed, held_out, fingerprint(keys, self.lengths), self.timed, neighbours
        )

    def _take(self, sessions: slice | NDArray[np.bool_], clicks: slice | NDArray[np.bool_]) -> Self:
        index = dict.fromkeys(_PER_SESSION, sessions) | dict.fromkeys(_PER_CLICK, clicks)
        columns = {name: getattr(self, name) for name in index}
        return replace(self, **{name: c[index[name]] for name, c in columns.items() if c is not None})

    def without_rare(self, at_least: int) -> Self:
        """Without the clicks on items that these sessions click fewer than `at_least` times."""
        if at_least == 1 or not len(self):
            return self
        keep = (counts_of(self.clicks, len(self.ids)) >= at_least)[self.clicks]
        lengths = np.add.reduceat(keep, np.cumsum(self.lengths) - self.lengths, dtype=np.int64)
        return replace(self._take(slice(None), keep), lengths=lengths)

    def items(self) -> NDArray[np.object_]:
        """The ids that are clicked at least once."""
        return self.ids[counts_of(self.clicks, len(self.ids)) > 0]

    def examples(self, vocabulary: Vocabulary, known: Mapping[str, Vocabulary] | None = None) -> Examples:
        """A (prefix, target) example for each target click, built in chunks straight into 32-bit tensors."""
        numbering, ends = vocabulary.extend(self.ids)[0].astype(np.int32), np.cumsum(self.lengths)
        counts = (
            self.lengths - 1
            if self.is_target is None
            else np.add.reduceat(self.is_target, ends - self.lengths, dtype=int)
        )
        before = np.concatenate([[0], np.cumsum(counts)])
        values, repeated = np.empty(len(self.clicks), np.int32), np.empty(before[-1], bool)
        start, end, targets, session = (np.empty(before[-1], np.int32) for _ in range(4))

        def fill(sessions: slice, clicks: slice) -> None:
            own, lengths = (
                numbering.take(self.clicks[clicks], out=values[clicks], mode="clip"),
                self.lengths[sessions],
            )
            which, starts = np.repeat(np.arange(len(lengths)), lengths), ends[sessions] - lengths
            target_mask = (
                np.diff(which, prepend=-1) == 0 if self.is_target is None else self.is_target[clicks]
            )
            at, rows = np.flatnonzero(target_mask), slice(before[sessions.start], before[sessions.stop])
            start[rows], end[rows], targets[rows] = starts[which[at]], clicks.start + at, own[at]
            session[rows], repeated[rows] = (
                sessions.start + which[at],
                _repeats(which * (len(vocabulary) + len(self.ids)) + own)[at],
            )

        list(map_chunks(fill, self.lengths))
        visit = session if self.origin is None else self.origin[session]
        prefixes = Queries(*map(torch.from_numpy, (values, start, end)))
        if self.table is not None and known:
            earlier = earlier_events(self.visits, known, self.table)
            earlier = None if earlier is None else earlier[torch.from_numpy(session)]
            prefixes = replace(prefixes, **details(self.table, known), earlier=earlier)
        columns = torch.from_numpy(targets), torch.from_numpy(repeated), torch.from_numpy(visit)
        return Examples(
            prefixes, *columns, None if self.weights is None else torch.from_numpy(self.weights[end])
        )


def _repeats(keys: NDArray[np.int64]) -> NDArray[np.bool_]:
    """For each key, whether it has come before."""
    order, repeats = stable_order(keys), np.zeros(len(keys), bool)
    keys = keys[order]
    repeats[order[1:][keys[1:] == keys[:-1]]] = True
    return repeats
