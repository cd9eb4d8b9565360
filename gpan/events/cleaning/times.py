"""Times that a wrong clock wrote: in the future, or far from the rest of the log."""

import time

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpan.core.errors import InputError
from gpan.events.cleaning.config import AUTO, KEEP, CleaningConfig
from gpan.events.events import DAY, Events, Finding, format_time

FEW, MANY = 0.01, 0.25
"""Shares of the rows. Under `auto`, more than MANY are dropped only if the user says so."""
GAP_DAYS_FOR_FEW, GAP_DAYS = 7, 120
"""The shortest pause that sets rows apart. It must also be twice as long as the rest of the log."""
MAX_EARLY_SHARE = 0.05
"""More early rows than this are taken for an earlier season. They are only trained on, so they do no harm."""
MIN_TRAFFIC = 0.2
"""Days with this share of the main season's daily rows are ordinary, whatever pause sets them apart."""


def latest_possible() -> int:
    """The latest valid timestamp: a day from now, since a local time without its offset is read as UTC."""
    return time.time_ns() + DAY


def stray_times(table: Events, config: CleaningConfig) -> Finding | None:
    """The cleaning rule for rows dated in the future, or far from the rest of the log."""
    times = table.times
    if times is None or config.stray_times == KEEP:
        return None
    horizon = latest_possible()
    past = int(np.searchsorted(times, horizon, side="right"))
    if 2 * past < len(times):  # the log's dates have been shifted, or this machine's clock is wrong
        past = len(times)
    low, high = _main_range(times[:past], keep_seasons=config.rules > 3 and config.stray_times == AUTO)
    if high - low == len(times):
        return None
    rows = np.ones(len(times), bool)
    rows[low:high] = False
    usual, stray = times[~rows], times[rows]
    which = (
        f"dated {format_time(stray.min())} to {format_time(stray.max())}, where the others run from "
        f"{format_time(usual.min())} to {format_time(usual.max())}; the first is {table.first_of(rows)}"
    )
    if config.stray_times == AUTO and past - high > MANY * len(times):
        raise InputError(
            f"{table.name}: {rows.sum():,} of {len(rows):,} rows are {which}. If a clock was wrong, add "
            "--set data.stray_times=drop; if the log paused for that long, --set data.stray_times=keep."
        )
    return Finding(rows, f"{which} (data.stray_times=keep keeps them)")


def _main_range(times: NDArray[np.int64], *, keep_seasons: bool) -> tuple[int, int]:
    """Where the log proper starts and ends among the ascending `times`."""
    starts = np.searchsorted(times, np.arange(times[0] // DAY + 1, times[-1] // DAY + 1) * DAY)
    day = np.flatnonzero(np.diff(starts, prepend=0, append=len(times)))
    ends = starts[day[:-1]]
    share_up_to, gap = ends / len(times), np.diff(day)

    def is_long_gap(share_beyond: NDArray[np.float64], span: NDArray[np.int64]) -> NDArray[np.bool_]:
        return gap > np.maximum(2 * span, np.where(share_beyond <= FEW, GAP_DAYS_FOR_FEW, GAP_DAYS))

    # The span on the near side of a gap is measured to the median, and doubled: strays cannot stretch that.
    median = day[np.searchsorted(share_up_to, 0.5)]
    late = is_long_gap(1 - share_up_to, 2 * (day[:-1] - median)) & (day[:-1] >= median)
    early = is_long_gap(share_up_to, 2 * (median - day[1:])) & (share_up_to <= MAX_EARLY_SHARE)
    if keep_seasons and len(ordinary := _ordinary_days(times, day, ends)):
        early[ordinary[0] :] = False
        late[: ordinary[-1]] = False
    return int(ends[early][-1]) if early.any() else 0, int(ends[late][0]) if late.any() else len(times)


def _ordinary_days(
    times: NDArray[np.int64], day: NDArray[np.int64], ends: NDArray[np.int64]
) -> NDArray[np.int64]:
    """The places in `day` of those that belong to a season: 24 hours or more of ordinary traffic.

    `day` numbers the days that have rows, and `ends` are the rows at which each gives way to the next.
    """
    edges = np.concatenate([[0], ends, [len(times)]])
    days = pd.DataFrame({"rows": np.diff(edges), "first": times[edges[:-1]], "last": times[edges[1:] - 1]})
    seasons = days.groupby(np.cumsum(np.diff(day, prepend=0) > GAP_DAYS_FOR_FEW))
    is_long = seasons["last"].transform("max") - DAY >= seasons["first"].transform("min")
    traffic = seasons["rows"].transform("median").to_numpy()
    usual = traffic[np.searchsorted(ends, len(times) // 2, side="right")]
    return np.flatnonzero(is_long & (traffic >= MIN_TRAFFIC * usual))
