"""Sessions and users that are no one person: crawlers, pages that reload, and ids that many people share.

Every limit follows the log's own activity, so a log of long histories keeps them.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpan.cleaning.config import KEEP, CleaningConfig
from gpan.cleaning.events import DAY, NAMED, SECOND, EventTable, Finding, is_coarse, listed

FEWEST_FOR_PACE, FEWEST_FOR_RELOADS, FEWEST_FOR_SIZE = 30, 50, 100
SAMPLE_ROWS = 200_000
FASTEST_GAP = 3 * SECOND
MOST_SHARE = 0.05


@dataclass(frozen=True)
class Limits:
    """For one owner. "Usual" is what nine owners in ten stay under."""

    total: float
    daily: float
    gap: float
    """The median pause, in nanoseconds, under which an owner is too fast to be a person."""
    reloads: float

    @classmethod
    def of(cls, table: EventTable, counts: NDArray[np.int64]) -> Self:
        usual, step = _usual(counts[counts > 0]), math.ceil(len(table) / SAMPLE_ROWS)
        sample = _activity(table, table.owners % step == table.owners[0] % step)
        total, daily, gap = max(FEWEST_FOR_SIZE, 20 * usual, MOST_SHARE * len(table)), np.inf, 0.0
        if table.owner_role == "session" or table.times is None:  # a user's history may span years
            total = min(total, max(1000, 100 * usual))
        if table.times is not None:
            daily = max(300, 30 * _usual(sample["daily"].to_numpy()))
            if "rating" not in table.rows and not is_coarse(table.times):
                gap = min(FASTEST_GAP, np.nan_to_num(sample["gap"].median()) / 10)
        return cls(total, daily, gap, 0.9 if sample["reloads"].median() < 0.7 else 1)


def bots(table: EventTable, config: CleaningConfig) -> Finding | None:
    counts = np.bincount(table.owners)
    if config.bots == KEEP or counts.max() < FEWEST_FOR_PACE:
        return None
    limits = Limits.of(table, counts)
    found = _activity(table, (counts >= FEWEST_FOR_PACE)[table.owners]).sort_values("total", ascending=False)
    evidence = {
        "reloading the same pages": (found["reloads"] > limits.reloads)
        & (found["total"] >= FEWEST_FOR_RELOADS),
        "faster than a person": found["gap"] < limits.gap,
        f"over {limits.daily:,.0f} in one day": found["daily"] > limits.daily,
        "far more than any other": found["total"] > limits.total,
    }
    why = pd.Series(np.select(list(evidence.values()), list(evidence), ""), found.index)
    if not len(why := why[why != ""]):
        return None
    names = [f"{table.owner_name(n)} ({counts[n]:,} events, {why[n]})" for n in why.index[:NAMED]]
    is_bot = np.zeros(len(counts), bool)
    is_bot[why.index] = True
    return Finding(is_bot[table.owners], f"{listed(names, len(why))}; data.bots=keep keeps them")


def _usual(counts: NDArray[np.int64]) -> float:
    return float(np.quantile(counts, 0.9, method="lower"))


def _activity(table: EventTable, rows: NDArray[np.bool_]) -> pd.DataFrame:
    """By owner of `rows`: events in all and on the busiest day, median pause, and share of reloads."""
    times = np.nan if table.times is None else table.times[rows]
    events = pd.DataFrame({"owner": table.owners[rows], "item": table.items[rows], "time": times})
    events = events.sort_values("time", kind="stable")
    own = events.groupby("owner")
    reloaded = (own["item"].shift(1) == events["item"]) | (own["item"].shift(2) == events["item"])
    days = events.groupby(["owner", events["time"] // DAY]).size()
    return pd.DataFrame(
        {
            "total": own.size(),
            "daily": days.groupby(level=0).max(),
            "gap": own["time"].diff().groupby(events["owner"]).median(),
            "reloads": reloaded.groupby(events["owner"]).mean(),
        }
    )
