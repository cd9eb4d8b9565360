"""Rows that were exported, or tracked, more than once."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpan.cleaning.config import KEEP, CleaningConfig
from gpan.cleaning.events import DAY, EventTable, Finding, is_coarse

MOST_TIES = 0.1
"""Where more of a session's different clicks share their time, times cannot tell a repeat from a copy."""
FEWEST_COPIED, LEAST_COPIED = 10, 0.15
"""The number and the share of a day's sessions that are too many to repeat every row by chance."""


def duplicates(table: EventTable, config: CleaningConfig) -> Finding | None:
    if config.duplicates == KEEP:
        return None
    columns = list(table.rows.columns)
    rows = _repeats(table.rows, columns)
    if not rows.any():
        return None
    if "rating" in columns or _times_tell_clicks_apart(table.without(rows)):
        why = "they repeat an earlier row"
    else:
        rows, why = _copies_of_sessions(table), "every row of their sessions is there more than once"
    if not rows.any():
        return None
    return Finding(rows, f"{why}; the first is {table.first_of(rows)} (data.duplicates=keep keeps them)")


def _times_tell_clicks_apart(distinct: EventTable) -> bool:
    when = [role for role in ("time", "order") if role in distinct.rows]
    if not when or (when == ["time"] and is_coarse(distinct.rows["time"].to_numpy())):
        return False
    return bool(_repeats(distinct.rows, [distinct.owner_role, *when]).mean() <= MOST_TIES)


def _copies_of_sessions(table: EventTable) -> NDArray[np.bool_]:
    """Where every row of a session comes n times or a multiple of n, all but one in n. Real repeats stay.

    A visitor may do that by chance, so it counts only on days when many sessions do.
    """
    same = table.rows.groupby(list(table.rows.columns), observed=True, sort=False)
    row, nth = same.ngroup().to_numpy(), same.cumcount().to_numpy()
    count, first = np.bincount(row)[row], np.flatnonzero(nth == 0)
    day = np.zeros(len(row), np.int64) if table.times is None else pd.factorize(table.times // DAY)[0]
    session = pd.factorize((day << 32) + table.owners)[0]
    copies, session_day = np.zeros((2, session.max() + 1), np.int64)
    np.gcd.at(copies, session[first], count[first])
    session_day[session] = day
    usual = np.ones(day.max() + 1, np.int64)
    telling = np.bincount(session[first]) > 1
    for number, found in pd.Series(copies[telling]).groupby(session_day[telling]):
        if (found > 1).sum() >= max(FEWEST_COPIED, LEAST_COPIED * len(found)):
            usual[number] = found[found > 1].mode()[0]
    n = np.where(copies % usual[session_day], 1, usual[session_day])[session]
    # Copies stand in blocks (a file given twice) or side by side (a join). Either way, the order stays.
    beside = (np.arange(len(row)) - first[row] == 1)[nth == 1].mean() > 0.8
    return np.asarray(nth % n > 0 if beside else nth >= count // n)


def _repeats(rows: pd.DataFrame, columns: Sequence[str]) -> NDArray[np.bool_]:
    """`rows.duplicated(columns)`, several times as fast: a sort of digests leaves few rows to compare."""
    digest = np.zeros(len(rows), np.uint64)
    for name in columns:
        values = (rows[name].cat.codes if rows[name].dtype == "category" else rows[name]).to_numpy()
        digest += (values + 0.0 if values.dtype == float else values.astype(np.int64)).view(np.uint64)
        digest *= np.uint64(0x9E3779B97F4A7C15)
    ordered, repeats = np.sort(digest), np.zeros(len(rows), bool)
    if len(twice := ordered[1:][ordered[1:] == ordered[:-1]]):
        suspects = pd.Series(digest, copy=False).isin(twice).to_numpy()
        repeats[suspects] = rows[suspects].duplicated(list(columns)).to_numpy()
    return repeats
