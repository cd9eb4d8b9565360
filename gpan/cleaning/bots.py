"""Sessions and users that are no one person: crawlers, pages that reload, and ids that many people share.

Every limit follows the log's own activity, so a log of long histories keeps them.
"""

import math

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpan.cleaning.config import KEEP, CleaningConfig
from gpan.core.event_table import DAY, NAMED, SECOND, EventTable, Finding, is_coarse, listed
from gpan.core.sorting import counts_of, grouped_order, map_chunks

MIN_EVENTS_FOR_PACE, MIN_EVENTS_FOR_RELOADS, MIN_EVENTS_FOR_SIZE = 30, 50, 100
SAMPLE_ROWS = 200_000
FASTEST_GAP = 3 * SECOND
MAX_EVENT_SHARE = 0.05


def bots(table: EventTable, config: CleaningConfig) -> Finding | None:
    """The cleaning rule for sessions or users with too many, too fast or too repetitive events."""
    if (
        config.bots == KEEP
        or (counts := counts_of(table.owners, len(table.owner_ids))).max() < MIN_EVENTS_FOR_PACE
    ):
        return None
    sampled = np.flatnonzero(counts)[:: math.ceil(len(table) / SAMPLE_ROWS)]
    chosen = counts >= MIN_EVENTS_FOR_PACE
    chosen[sampled] = True
    found = _activity(table, chosen)
    sample, found = found.loc[sampled], found[found["total"] >= MIN_EVENTS_FOR_PACE]
    usual, daily = _percentile_90(sample["total"]), max(300, 30 * _percentile_90(sample["daily"]))
    total = max(MIN_EVENTS_FOR_SIZE, 20 * usual, MAX_EVENT_SHARE * len(table))
    if table.owner_role == "session" or table.times is None:  # a user's history may span years
        total = min(total, max(1000, 100 * usual))
    exact = table.times is not None and "rating" not in table.columns and not is_coarse(table.times)
    fastest = min(FASTEST_GAP, np.nan_to_num(sample["gap"].median()) / 10) if exact else 0
    reloading = (found["reloads"] > 0.9) & (found["total"] >= MIN_EVENTS_FOR_RELOADS)
    evidence = {
        "reloading the same pages": reloading & (sample["reloads"].median() < 0.7),
        "faster than a person": found["gap"] < fastest,
        f"over {daily:,.0f} in one day": (found["daily"] > daily) & (table.times is not None),
        "far more than any other": found["total"] > total,
    }
    found = found.assign(why=np.select(list(evidence.values()), list(evidence), ""))
    why = found[found["why"] != ""].sort_values("total", ascending=False)["why"]
    if not len(why):
        return None
    names = [f"{table.owner_name(n)} ({counts[n]:,} events, {why[n]})" for n in why.index[:NAMED]]
    is_bot = np.zeros(len(counts), bool)
    is_bot[why.index] = True
    return Finding(is_bot[table.owners], f"{listed(names, len(why))}; data.bots=keep keeps them")


def _percentile_90(counts: "pd.Series[int]") -> float:
    """The count that nine sessions or users in ten stay under."""
    return float(counts.quantile(0.9, interpolation="lower"))


def _activity(table: EventTable, chosen: NDArray[np.bool_]) -> pd.DataFrame:
    """By `chosen` owner: events in all and on the busiest day, median pause, and share of reloads."""
    rows, owners = np.flatnonzero(chosen[table.owners]), np.flatnonzero(chosen)
    order, lengths = grouped_order((np.cumsum(chosen, dtype=np.int32) - 1)[table.owners[rows]], len(owners))

    def measure(some: slice, events: slice) -> pd.DataFrame:
        at, sizes = rows[order[events]], lengths[some]
        item, time = table.items[at], np.zeros(len(at), np.int64) if table.times is None else table.times[at]
        owner, starts = np.repeat(np.arange(len(sizes)), sizes), np.cumsum(sizes) - sizes
        place = np.arange(len(at)) - starts[owner]
        reloaded = ((item == np.roll(item, 1)) & (place > 0)) | ((item == np.roll(item, 2)) & (place > 1))
        day = np.cumsum((place == 0) | (np.diff(time // DAY, prepend=0) != 0))
        gaps = pd.Series(np.diff(time, prepend=0)).where(place > 0).groupby(owner).median().to_numpy()
        daily, reloads = (
            np.maximum.reduceat(np.bincount(day)[day], starts),
            np.bincount(owner, reloaded) / sizes,
        )
        return pd.DataFrame({"total": sizes, "daily": daily, "gap": gaps, "reloads": reloads}, owners[some])

    return pd.concat(map_chunks(measure, lengths))
