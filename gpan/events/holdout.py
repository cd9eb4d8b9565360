"""A log cut so that its test split is events that some model has not learned."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpan.core.errors import InputError
from gpan.core.intervals import MIN_UNITS
from gpan.events.learned import EventKeys
from gpan.events.log import Log
from gpan.events.splits import under_cap

DEFAULT_SIZE, DEFAULT_SHARE = 2000, 0.1
"""Default holdout size: enough to tell models apart, while leaving most new events to train on."""


@dataclass(frozen=True)
class Holdout:
    """A log whose test split is held-out events, and which events those are."""

    log: Log
    """With the holdout as its test split."""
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
    """The last `count` examples among the `unlearned` events of the last `window` nanoseconds.

    They are last in the order that the log is split in: by time, unless `gpan train` splits it otherwise.
    """
    events, groups = log.events, log.groups
    if window and not events.timed:
        raise InputError(f"--window needs times, and {log.name} has none.")
    ends = np.full(groups.group.max() + 1, np.iinfo(np.int64).min)
    np.maximum.at(ends, groups.group, events.timestamps)
    recent = ends >= events.latest - window if window else np.ones(len(ends), bool)
    if recent.sum() < 2:
        raise _too_little_data(log.name, window, events.latest)
    in_window = recent[groups.group]
    selected = np.flatnonzero(groups.is_example & in_window & (True if unlearned is None else unlearned))
    selected = selected[np.argsort(groups.group[selected], kind="stable")]
    examples = int((groups.is_example & in_window).sum())
    if count and count > examples / 2:
        raise InputError(f"--holdout {count} is over half of the {examples:,} examples. Lower it.")
    size = count or max(1, min(DEFAULT_SIZE, int(DEFAULT_SHARE * examples)))
    units = groups.unit[selected]
    selected = selected[under_cap(units, np.bincount(units), log.max_share, size)]
    if not count:  # long histories fill the usual size with too few units to judge on
        firsts = np.sort(np.unique(groups.unit[selected][::-1], return_index=True)[1])
        enough = firsts[: 2 * MIN_UNITS][-1:].sum() + 1
        size = max(size, min(enough, int(2 * DEFAULT_SHARE * examples)))
    if len(selected):  # whole groups, latest first
        selected = selected[groups.group[selected] >= groups.group[selected[-size:][0]]]
    if len(np.unique(groups.group[selected])) == recent.sum():
        raise _too_little_data(log.name, window, events.latest)
    return _make_holdout(log, np.sort(selected), in_window, window)


def hold_out_exactly(log: Log, positions: NDArray[np.int64]) -> Holdout:
    """Hold out the events at `positions` that are examples, up to the cap for each session or user."""
    groups = log.groups
    selected = positions[groups.is_example[positions]]
    selected = selected[under_cap(groups.unit[selected], np.bincount(groups.unit[selected]), log.max_share)]
    return _make_holdout(log, selected, np.ones(len(groups.unit), bool), None)


def _make_holdout(
    log: Log, selected: NDArray[np.int64], in_window: NDArray[np.bool_], window: int | None
) -> Holdout:
    held_out = np.isin(log.groups.group, log.groups.group[selected])
    if "goal" in log.rows.columns and len(selected):  # or training would have the events that followed them
        chosen = log.groups.group[selected]
        held_out = (chosen.min() <= log.groups.group) & (log.groups.group <= chosen.max())
    cut = log.with_test(in_window & ~held_out, held_out, selected)
    units = len(np.unique(log.groups.unit[selected]))
    return Holdout(cut, replace(log.events, held_out=held_out), selected, units, int(in_window.sum()), window)


def _too_little_data(name: str, window: int | None, latest: int) -> InputError:
    if not window:
        return InputError(f"{name} has too little to train on and to hold out. Give more data.")
    return InputError(
        f"{name} has too little in the window, which ends at its latest event, {pd.Timestamp(latest)}. "
        "Widen --window or, if that time is wrong, correct its row."
    )
