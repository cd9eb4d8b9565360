"""What counting says of each item, and of pairs of items.

Counts only ever add events. So the same code builds them from a log, replays a log for the ranker's examples,
and follows new events. Their clock is the number of events counted, which needs no times and keeps pace with
the traffic.
"""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.sorting import stable_order
from gpan.ranking import kernels
from gpan.ranking.events import FlatEvents, Floats, Integers
from gpan.ranking.kernels import AFTER, AFTER_LATELY, BEFORE, CHANNELS, NEAR_LATELY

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
_APPENDING = threading.Lock()
"""Counts share their pool, so only one at a time may check for room in it and write."""
_PER_ITEM = ("items", "row_offset", "row_size", "row_totals", "row_clock")


@dataclass
class PairPool:
    """The rows of the pair table. It is only appended to, so older counts that share it stay valid."""

    partners: NDArray[np.int32]
    values: Floats
    """[places, channels]"""
    used: int


@dataclass(frozen=True)
class Counts:
    """Counts of a log's events. Every array has a last, empty row, which stands for all unknown items.

    For an item and a partner in one session or history, the channels count:
    - NEAR: that they are close, by 1 / sqrt(distance)
    - AFTER, BEFORE: that the partner is close on that side, by 1 / distance
    - NEAR_LATELY, AFTER_LATELY: the same, with decay
    - SHARED: the histories that have both
    - WALK: those histories, each by 1 / its length
    """

    items: Floats
    """[items + 1, columns]: events, weighted likes, histories that hold it, the clock at its first event,
    likes under each decay, and events of each type."""
    row_offset: Integers
    row_size: NDArray[np.int32]
    row_totals: Floats
    """[items + 1, channels]: over all partners, the dropped ones too."""
    row_clock: NDArray[np.float64]
    """When each row was last written. Its decay since then is applied as it is read."""
    units: Floats
    """[channels]: a pair's mean count over the root of its items' histories, so one scale suits every log."""
    clock: NDArray[np.float64]
    """[3]: the events counted, those of the training log, and the Unix time of the latest, or -inf."""
    pool: PairPool

    @classmethod
    def empty(cls, items: int, log_size: int = 1) -> Self:
        """`log_size`, the events of the training log, sets the decay constants."""
        return cls(
            items=np.zeros((items + 1, BY_TYPE.stop), np.float32),
            row_offset=np.zeros(items + 1, np.int64),
            row_size=np.zeros(items + 1, np.int32),
            row_totals=np.zeros((items + 1, CHANNELS), np.float32),
            row_clock=np.zeros(items + 1),
            units=np.ones(CHANNELS, np.float32),
            clock=np.array([0, log_size, -np.inf]),
            pool=PairPool(np.zeros(0, np.int32), np.zeros((0, CHANNELS), np.float32), 0),
        )

    def __len__(self) -> int:
        return len(self.items) - 1

    @property
    def latest_time(self) -> float:
        return float(self.clock[2])

    @property
    def table(self) -> tuple[NDArray[Any], ...]:
        """The pairs, as the kernels take them."""
        return self.row_offset, self.row_size, self.pool.partners, self.pool.values

    @cached_property
    def totals(self) -> NDArray[np.float64]:
        """[columns]: the sums over all items."""
        return np.asarray(self.items.sum(0, dtype=np.float64))

    @cached_property
    def inverse_root(self) -> Floats:
        """[items + 1]: 1 / sqrt(the histories that hold it), by which a pair's count becomes a cosine."""
        return np.asarray(self.items[:, HISTORIES].clip(min=1) ** -0.5)

    @cached_property
    def rarity(self) -> Floats:
        """[items + 1]: a milder `inverse_root`, so that best sellers are not everyone's best partners."""
        return np.sqrt(self.inverse_root)

    def decay(self, rows: Integers | slice) -> Floats:
        """[rows, channels]: what is left, by now, of the values that these rows hold."""
        age = (self.clock[0] - self.row_clock[rows]) / -self.clock[1]
        return np.asarray(np.exp(age[:, None] * _RATES, dtype=np.float32))

    def as_cosine(self, rows: Integers, decay: Floats) -> Floats:
        """[rows, channels]: with the partner's `inverse_root`, it turns these rows' values into cosines."""
        return np.asarray(decay * (self.inverse_root[rows][:, None] / self.units))

    def as_share(self, rows: Integers, decay: Floats) -> Floats:
        """[rows, channels]: it turns these rows' values into shares of their totals."""
        return np.asarray(decay / (self.row_totals[rows] * decay + SHRINK))

    def add(self, events: FlatEvents, age: NDArray[Any], weight: NDArray[Any] | None = None) -> Self:
        """These counts with more events. It leaves them as they are.

        `events` are whole sessions or histories. `age` is how many new events came after each, or -1 for one
        that is counted already, and is there only to be paired with the new ones.
        """
        is_new = age >= 0
        is_first = kernels.first_occurrences(events.start, events.item, len(self))
        clock = self.clock + np.array([is_new.sum(), 0, 0])
        if events.seconds is not None:
            clock[2] = np.fmax.reduce(events.seconds, initial=self.latest_time)
        added = replace(self, clock=clock, items=self._item_counts(events, age, weight, is_first))
        with _APPENDING:
            added = added._with_pairs(events, age, is_first)
        return added if self.clock[0] else replace(added, units=added._mean_cosines())

    def grown(self, items: int) -> Self:
        """With empty rows for more items."""
        if items <= len(self):
            return self
        rows: dict[str, Any] = {name: getattr(self, name) for name in _PER_ITEM}
        for name, own in rows.items():
            rows[name] = np.pad(own, [(0, items - len(self)), (0, 0)][: own.ndim])
        return replace(self, **rows)

    def renumbered(self, numbers: Integers, items: int) -> Self:
        """For so many `items`, where item i is now `numbers[i]`, or is dropped if that is negative."""
        compact = self._compacted(0)
        partners = numbers[compact.pool.partners]
        kept = partners >= 0
        dropped = np.append(0, (~kept).cumsum())
        start, end = compact.row_offset, compact.row_offset + compact.row_size
        compact = replace(
            compact,
            row_offset=start - dropped[start],
            row_size=(compact.row_size - dropped[end] + dropped[start]).astype(np.int32),
            pool=PairPool(partners[kept].astype(np.int32), compact.pool.values[kept], int(kept.sum())),
        )
        source = np.full(items + 1, len(self))
        source[numbers[numbers >= 0]] = np.flatnonzero(numbers >= 0)
        rows: dict[str, Any] = {name: getattr(compact, name)[source] for name in _PER_ITEM}
        return replace(compact, **rows)

    def tensors(self) -> dict[str, Tensor]:
        """What is stored."""
        compact = self._compacted(0)
        arrays = {spec.name: getattr(compact, spec.name) for spec in fields(self) if spec.name != "pool"}
        arrays |= {"partners": compact.pool.partners, "values": compact.pool.values}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    @classmethod
    def of_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        """The reverse of `tensors`."""
        arrays: dict[str, Any] = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
        partners = arrays.pop("partners")
        pool = PairPool(partners, arrays.pop("values"), len(partners))
        return cls(**arrays, pool=pool)

    def _item_counts(
        self, events: FlatEvents, age: NDArray[Any], weight: NDArray[Any] | None, is_first: NDArray[np.bool_]
    ) -> Floats:
        new = np.flatnonzero(age >= 0)
        item, size = events.item[new], len(self.items)
        likes = events.liked[new] * (1.0 if weight is None else weight[new])
        items = self.items.copy()
        oldest = np.zeros(size, age.dtype)
        np.maximum.at(oldest, item, age[new])
        arrived = item[items[item, EVENTS] == 0]
        items[arrived, FIRST_SEEN] = self.clock[0] + len(new) - oldest[arrived]
        items[:, EVENTS] += np.bincount(item, minlength=size)
        items[:, LIKES] += np.bincount(item, likes, size)
        items[:, HISTORIES] += np.bincount(item, is_first[new], size)
        for column, span in enumerate(self.clock[1] * np.array(SPANS), FADING.start):
            items[:, column] *= np.exp(-len(new) / span)
            items[:, column] += np.bincount(item, likes * np.exp(-age[new] / span), size)
        if events.type is not None:
            for number in range(TYPES):
                items[:, BY_TYPE.start + number] += np.bincount(item, events.type[new] == number, size)
        return items

    def _with_pairs(self, events: FlatEvents, age: NDArray[Any], is_first: NDArray[np.bool_]) -> Self:
        kept = int(np.clip(MAX_PAIRS // max(1, len(self)), MIN_PARTNERS, MAX_PARTNERS))
        reachable = np.bincount(events.item, events.lengths[events.row], len(self.items))
        changed = reachable > 0
        needed = int(np.minimum(kept, (reachable + self.row_size)[changed]).sum())
        counts = self
        if self.pool.used + needed > len(self.pool.partners):
            counts = self._compacted(needed + int(self.row_size.sum()))
        table: list[Any] = [own.copy() for own in (counts.row_offset, counts.row_size, counts.row_totals)]
        spans = self.clock[1] * np.array([*PAIR_SPANS.values()])
        counts.pool.used = kernels.count_pairs(
            (events.start, events.row, events.item, events.steps_back, is_first, age >= 0),
            np.exp(np.outer(age.clip(min=0), -1 / spans), dtype=np.float32),
            stable_order(events.item),
            (table[0], table[1], counts.pool.partners, counts.pool.values, table[2]),
            self.decay(slice(None)),
            self.rarity,
            kept,
            counts.pool.used,
        )
        row_clock = np.where(changed, self.clock[0], self.row_clock)
        return replace(
            counts, row_offset=table[0], row_size=table[1], row_totals=table[2], row_clock=row_clock
        )

    def _compacted(self, spare: int) -> Self:
        """With a pool of its own that holds just the rows in use, and `spare` free places."""
        used, pool = int(self.row_size.sum()), self.pool
        if not spare and used == pool.used:
            return replace(self, pool=PairPool(pool.partners[:used], pool.values[:used], used))
        start = self.row_size.cumsum(dtype=np.int64) - self.row_size
        places = np.arange(used) + (self.row_offset - start).repeat(self.row_size)
        partners = np.empty(used + spare, np.int32)
        values = np.empty((used + spare, CHANNELS), np.float32)
        pool.partners.take(places, out=partners[:used])
        pool.values.take(places, axis=0, out=values[:used])
        return replace(self, row_offset=start, pool=PairPool(partners, values, used))

    def _mean_cosines(self) -> Floats:
        """After the first `add`, whose rows lie in order. The first suffice, as items are in random order."""
        rows = int(self.row_size.cumsum().searchsorted(200_000)) + 1
        scale = self.inverse_root[:rows].repeat(self.row_size[:rows])
        scale *= self.inverse_root[self.pool.partners[: len(scale)]]
        values = self.pool.values[: len(scale)]
        return np.asarray(
            (np.einsum("p,pc", scale, values) + 1e-3) / ((values > 0).sum(0) + 1e-3), np.float32
        )


@lru_cache(4)
def scratch(items: int) -> NDArray[np.int32]:
    """Zeros for the kernels to mark items in. A new array would cost each call a pass over all items."""
    return np.zeros(items + 1, np.int32)
