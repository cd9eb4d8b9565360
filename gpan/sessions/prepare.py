"""A raw table of clicks -> sessions in order of time, with the latest set aside as the test part."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpan.core.errors import InputError
from gpan.sessions.data import SINGLE, SessionDataConfig, SessionLog, Sessions, digest_of
from gpan.sessions.sorting import is_sorted, stable_order

Integers = NDArray[np.int64]
MINUTE = 60 * 10**9


@dataclass(frozen=True)
class Visits:
    """Sessions in the order of their last clicks."""

    sessions: Sessions
    last_row: NDArray[np.int32]
    """For each session, the table's row of its last click."""
    note: str
    moments: Integers | None
    """If they were asked for: each click's time or, without times, its row."""


def visits(table: pd.DataFrame, idle_minutes: float, *, keep_times: bool = False) -> Visits:
    """Group the rows by `session`, or else by `user` with a cut at every longer pause.

    Those are numbers from 0, `item` is a categorical, and there may be a `time` and an `order`.
    Rows that neither tells apart keep the table's order.
    """
    times = table["time"].to_numpy() if "time" in table else None
    steps = np.argsort(table["order"].to_numpy(), kind="stable") if "order" in table else None
    rows: Integers | slice = slice(None)  # most logs are in order already, and a slice copies nothing
    if times is not None and steps is not None:
        rows, steps = steps[stable_order(times[steps])], None
    elif times is not None and not is_sorted(times):
        rows = stable_order(times)
    if "session" in table:
        session, note = table["session"].to_numpy()[rows], "as the data gives them"
    elif times is None:
        session, note = table["user"].to_numpy(), "one for each visitor, as there are no times"
    else:
        session = _cut_at_pauses(table["user"].to_numpy()[rows], times[rows], idle_minutes * MINUTE)
        note = f"each visitor's clicks, cut at pauses of over {idle_minutes:g} minutes (data.idle_minutes)"
    moment = np.arange(len(table), dtype=np.int32)
    last = np.zeros(session.max() + 1, np.int32)
    np.maximum.at(last, session, moment)
    end = last[session]
    closing, items = np.flatnonzero(end == moment), table["item"].cat
    with ThreadPoolExecutor(1) as pool:
        lengths = pool.submit(lambda: np.bincount(session)[session[closing]])
        grouped = stable_order(end) if steps is None else steps[stable_order(end[steps])]
    moments = (np.arange(len(table)) if times is None else times)[rows][grouped] if keep_times else None
    # Into the order's own memory: on a large log, fresh memory costs more than the work does.
    grouped[:] = items.codes.to_numpy()[rows][grouped]
    sessions = Sessions(items.categories.to_numpy(object), grouped, lengths.result())
    return Visits(sessions, moment[rows][closing], note, moments)


def _cut_at_pauses(user: NDArray[Any], times: Integers, pause: float) -> NDArray[np.int32]:
    """Each click's session. The clicks are in order of time."""
    by_user = stable_order(user)
    cut = (np.diff(user[by_user]) != 0) | (np.diff(times[by_user]) > pause)
    session = np.zeros(len(user), np.int32)
    session[by_user[1:]] = np.cumsum(cut, dtype=np.int32)
    return session


def prepare(
    name: str,
    table: pd.DataFrame,
    config: SessionDataConfig,
    test: pd.DataFrame | None = None,
    dropped: Mapping[str, int] | None = None,
    notes: Mapping[str, str] | None = None,
    *,
    keep_times: bool = False,
) -> SessionLog:
    """Drop one-click sessions and set the test part aside. Rare items go later, once training is known."""
    found = visits(table, config.idle_minutes, keep_times=keep_times)
    parts = [found.sessions] + ([] if test is None else [visits(test, config.idle_minutes).sessions])
    digest = digest_of(*parts)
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
    lengths = found.sessions.lengths
    singles = sum(map(len, parts)) - len(past) - len(later)
    return SessionLog(
        name,
        past,
        later,
        {**(notes or {}), "sessions": f"{sum(map(len, parts)):,}, {found.note}", "test": how},
        dropped={**(dropped or {}), SINGLE: singles},
        digest=digest,
        raw=True,
        moments=None if found.moments is None else found.moments[np.repeat(lengths > 1, lengths)],
        timed=times is not None,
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
