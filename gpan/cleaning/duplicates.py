"""Rows that were exported, or tracked, more than once."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpan.cleaning.config import KEEP, CleaningConfig
from gpan.cleaning.events import DAY, EventTable, Finding, is_coarse

MOST_TIES = 0.1
"""Where more of a session's different clicks share their time, times cannot tell a repeat from a copy."""
FEWEST_TO_JUDGE = 20
"""Distinct rows of a day. Among so many, it is no accident if every one comes twice."""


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
        rows, why = _copies_of_whole_days(table), "every row of their day is there more than once"
    if not rows.any():
        return None
    return Finding(rows, f"{why}; the first is {table.first_of(rows)} (data.duplicates=keep keeps them)")


def _times_tell_clicks_apart(distinct: EventTable) -> bool:
    when = [role for role in ("time", "order") if role in distinct.rows]
    if not when or (when == ["time"] and is_coarse(distinct.rows["time"].to_numpy())):
        return False
    return bool(_repeats(distinct.rows, [distinct.owner_role, *when]).mean() <= MOST_TIES)


def _copies_of_whole_days(table: EventTable) -> NDArray[np.bool_]:
    """Where each row of a day comes n times or a multiple of n, all but one in n. Real repeats stay."""
    same = table.rows.groupby(list(table.rows.columns), observed=True, sort=False)
    row, nth = same.ngroup().to_numpy(), same.cumcount().to_numpy()
    count, day = np.bincount(row)[row], np.zeros(len(row), np.int64)
    if table.times is not None:
        day = pd.factorize(table.times // DAY)[0]
    copies = np.zeros(day.max() + 1, np.int64)
    np.gcd.at(copies, day[nth == 0], count[nth == 0])
    copies[np.bincount(day[nth == 0]) < FEWEST_TO_JUDGE] = 1
    # Copies stand in blocks (a file given twice) or side by side (a join). Either way, the order stays.
    first = np.flatnonzero(nth == 0)[row]
    beside = (np.arange(len(row)) - first == 1)[nth == 1].mean() > 0.5
    return np.asarray(nth % copies[day] > 0 if beside else nth >= count // copies[day])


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
