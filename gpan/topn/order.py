"""The order that a log of users' events is split in: what is held out stands last."""

import numpy as np
import pandas as pd

from gpan.cleaning.config import AUTO
from gpan.core.dataset import splitmix64
from gpan.core.errors import InputError
from gpan.core.sorting import stable_order
from gpan.ratings.rows import Rows
from gpan.ratings.user_log import why_not_by_time

TIME, USER, LAST, RANDOM = "time", "user", "last", "random"
IN_WORDS = {
    TIME: "by time",
    USER: "by each user's latest events",
    LAST: "by each user's last event",
    RANDOM: "at random (seeded)",
}
SORTED_SHARE = 0.95
SAMPLE_ROWS = 200_000


def choose_order(name: str, rows: Rows, split: str) -> tuple[str, str]:
    """For rows that are oldest first: the order that `data.split` means, and that in words."""
    if split == TIME and rows.time is None:
        raise InputError(f"data.split=time needs times, and {name} has none. Choose user, last or random.")
    if split != AUTO:
        return split, IN_WORDS[split]
    if rows.time is not None:
        order = USER if (why := why_not_by_time(rows)) else TIME
    elif _is_sorted_by_item(rows[:SAMPLE_ROWS]):
        order, why = RANDOM, ", since there are no times and the rows are sorted by item (data.split)"
    else:
        order, why = USER, ", in the order of the rows (data.split)"
    return order, IN_WORDS[order] + why


def in_order(rows: Rows, order: str) -> Rows:
    """Rows that are oldest first, in that `order`."""
    if order == RANDOM:
        occurrence = pd.Series(pairs := rows.pairs()).groupby(pairs).cumcount().to_numpy()
        return rows[np.argsort(pairs ^ splitmix64(occurrence.astype(np.uint64)))]
    if order == LAST:  # a user's first event is never held out
        by_user = pd.Series(rows.user).groupby(rows.user)
        following = by_user.cumcount(ascending=False).to_numpy()
        return rows[stable_order(-np.where(by_user.cumcount().to_numpy() == 0, len(rows), following))]
    return rows.by_position_in_history() if order == USER else rows


def _is_sorted_by_item(rows: Rows) -> bool:
    """Whether nearly every user's rows follow one order of the items. That says nothing of time."""
    by_user = stable_order(rows.user)
    item, same_user = rows.item[by_user], np.diff(rows.user[by_user]) == 0
    ids = pd.Series(rows.item_ids, dtype="str")
    first_seen = pd.Index(pd.unique(rows.item)).get_indexer(pd.RangeIndex(len(ids)))
    ranks = ids.rank().to_numpy(), pd.to_numeric(ids, errors="coerce").to_numpy(float), first_seen
    steps = (np.diff(rank[item])[same_user] for rank in ranks)
    return any(max((step >= 0).sum(), (step <= 0).sum()) >= SORTED_SHARE * len(step) for step in steps)
