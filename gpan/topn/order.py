"""The order that a log of users' events is split in: what is held out stands last."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpan.cleaning.config import AUTO
from gpan.core.dataset import splitmix64
from gpan.core.errors import InputError
from gpan.core.sorting import stable_order
from gpan.events.moments import SAMPLE_ROWS, follows_ranks, id_ranks
from gpan.ratings.rows import Rows
from gpan.ratings.user_log import why_not_by_time

TIME, USER, LAST, RANDOM = "time", "user", "last", "random"
IN_WORDS = {
    TIME: "by time",
    USER: "by each user's latest events",
    LAST: "by each user's last event",
    RANDOM: "at random (seeded)",
}


def choose_order(name: str, rows: Rows, split: str, *, sets: bool) -> tuple[str, str]:
    """For rows that are oldest first: the order that `data.split` means, and that in words."""
    if split == TIME and rows.time is None:
        raise InputError(f"data.split=time needs times, and {name} has none. Choose user, last or random.")
    if split != AUTO:
        return split, IN_WORDS[split]
    if rows.time is not None:
        order = USER if (why := why_not_by_time(rows)) else TIME
    elif rows.moment is None and (sets or _is_sorted_by_item(rows[:SAMPLE_ROWS])):
        order, why = RANDOM, ", since there are no times and the rows are sorted by item (data.split)"
    else:
        order, why = USER, ", in the order of the rows (data.split)"
    return order, IN_WORDS[order] + why


def in_order(rows: Rows, order: str) -> Rows:
    """Rows that are oldest first, in that `order`. A moment stays whole, and counts as one event."""
    if order == TIME:
        return rows
    starts = rows.moment_starts()
    lengths = np.diff(starts, append=len(rows))
    places = np.empty(len(starts), np.int64)
    places[_order_of(rows[starts], order)] = np.arange(len(starts))
    return rows[stable_order(places.repeat(lengths))]


def last_moments(rows: Rows) -> int:
    """For rows in the order LAST: how many are in the last moment of a user who has several."""
    starts = np.append(rows.moment_starts(), len(rows))
    returning = (np.bincount(rows.user[starts[:-1]]) > 1).sum()
    return int(len(rows) - starts[-1 - returning])


def _order_of(rows: Rows, order: str) -> NDArray[np.int64]:
    if order == RANDOM:
        occurrence = pd.Series(pairs := rows.pairs()).groupby(pairs).cumcount().to_numpy()
        return np.argsort(pairs ^ splitmix64(occurrence.astype(np.uint64)))
    if order == LAST:  # a user's first event is never held out
        by_user = pd.Series(rows.user).groupby(rows.user)
        following = by_user.cumcount(ascending=False).to_numpy()
        return stable_order(-np.where(by_user.cumcount().to_numpy() == 0, len(rows), following))
    return rows.by_position_in_history()


def _is_sorted_by_item(rows: Rows) -> bool:
    """Whether nearly every user's rows follow one order of the items. That says nothing of time."""
    by_user = stable_order(rows.user)
    item, same_user = rows.item[by_user], np.diff(rows.user[by_user]) == 0
    first_seen = pd.Index(pd.unique(rows.item)).get_indexer(pd.RangeIndex(len(rows.item_ids)))
    return follows_ranks(item, same_user, [*id_ranks(rows.item_ids), first_seen])
