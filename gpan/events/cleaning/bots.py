"""Sessions and users that are no one person: crawlers, pages that reload, and ids that many people share.

They are judged by their acts. An act is a click, or all the rows of one moment or one order, in any order.
Every limit also follows the log's own activity, so a log of long histories keeps them.
"""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpan.core.dataset import splitmix64
from gpan.core.sorting import counts_of, grouped_order, map_chunks
from gpan.events.cleaning.config import KEEP, CleaningConfig
from gpan.events.events import DAY, NAMED, SECOND, Events, Finding, hashes_of, is_coarse, listed
from gpan.events.moments import ORDER_SPAN, run_starts

MIN_ACTS_FOR_PACE, MIN_ACTS_FOR_RELOADS = 30, 50
SAMPLE_ROWS = 200_000
MAX_SHARE = 0.05
MIN_PAUSE = SECOND // 20
"""Rows that are closer are one act: a database writes an order's lines one after another."""


@dataclass(frozen=True)
class Limits:
    """What a person may do, however quiet the rest of the log is. Pauses are in nanoseconds."""

    pause: int = 2 * SECOND
    pause_quantile: float = 0.75
    """This quantile of their pauses is no shorter than `pause`: even a quick rater stops to look."""
    reload_pause: float = 90 * SECOND
    """After a longer pause, the same item is a song played again or a refill, and no reload."""
    daily_acts: int = 500
    """A day holds 480 songs of three minutes."""
    daily_rows: float = 2000
    """A real wholesaler's invoice has 1,100 lines."""
    acts: int = 500
    variety: float = 0.5
    """With fewer than this share of the items that a crowd would have, any number of acts is one person's."""


LIMITS = {3: Limits(3 * SECOND, 0.5, math.inf, 300, math.inf, 100, 0), 4: Limits()}
"""By `data.rules`."""


def bots(table: Events, config: CleaningConfig) -> Finding | None:
    """The cleaning rule for sessions or users with too many, too fast or too repetitive acts."""
    counts = counts_of(table.owners, len(table.owner_ids))
    chosen = counts >= MIN_ACTS_FOR_PACE
    if config.bots == KEEP or not chosen.any():
        return None
    sampled = _sample(table, np.flatnonzero(counts), config.rules)
    chosen[sampled] = True
    activity = _activity(table, chosen, config.rules)
    evidence = _evidence(table, activity, activity.loc[sampled], LIMITS[config.rules])
    why = pd.Series(np.select(list(evidence.values()), list(evidence), ""), activity.index)
    if not len(found := why.index[why != ""].to_numpy()):
        return None
    largest = found[np.lexsort((table.owner_texts(found), -counts[found]))[:NAMED]]
    names = [f"{table.owner_name(n)} ({counts[n]:,} events, {why[n]})" for n in largest]
    is_bot = np.zeros(len(counts), bool)
    is_bot[found] = True
    return Finding(is_bot[table.owners], f"{listed(names, len(found))}; data.bots=keep keeps them")


def _sample(table: Events, owners: NDArray[np.int64], rules: int) -> NDArray[np.int64]:
    """The `owners` that show what is usual. Their ids choose them, since their numbers follow the file."""
    step = math.ceil(len(table) / SAMPLE_ROWS)
    if rules > 3 and step > 1:
        owners = owners[np.argsort(hashes_of(table.owner_ids)[owners])]
    return owners[::step]


def _evidence(
    table: Events, activity: pd.DataFrame, sample: pd.DataFrame, limits: Limits
) -> dict[str, "pd.Series[bool]"]:
    """By each reason to drop an owner, whether it holds for the owners in `activity`."""
    usual = sample[["acts", "daily_acts", "daily_rows"]].quantile(0.9, interpolation="lower")
    acts = activity["acts"]
    reloading = (activity["reloads"] > 0.9) & (acts >= MIN_ACTS_FOR_RELOADS)

    exact = table.times is not None and "rating" not in table.columns and not is_coarse(table.times)
    fastest = min(limits.pause, np.nan_to_num(sample["median_pause"].median()) / 10) if exact else 0

    daily_acts = max(limits.daily_acts, 30 * usual["daily_acts"]) if table.times is not None else math.inf
    daily_rows = max(limits.daily_rows, 100 * usual["daily_rows"])

    most = max(limits.acts, 20 * usual["acts"], MAX_SHARE * len(table))
    if table.owner_role == "session" or table.times is None:  # a user's history may span years
        most = min(most, max(1000, 100 * usual["acts"]))
    variety = _variety(table, acts[acts > most]).reindex(acts.index)
    return {
        "reloading the same pages": reloading & (sample["reloads"].median() < 0.7),
        "faster than a person": (activity["pause"] < fastest) & (acts >= MIN_ACTS_FOR_PACE),
        f"over {daily_acts:,.0f} in one day": activity["daily_acts"] > daily_acts,
        "far more than any other": variety >= limits.variety,
        f"over {daily_rows:,.0f} rows in a day, or without times": activity["daily_rows"] > daily_rows,
    }


def _variety(table: Events, acts: "pd.Series[int]") -> "pd.Series[float]":
    """By owner: their distinct items, as a share of those in as many draws from the log as they have `acts`.

    A shared id is as varied as the crowd behind it. A regular has favourites.
    """
    if acts.empty:
        return acts.astype(float)
    rows = np.isin(table.owners, acts.index)
    distinct = pd.Series(table.items[rows]).groupby(table.owners[rows]).nunique()
    shares = counts_of(table.items, len(table.item_ids)) / len(table)
    return distinct / acts.map(lambda draws: (1 - (1 - shares) ** draws).sum())


def _activity(table: Events, chosen: NDArray[np.bool_], rules: int) -> pd.DataFrame:
    """By `chosen` owner: acts in all, acts and rows on the busiest day, pauses, and the share of reloads."""
    limits = LIMITS[rules]
    rows = np.flatnonzero(chosen[table.owners])
    owners = np.flatnonzero(chosen)
    order, lengths = grouped_order((np.cumsum(chosen, dtype=np.int32) - 1)[table.owners[rows]], len(owners))
    has_orders = table.is_basket and "session" in table.columns
    has_visits = table.owner_role == "user" and "session" in table.columns
    exact = table.times is not None and not is_coarse(table.times)

    def measure(some: slice, events: slice) -> pd.DataFrame:
        at = rows[order[events]]
        owner = np.repeat(np.arange(len(lengths[some])), lengths[some])
        time = np.zeros(len(at), np.int64) if table.times is None else table.times[at]
        if rules > 3 and has_orders:
            time = _times_of_orders(owner, table.columns["session"][at], time)
            by_time = np.lexsort((time, owner))
            at = at[by_time]
            time = time[by_time]
        begins_moment = run_starts(owner) | (np.diff(time, prepend=0) >= MIN_PAUSE)
        if rules == 3 or (table.times is None and not has_orders and not has_visits):
            begins_moment[:] = True
        begins_act = begins_moment
        if (has_orders or has_visits) and not exact:  # one date may hold many orders or visits
            acts = (np.cumsum(begins_moment) << 32) + table.columns["session"][at]
            begins_act = ~pd.Index(acts).duplicated()

        day = np.cumsum(run_starts(owner, time // DAY))
        first_rows = np.flatnonzero(run_starts(owner))
        moments = np.flatnonzero(begins_moment)
        items = np.add.reduceat(splitmix64(table.items[at].astype(np.uint64) + np.uint64(1)), moments)
        pace = _pace(owner[moments], time[moments], items, limits)
        if rules > 3 and table.times is None:  # only a pause tells a reload from a return
            pace["reloads"] = 0.0
        return pace.assign(
            acts=np.bincount(owner[begins_act]),
            daily_acts=np.maximum.reduceat(np.bincount(day, begins_act)[day], first_rows),
            daily_rows=np.maximum.reduceat(np.bincount(day)[day], first_rows),
        )

    return pd.concat(map_chunks(measure, lengths)).set_axis(owners)


def _times_of_orders(
    owner: NDArray[np.int64], order: NDArray[np.int32], time: NDArray[np.int64]
) -> NDArray[np.int64]:
    """`time`, in which each line of an order has that of its first."""
    first = pd.Series(time).groupby((owner << 32) + order).transform("min").to_numpy()
    return np.where((order >= 0) & (time - first <= ORDER_SPAN), first, time)


def _pace(
    owner: NDArray[np.int64], time: NDArray[np.int64], items: NDArray[np.uint64], limits: Limits
) -> pd.DataFrame:
    """By owner, from the `time` and a hash of the `items` of each of their moments: pauses and reloads."""
    is_second = ~run_starts(owner)
    is_third = is_second & np.roll(is_second, 1)
    repeats = ((items == np.roll(items, 1)) & is_second) | ((items == np.roll(items, 2)) & is_third)
    pause = np.diff(time, prepend=0)
    pauses = pd.Series(pause).where(is_second).groupby(owner)
    return pd.DataFrame(
        {
            "median_pause": pauses.median(),
            "pause": pauses.quantile(limits.pause_quantile),
            "reloads": np.bincount(owner, repeats & (pause <= limits.reload_pause)) / np.bincount(owner),
        }
    )
