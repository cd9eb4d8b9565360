"""What counting says of each item, and of pairs of items.

Counts only ever add events. So the same code builds them from a log, replays a log for the ranker's examples,
and follows new events. Their clock is the number of events counted, which needs no times and keeps pace with
the traffic. Adding events reads and writes the rows of their items, and shares all others.
"""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.ranking import top_k
from gpan.core.sorting import stable_order, union
from gpan.events.moments import run_starts
from gpan.ranking import kernels
from gpan.ranking.events import FlatEvents, Floats, Integers
from gpan.ranking.kernels import AFTER, AFTER_LATELY, BEFORE, CHANNELS, NEAR_LATELY, Array
from gpan.ranking.patched import Patched

SPANS = (0.4, 0.1, 0.02, 0.004, 0.0007)
"""Decay constants of an item's popularity, as shares of the training log."""
PAIR_SPANS = {NEAR_LATELY: 0.25, AFTER_LATELY: 0.02}
_RATES = np.array([1 / PAIR_SPANS.get(channel, np.inf) for channel in range(CHANNELS)])
SHRINK = np.array([5 if channel in (AFTER, AFTER_LATELY, BEFORE) else 2 for channel in range(CHANNELS)], "f")
"""Added to an item's total in each channel, so that a share of very few pairs stays small."""
TYPES = 4
"""The most frequent event types, which are counted apart."""
EVENTS, LIKES, HISTORIES, FIRST_SEEN = range(4)
FADING = slice(4, 4 + len(SPANS))
BY_TYPE = slice(FADING.stop, FADING.stop + TYPES)
"""The columns of `Counts.items`."""
MIN_PARTNERS, MAX_PARTNERS, MAX_PAIRS = 24, 96, 8_000_000
"""An item keeps its strongest partners: fewer in a catalogue that would otherwise pass MAX_PAIRS."""
LEADERS = 64
"""So many of the most liked items under each decay are followed."""
_APPENDING = threading.Lock()
"""Counts share their pool, so only one at a time may check for room in it and write."""
_PER_ITEM = ("items", "row_offset", "row_size", "row_totals", "row_clock")


@dataclass
class PairPool:
    """Rows of the pair table, end to end. It only grows, so older counts that share it stay valid."""

    partners: NDArray[np.int32]
    values: Floats
    """[places, channels]"""
    used: int

    @classmethod
    def empty(cls, places: int) -> Self:
        return cls(np.empty(places, np.int32), np.empty((places, CHANNELS), np.float32), 0)


@dataclass(frozen=True)
class Counts:
    """Counts of a log's events. An item that has none, or is unknown, has empty rows.

    For an item and a partner in one session or history, the channels count:
    - NEAR: that they are close, by 1 / sqrt(distance)
    - AFTER, BEFORE: that the partner is close on that side, by 1 / distance
    - NEAR_LATELY, AFTER_LATELY: the same, with decay
    - SHARED: the histories that have both
    - WALK: those histories, each by 1 / its length
    """

    size: int
    """How many items they have numbers for."""
    items: Patched
    """[columns]: events, weighted likes, histories that hold it, the clock at its first event, likes under
    each decay, and events of each type."""
    row_offset: Patched
    """In the `base`, or past its end in the `pool`."""
    row_size: Patched
    row_totals: Patched
    """[channels]: over all partners, the dropped ones too."""
    row_clock: Patched
    """When each row was last written. Its decay since then is applied as it is read."""
    inverse_root: Patched
    """1 / sqrt(the histories that hold it), by which a pair's count becomes a cosine."""
    rarity: Patched
    """A milder `inverse_root`, so that best sellers are not everyone's best partners."""
    totals: NDArray[np.float64]
    """[columns]: the sums over all items."""
    leaders: Integers
    """Ascending. They hold the LEADERS of each FADING column."""
    units: Floats
    """[channels]: a pair's mean count over the root of its items' histories, so one scale suits every log."""
    clock: NDArray[np.float64]
    """[3]: the events counted, those of the training log, and the Unix time of the latest, or -inf."""
    base: PairPool
    """The rows as they were first counted or loaded, in order of item."""
    pool: PairPool
    written: Integers
    """The items whose rows are in the `pool`, ascending."""

    @classmethod
    def of(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        """From what `arrays` gives."""
        items, partners = arrays["items"], arrays["partners"]
        inverse_root = _inverse_root(items)
        return cls(
            len(items) - 1,
            **{name: Patched(arrays[name]) for name in _PER_ITEM},
            inverse_root=Patched(inverse_root),
            rarity=Patched(np.sqrt(inverse_root)),
            totals=items.sum(0, dtype=np.float64),
            leaders=_leaders(items[:-1]),
            units=arrays["units"],
            clock=arrays["clock"],
            base=PairPool(partners, arrays["values"], len(partners)),
            pool=PairPool.empty(0),
            written=np.zeros(0, np.int64),
        )

    @classmethod
    def empty(cls, items: int, log_size: int = 1) -> Self:
        """`log_size`, the events of the training log, sets the decay constants."""
        arrays = {
            "items": np.zeros((1, BY_TYPE.stop), np.float32),
            "row_offset": np.zeros(1, np.int64),
            "row_size": np.zeros(1, np.int32),
            "row_totals": np.zeros((1, CHANNELS), np.float32),
            "row_clock": np.zeros(1),
            "units": np.ones(CHANNELS, np.float32),
            "clock": np.array([0, log_size, -np.inf]),
            "partners": np.zeros(0, np.int32),
            "values": np.zeros((0, CHANNELS), np.float32),
        }
        return cls.of(cast(dict[str, NDArray[Any]], arrays)).grown(items)

    def __len__(self) -> int:
        return self.size

    @property
    def latest_time(self) -> float:
        return float(self.clock[2])

    def rows(self, items: Integers) -> tuple[NDArray[Any], ...]:
        """Those of the pair table, as the kernels take them."""
        pools = self.base.partners, self.base.values, self.pool.partners, self.pool.values
        return self.row_offset[items], self.row_size[items], *pools

    def pairs(self, items: Integers, spare: int = 0) -> PairPool:
        """A copy of their rows, with `spare` free places."""
        rows = self.rows(items)
        pool = PairPool.empty((used := int(rows[1].sum())) + spare)
        kernels.copy_rows(rows, pool.partners, pool.values)
        return replace(pool, used=used)

    def scales(self, rows: Integers) -> Floats:
        """[3, rows, channels]: what is left, by now, of the values that these rows hold; and two multiples.

        The first turns the values into shares of their totals. The second, with the partner's
        `inverse_root`, turns them into cosines.
        """
        own = self.row_clock[rows], self.row_totals[rows], self.inverse_root[rows]
        return _scales(*own, self.clock, self.units)

    def add(self, events: FlatEvents, age: NDArray[Any], weight: NDArray[Any] | None = None) -> Self:
        """These counts with more events. It leaves them as they are.

        `events` are whole sessions or histories. `age` is how many new events came after each, or -1 for one
        that is counted already, and is there only to be paired with the new ones.
        """
        if not len(age):
            return self
        by_item = stable_order(events.item)
        changed, row = _distinct(events.item, by_item)
        is_first = kernels.first_occurrences(events.start, row, len(changed))
        added = self._with_items(changed, row, events, age, weight, is_first)
        reachable = np.bincount(row, events.lengths[events.row])
        with _APPENDING:
            added = added._with_pairs(changed, reachable, by_item, events, age, is_first)
        if self.clock[0]:
            return added
        pool, used = added.pool, added.pool.used
        base = PairPool(pool.partners[:used], pool.values[:used], used)
        first = self.of(replace(added, base=base, written=changed[:0]).arrays())
        return replace(first, units=first._mean_cosines())

    def grown(self, items: int) -> Self:
        """With numbers for more items."""
        return replace(self, size=max(self.size, items))

    def renumbered(self, numbers: Integers, items: int) -> Self:
        """For so many `items`, where item i is now `numbers[i]`, or is dropped if that is negative."""
        if np.array_equal(numbers, np.arange(len(self))):
            return self.grown(items)
        source = np.full(items + 1, len(self))
        source[numbers[numbers >= 0]] = np.flatnonzero(numbers >= 0)
        arrays = {name: getattr(self, name)[source] for name in _PER_ITEM}
        pairs, ends = self.pairs(source), arrays["row_size"].cumsum()
        partners = numbers[pairs.partners].astype(np.int32)
        is_kept = partners >= 0
        edges = np.append(0, is_kept.cumsum())[np.append(0, ends)]
        arrays |= {"row_offset": edges[:-1], "row_size": np.diff(edges).astype(np.int32)}
        arrays |= {"partners": partners[is_kept], "values": pairs.values[is_kept]}
        return self.of(arrays | {"units": self.units, "clock": self.clock})

    def arrays(self) -> dict[str, NDArray[Any]]:
        """With a row for each item, and a last, empty one. The rows of pairs lie in order of item."""
        arrays = {name: getattr(self, name).whole(len(self) + 1) for name in _PER_ITEM}
        arrays["row_offset"] = _starts(arrays["row_size"])
        pairs = self.pairs(np.arange(len(self))) if len(self.written) else self.base
        arrays |= {"units": self.units, "clock": self.clock}
        return arrays | {"partners": pairs.partners, "values": pairs.values}

    def tensors(self) -> dict[str, Tensor]:
        """What is stored."""
        return {name: torch.from_numpy(array) for name, array in self.arrays().items()}

    @classmethod
    def of_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        """The reverse of `tensors`."""
        return cls.of({name: tensor.cpu().numpy() for name, tensor in tensors.items()})

    def _with_items(
        self,
        changed: Integers,
        row: NDArray[np.int32],
        events: FlatEvents,
        age: NDArray[Any],
        weight: NDArray[Any] | None,
        is_first: NDArray[np.bool_],
    ) -> Self:
        """With all but the pairs. `row` has each event's place among the `changed` items."""
        new = np.flatnonzero(age >= 0)
        row, size, spans = row[new], len(changed), self.clock[1] * np.array(SPANS)
        likes = events.liked[new] * (1.0 if weight is None else weight[new])
        left = np.ones(BY_TYPE.stop)
        left[FADING] = np.exp(-len(new) / spans)
        rows = self.items[changed] * left.astype(np.float32)
        others = self.totals * left - rows.sum(0, dtype=np.float64)
        oldest = np.zeros(size, age.dtype)
        np.maximum.at(oldest, row, age[new])
        arrived = row[rows[row, EVENTS] == 0]
        rows[arrived, FIRST_SEEN] = self.clock[0] + len(new) - oldest[arrived]
        rows[:, EVENTS] += np.bincount(row, minlength=size)
        rows[:, LIKES] += np.bincount(row, likes, size)
        rows[:, HISTORIES] += np.bincount(row, is_first[new], size)
        for column, span in enumerate(spans, FADING.start):
            rows[:, column] += np.bincount(row, likes * np.exp(-age[new] / span), size)
        if events.type is not None:
            for number in range(TYPES):
                rows[:, BY_TYPE.start + number] += np.bincount(row, events.type[new] == number, size)
        clock = self.clock + np.array([len(new), 0, 0])
        if events.seconds is not None:
            clock[2] = np.fmax.reduce(events.seconds, initial=self.latest_time)
        items, contenders = self.items.with_rows(changed, rows, left), union(self.leaders, changed)
        inverse_root = _inverse_root(rows)
        return replace(
            self,
            items=items,
            inverse_root=self.inverse_root.with_rows(changed, inverse_root),
            rarity=self.rarity.with_rows(changed, np.sqrt(inverse_root)),
            totals=others.clip(min=0) + rows.sum(0, dtype=np.float64),
            leaders=contenders[_leaders(items[contenders])],
            clock=clock,
        )

    def _with_pairs(
        self,
        changed: Integers,
        reachable: NDArray[Any],
        by_item: Integers,
        events: FlatEvents,
        age: NDArray[Any],
        is_first: NDArray[np.bool_],
    ) -> Self:
        """Each of the `changed` items can gain `reachable` partners at most."""
        kept = int(np.clip(MAX_PAIRS // max(1, len(self)), MIN_PARTNERS, MAX_PARTNERS))
        counts = self._with_room(int(np.minimum(kept, reachable + self.row_size[changed]).sum()))
        rows, totals = counts.rows(changed), self.row_totals[changed]
        spans = self.clock[1] * np.array([*PAIR_SPANS.values()])
        counts.pool.used = kernels.count_pairs(
            (events.start, events.row, events.item, events.steps_back, is_first, age >= 0),
            np.exp(np.outer(age.clip(min=0), -1 / spans), dtype=np.float32),
            by_item,
            rows,
            totals,
            self.scales(changed)[0],
            self.rarity.parts,
            kept,
            counts.pool.used,
            scratch(len(self)),
        )
        return replace(
            counts,
            row_offset=counts.row_offset.with_rows(changed, rows[0]),
            row_size=self.row_size.with_rows(changed, rows[1]),
            row_totals=self.row_totals.with_rows(changed, totals),
            row_clock=self.row_clock.with_rows(changed, np.full(len(changed), self.clock[0])),
            written=union(self.written, changed),
        )

    def _with_room(self, places: int) -> Self:
        """If the pool lacks so many, with one of its own that holds just the rows in use."""
        if self.pool.used + places <= len(self.pool.partners):
            return self
        sizes = self.row_size[self.written]
        offsets = self.row_offset.with_rows(self.written, len(self.base.partners) + _starts(sizes))
        return replace(self, row_offset=offsets, pool=self.pairs(self.written, places + int(sizes.sum())))

    def _mean_cosines(self) -> Floats:
        """Of the `base`. Its first rows suffice, as items are in random order."""
        sizes, inverse_root = self.row_size.base, self.inverse_root.base
        rows = int(sizes.cumsum().searchsorted(200_000)) + 1
        scale = inverse_root[:rows].repeat(sizes[:rows])
        scale *= inverse_root[self.base.partners[: len(scale)]]
        values = self.base.values[: len(scale)]
        return np.asarray(
            (np.einsum("p,pc", scale, values) + 1e-3) / ((values > 0).sum(0) + 1e-3), np.float32
        )


@kernels.kernel
def _scales(written: Array, totals: Array, inverse_root: Array, clock: Array, units: Array) -> Array:
    found = np.empty((3, len(written), CHANNELS), np.float32)
    for row in range(len(written)):
        for channel in range(CHANNELS):
            rate = _RATES[channel]
            left = np.exp(np.float32((written[row] - clock[0]) / clock[1] * rate)) if rate else np.float32(1)
            found[0, row, channel] = left
            found[1, row, channel] = left / (totals[row, channel] * left + SHRINK[channel])
            found[2, row, channel] = left * inverse_root[row] / units[channel]
    return found


def scratch(items: int) -> NDArray[np.int32]:
    """Zeros for the kernels to mark items in. A new array would cost each call a pass over all items."""
    return _zeros(1 << items.bit_length())


@lru_cache(4)
def _zeros(size: int) -> NDArray[np.int32]:
    return np.zeros(size, np.int32)


def _distinct(items: Integers, order: Integers) -> tuple[Integers, NDArray[np.int32]]:
    """`np.unique` with the inverse, from an `order` that sorts them."""
    is_start, inverse = run_starts(items[order]), np.empty(len(items), np.int32)
    inverse[order] = is_start.cumsum(dtype=np.int32) - 1
    return items[order[is_start]].astype(np.int64), inverse


def _inverse_root(rows: Floats) -> Floats:
    return np.asarray(rows[:, HISTORIES].clip(min=1) ** -0.5)


def _leaders(rows: Floats) -> Integers:
    return np.unique(top_k(torch.from_numpy(rows[:, FADING].T.copy()), LEADERS)[1].numpy())


def _starts(sizes: NDArray[np.int32]) -> Integers:
    return np.asarray(sizes.cumsum(dtype=np.int64) - sizes)
