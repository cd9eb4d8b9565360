"""A raw table of clicks -> sessions in order of time, with the latest set aside as the test part."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpan.core.dataset import fingerprint, hash_ids
from gpan.core.errors import InputError
from gpan.sessions.data import SINGLE, SessionDataConfig, SessionLog, Sessions

Integers = NDArray[np.int64]
MINUTE = 60 * 10**9


@dataclass(frozen=True)
class Visits:
    """Sessions in the order of their last clicks."""

    sessions: Sessions
    last_row: Integers
    """For each session, the table's row of its last click."""
    note: str


def visits(table: pd.DataFrame, idle_minutes: float) -> Visits:
    """Group the rows by `session`, or else by `user` with a cut at every longer pause.

    `table` has these and `item` as categoricals, and may have `time` and `order`. Ties keep its order.
    """
    count, owner = len(table), "session" if "session" in table else "user"
    group = table[owner].cat.codes.to_numpy()
    times = table["time"].to_numpy() if "time" in table else None
    rows = np.argsort(table["order"].to_numpy(), kind="stable") if "order" in table else np.arange(count)
    moment = np.arange(count)
    if times is not None:
        rows = sorted_by(times, rows)
        moment[rows] = np.arange(count)
    rows = sorted_by(group, rows)
    cut = np.diff(group[rows]) != 0
    note = "as the data gives them" if owner == "session" else "one for each visitor, as there are no times"
    if owner == "user" and times is not None:
        cut |= np.diff(times[rows]) > idle_minutes * MINUTE
        note = f"each visitor's clicks, cut at pauses of over {idle_minutes:g} minutes (data.idle_minutes)"
    ends = np.append(np.flatnonzero(cut) + 1, count)
    lengths = np.diff(ends, prepend=0)
    by_end = sorted_by(moment[rows[ends - 1]], np.arange(len(ends)))
    ends, lengths = ends[by_end], lengths[by_end]
    moved = rows[np.arange(count) + np.repeat(ends - np.cumsum(lengths), lengths)]
    items = table["item"].cat
    clicks = items.codes.to_numpy()[moved].astype(np.int64)
    return Visits(Sessions(items.categories.to_numpy(object), clicks, lengths), rows[ends - 1], note)


def sorted_by(keys: NDArray[Any], rows: Integers) -> Integers:
    """`rows[np.argsort(keys[rows], kind="stable")]` for integer keys, several times as fast.

    NumPy sorts values far faster than it finds their order, so each key carries its position in its low
    bits. A key too wide for the rest is sorted in pieces, the lowest first.
    """
    rest = keys[rows].astype(np.int64, copy=False)
    if (rest[1:] >= rest[:-1]).all():
        return rows
    rest = (rest - rest.min()).view(np.uint64)
    unit = np.gcd.reduce(rest[:1000])  # times are mostly whole seconds or milliseconds
    if unit > 1 and ((coarse := rest // unit) * unit == rest).all():
        rest = coarse
    bits = len(rows).bit_length()
    while True:
        packed = rest << bits
        packed |= np.arange(len(rows), dtype=np.uint64)
        packed.sort()
        packed &= (1 << bits) - 1
        order = packed.view(np.int64)
        rows, rest = rows[order], rest >> (64 - bits)
        if not rest.any():
            return rows
        rest = rest[order]


def prepare(
    name: str,
    table: pd.DataFrame,
    config: SessionDataConfig,
    test: pd.DataFrame | None = None,
    dropped: Mapping[str, int] | None = None,
    notes: Mapping[str, str] | None = None,
) -> SessionLog:
    """Drop one-click sessions and set the test part aside. Rare items go later, once training is known."""
    found = visits(table, config.idle_minutes)
    parts = [found.sessions] + ([] if test is None else [visits(test, config.idle_minutes).sessions])
    digest = fingerprint(*(hash_ids(s.ids)[s.clicks] for s in parts), *(s.lengths for s in parts))
    longer = [part.without_singles() for part in parts]
    for part, what in zip(longer, (name, "the test data"), strict=False):
        if not part:
            remedy = (
                "Check the session column (--columns)" if "session" in table else "Raise data.idle_minutes"
            )
            raise InputError(f"Dropping one-click sessions leaves nothing of {what}. {remedy}.")
    times = table["time"].to_numpy() if "time" in table else None
    if test is None:
        ends = None if times is None else times[found.last_row[found.sessions.lengths > 1]]
        held_out, how = _latest(name, len(longer[0]), ends, config)
        past, later = longer[0].cut(len(longer[0]) - held_out)
    else:
        (past, later), how = longer, f"{len(longer[1]):,} sessions, given ready-made"
        if times is not None and "time" in test and test["time"].max() <= times.max():
            how += "; they end no later than the training data, so the result may be too good"
    singles = sum(map(len, parts)) - len(past) - len(later)
    return SessionLog(
        name,
        past,
        later,
        {**(notes or {}), "sessions": f"{sum(map(len, parts)):,}, {found.note}", "test": how},
        dropped={**(dropped or {}), SINGLE: singles},
        digest=digest,
        raw=True,
    )


def _latest(name: str, count: int, ends: Integers | None, config: SessionDataConfig) -> tuple[int, str]:
    """How many of `count` sessions, which end at `ends`, are the test part."""
    key = "data.test_days" if config.test_days else "data.test"
    if not config.test_days:
        held_out = max(1, round(config.test * count)) if config.test else 0
    elif ends is None:
        raise InputError(f"data.test_days needs times, and {name} has none. Use the share data.test.")
    else:
        held_out = int((ends[-1] - ends < config.test_days * 1440 * MINUTE).sum())
    if held_out >= count:
        raise InputError(
            f"The test part takes all {count:,} sessions of two clicks or more in {name}, and leaves "
            f"nothing to train on. Lower {key}, or give more data."
        )
    if not held_out:
        return 0, "none"
    how = f"the latest {held_out:,} of {count:,} sessions of two clicks or more ({key})"
    if ends is not None:
        how += f", which end from {pd.Timestamp(ends[-held_out]):%Y-%m-%d %H:%M:%S} on"
    return held_out, how
