"""Rows that were exported, or tracked, more than once."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpan.core.sorting import map_chunks, stable_order
from gpan.events.cleaning.config import KEEP, CleaningConfig
from gpan.events.events import DAY, SECOND, Events, Finding, is_coarse
from gpan.events.moments import chunks_of_time, run_starts

MAX_TIE_SHARE = 0.1
"""The share of a session's distinct clicks with equal times above which a repeat looks like a copy."""
MIN_COPIED_SESSIONS, MIN_COPIED_SHARE = 10, 0.15
"""The number and the share of a day's sessions that are too many to repeat every row by chance."""
ECHO_SPAN = 3 * SECOND // 4
"""The same event again in less than this is a tag that fired twice, or a double click. People take longer."""


def duplicates(table: Events, config: CleaningConfig) -> Finding | None:
    """The cleaning rule for duplicate rows. Without exact times, only copies of whole sessions count."""
    if config.duplicates == KEEP or not (rows := _repeats(table.key_columns)).any():
        return None
    if "rating" in table.columns or _times_tell_clicks_apart(table, int(rows.sum())):
        return _finding(table, rows, "they repeat an earlier row")
    return _finding(table, _copies_of_sessions(table), "every row of their sessions is there more than once")


def echoes(table: Events, config: CleaningConfig) -> Finding | None:
    """The cleaning rule for rows that repeat one of an instant before, in all but time and step."""
    times = table.times
    if config.duplicates == KEEP or config.rules == 3 or times is None:
        return None
    columns = [column for role, column in table.key_columns.items() if role not in ("time", "order")]
    is_echo = np.zeros(len(table), bool)

    def mark(_: slice, chunk: slice) -> None:
        first = int(np.searchsorted(times, times[chunk.start] - ECHO_SPAN))
        if not (times[first : chunk.stop] % SECOND).any():
            return
        # Equal rows come together, in order of time. A shortened digest sorts in one pass.
        rows = first + stable_order(_digest(columns, slice(first, chunk.stop)) >> 20)
        is_other = run_starts(*(column[rows] for column in columns))
        pause = np.diff(times[rows], prepend=0)
        begins_tie = is_other | (pause > 0)
        found = (~is_other & (pause < ECHO_SPAN))[begins_tie][np.cumsum(begins_tie) - 1]
        is_echo[rows[found & (rows >= chunk.start)]] = True

    list(map_chunks(mark, chunks_of_time(times)))
    return _finding(table, is_echo, f"they repeat an event within {ECHO_SPAN / SECOND:g} seconds")


def _finding(table: Events, rows: NDArray[np.bool_], why: str) -> Finding | None:
    if not rows.any():
        return None
    return Finding(rows, f"{why}; the first is {table.first_of(rows)} (data.duplicates=keep keeps them)")


def _times_tell_clicks_apart(table: Events, repeats: int) -> bool:
    when = [role for role in ("time", "order") if role in table.columns]
    if not when or (when == ["time"] and is_coarse(table.columns["time"])):
        return False
    ties = _repeats({role: table.columns[role] for role in (table.owner_role, *when)}).sum() - repeats
    return bool(ties <= MAX_TIE_SHARE * (len(table) - repeats))


def _copies_of_sessions(table: Events) -> NDArray[np.bool_]:
    """Where every row of a session comes n times or a multiple of n, all but one in n. Real repeats stay.

    A visitor may do that by chance, so it counts only on days when many sessions do.
    """
    same = pd.DataFrame(table.key_columns, copy=False).groupby(list(table.key_columns), sort=False)
    row, nth = same.ngroup().to_numpy(), same.cumcount().to_numpy()
    count, first = np.bincount(row)[row], np.flatnonzero(nth == 0)
    day = np.zeros(len(row), np.int64) if table.times is None else pd.factorize(table.times // DAY)[0]
    session = pd.factorize((day << 32) + table.owners)[0]
    copies, session_day = np.zeros((2, session.max() + 1), np.int64)
    np.gcd.at(copies, session[first], count[first])
    session_day[session] = day
    usual = np.ones(day.max() + 1, np.int64)
    multi_row = np.bincount(session[first]) > 1
    for number, found in pd.Series(copies[multi_row]).groupby(session_day[multi_row]):
        if (found > 1).sum() >= max(MIN_COPIED_SESSIONS, MIN_COPIED_SHARE * len(found)):
            usual[number] = found[found > 1].mode()[0]
    n = np.where(copies % usual[session_day], 1, usual[session_day])[session]
    # Copies stand in blocks (a file given twice) or side by side (a join). Either way, the order stays.
    interleaved = (np.arange(len(row)) - first[row] == 1)[nth == 1].mean() > 0.8
    return np.asarray(nth % n > 0 if interleaved else nth >= count // n)


def _repeats(columns: Mapping[str, NDArray[Any]]) -> NDArray[np.bool_]:
    """pandas' `duplicated`, many times as fast, for rows that are in order of `time` if they have one.

    Equal rows then lie in one chunk of time, and a sort of their digests leaves few of them to compare.
    """
    count, times = len(next(iter(columns.values()))), columns.get("time")
    repeats = np.zeros(count, bool)

    def mark(_: slice, rows: slice) -> None:
        digest = _digest(columns.values(), rows)
        ordered = np.sort(digest)
        if len(twice := ordered[1:][ordered[1:] == ordered[:-1]]):
            candidates = rows.start + np.flatnonzero(pd.Series(digest, copy=False).isin(twice))
            frame = pd.DataFrame({role: column[candidates] for role, column in columns.items()})
            repeats[candidates] = frame.duplicated()

    list(map_chunks(mark, np.array([count]) if times is None else chunks_of_time(times)))
    return repeats


def _digest(columns: Iterable[NDArray[Any]], rows: slice) -> NDArray[np.int64]:
    digest = np.zeros(rows.stop - rows.start, np.int64)
    for values in columns:
        digest += (values[rows] + 0.0).view(np.int64) if values.dtype == float else values[rows]
        digest *= 0x5E3779B97F4A7C15
    return digest
