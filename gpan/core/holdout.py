"""A log cut so that its test part is events that some model has not learned."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpan.core.caps import cap, last_of_each
from gpan.core.errors import InputError
from gpan.core.intervals import MIN_UNITS
from gpan.core.learned import EventKeys
from gpan.core.log import Log

DEFAULT_SIZE, DEFAULT_SHARE = 2000, 0.1
"""Enough to tell models apart, and few enough to leave the challenger the rest."""


@dataclass(frozen=True)
class Holdout:
    log: Log
    """With the holdout as its test part."""
    events: EventKeys
    """Of the whole log, with those before the window."""
    positions: NDArray[np.int64]
    """Each example's event, ascending. There may be none."""
    units: int
    """The sessions or users that they come from."""
    rows: int
    """The events within the window."""
    window: int | None


def hold_out(log: Log, unlearned: NDArray[np.bool_] | None, count: int | None, window: int | None) -> Holdout:
    """The latest `count` examples among the `unlearned` events of the last `window` nanoseconds."""
    events, groups = log.events, log.groups
    if window and not events.timed:
        raise InputError(f"--window needs times, and {log.name} has none.")
    ends = np.full(groups.group.max() + 1, np.iinfo(np.int64).min)
    np.maximum.at(ends, groups.group, events.moments)
    recent = ends >= events.latest - window if window else np.ones(len(ends), bool)
    if recent.sum() < 2:
        raise _too_little(log.name, window, events.latest)
    inside = recent[groups.group]
    asked = np.flatnonzero(groups.is_example & inside & (True if unlearned is None else unlearned))
    examples = int((groups.is_example & inside).sum())
    if count and count > examples / 2:
        raise InputError(f"--holdout {count} is over half of the {examples:,} examples. Lower it.")
    size = count or max(1, min(DEFAULT_SIZE, int(DEFAULT_SHARE * examples)))
    asked = asked[last_of_each(groups.unit[asked], cap(np.bincount(groups.unit[asked]), log.max_share, size))]
    if not count:  # long histories fill the usual size with too few units to judge on
        firsts = np.sort(np.unique(groups.unit[asked][::-1], return_index=True)[1])
        enough = firsts[: 2 * MIN_UNITS][-1:].sum() + 1
        size = max(size, min(enough, int(2 * DEFAULT_SHARE * examples)))
    if len(asked):  # whole groups, latest first
        asked = asked[groups.group[asked] >= groups.group[asked[-size:][0]]]
    if len(np.unique(groups.group[asked])) == recent.sum():
        raise _too_little(log.name, window, events.latest)
    return _holding(log, asked, inside, window)


def hold_out_exactly(log: Log, positions: NDArray[np.int64]) -> Holdout:
    """All these events, as far as they are examples and one unit may count."""
    groups = log.groups
    asked = positions[groups.is_example[positions]]
    asked = asked[last_of_each(groups.unit[asked], cap(np.bincount(groups.unit[asked]), log.max_share))]
    return _holding(log, asked, np.ones(len(groups.unit), bool), None)


def _holding(log: Log, asked: NDArray[np.int64], inside: NDArray[np.bool_], window: int | None) -> Holdout:
    held_out = np.isin(log.groups.group, log.groups.group[asked])
    cut = log.with_test(inside & ~held_out, held_out, asked)
    units = len(np.unique(log.groups.unit[asked]))
    return Holdout(cut, replace(log.events, held_out=held_out), asked, units, int(inside.sum()), window)


def _too_little(name: str, window: int | None, latest: int) -> InputError:
    if not window:
        return InputError(f"{name} has too little to train on and to hold out. Give more data.")
    return InputError(
        f"{name} has too little in the window, which ends at its latest event, {pd.Timestamp(latest)}. "
        "Widen --window or, if that time is wrong, mend its row."
    )
