"""Moments: the lines of one order, or the events of one session or user at one exact time.

A moment's rows are a set. Exports often sort them by item, and a model would learn that sort order. So each
moment gets a pseudo-random order of its own, which depends on nothing but its items.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpan.core.dataset import hash_ids, splitmix64
from gpan.core.sorting import CHUNK_SIZE, last_indices, map_chunks, stable_order
from gpan.events.events import MINUTE, Events, hashes_of, is_coarse

SETS = "sets"
"""The key of a model's `sizes` that is 1 if its log was mostly sets. A list of items is then one too."""
MIN_SET_SHARE = 2 / 3
"""That takes this share of the steps from an event to its owner's next to stay within a moment."""
ORDER_SPAN = 60 * MINUTE
"""A line that is this much later than its order's first was added on another occasion."""
SORTED_SHARE = 0.95
MIN_SORTED_STEPS = 30
SAMPLE_ROWS = 200_000


def set_order(moments: NDArray[Any], items: NDArray[np.uint64], *details: NDArray[Any]) -> NDArray[np.int64]:
    """The order that sorts events by `moments`, and each moment's by a hash of the item and a salt.

    `items` are hashes of ids. The salt is their sum over the moment, so that no item is first in all moments.
    `details`, such as a type, order a moment's events on the same item.
    """
    order = np.lexsort((*details, items, moments))
    moments = moments[order]
    items = items[order]
    starts = np.flatnonzero(run_starts(moments))
    salt = np.add.reduceat(items, starts).repeat(np.diff(starts, append=len(items)))
    occurrence = np.arange(len(items)) - _run_heads(moments, items)
    keys = splitmix64(splitmix64(items + occurrence.astype(np.uint64)) ^ salt)
    return order[np.lexsort((keys, moments))]


def as_set(ids: list[str]) -> list[str]:
    """The items of a query in the order that a moment with these items has."""
    items = np.array(ids, object)
    return list(items[set_order(np.zeros(len(ids)), hash_ids(items))])


def run_starts(*columns: NDArray[Any]) -> NDArray[np.bool_]:
    """For each row, whether it differs from the one before in any column."""
    starts = np.zeros(len(columns[0]), bool)
    starts[:1] = True
    for column in columns:
        starts[1:] |= column[1:] != column[:-1]
    return starts


def chunks_of_time(times: NDArray[np.int64]) -> NDArray[np.int64]:
    """The lengths of chunks of the ascending `times` that keep equal ones together."""
    edges = np.unique(np.searchsorted(times, times[::CHUNK_SIZE]))
    return np.asarray(np.diff(edges, append=len(times)), np.int64)


def has_moments(table: Events) -> bool:
    """Whether the columns tell the moments: by orders' ids, by exact times, or by dates and steps."""
    if table.is_basket and "session" in table.columns:
        return True
    return table.times is not None and ("order" in table.columns or not is_coarse(table.times))


def ties_are_sets(table: Events) -> bool:
    """Whether, in a whole log that is in order of time, the order of rows with equal times means nothing.

    With only dates or no times it is taken as the order of the clicks, unless it follows the items' ids.
    """
    if has_moments(table) or "order" in table.columns:
        return has_moments(table)
    if "rating" in table.columns and table.times is None:  # only the rows say which rating replaces which
        return False
    rows = stable_order(table.owners[:SAMPLE_ROWS])
    visit = [table.columns[role][rows] for role in ("user", "session") if role in table.columns]
    times = np.zeros(len(rows), np.int64) if table.times is None else table.times[rows]
    tied = ~run_starts(*visit, times)[1:]
    if (times % (15 * MINUTE)).any():  # whole minutes: clicks run on into the next minute, and orders do not
        next_minute = ~run_starts(*visit)[1:] & (np.diff(times) == MINUTE)
        if tied.sum() > 10 * next_minute.sum():
            return True
    items = table.items[rows]
    tied &= np.diff(items) != 0
    return bool(tied.sum() >= MIN_SORTED_STEPS) and follows_ranks(items, tied, id_ranks(table.item_ids))


def id_ranks(ids: NDArray[np.object_]) -> list[NDArray[Any]]:
    """The ways to sort these ids: as text, and as numbers."""
    texts = pd.Series(ids, dtype="str")
    return [texts.rank().to_numpy(), pd.to_numeric(texts, errors="coerce").to_numpy(float)]


def follows_ranks(items: NDArray[Any], steps: NDArray[np.bool_], ranks: Iterable[NDArray[Any]]) -> bool:
    """Whether nearly all flagged `steps` from one of `items` to the next go up one of `ranks`, or down."""
    rises = (np.diff(rank[items])[steps] for rank in ranks)
    return any(max((rise >= 0).sum(), (rise <= 0).sum()) >= SORTED_SHARE * len(rise) for rise in rises)


def sort_moments(table: Events) -> None:
    """Put rows that are in order of time into an order that owes nothing to the file's order of equal times.

    It adds the column `moment`, which ascends, and sets `mostly_sets`.
    """
    columns = table.columns
    if table.times is None or (table.is_basket and "session" in columns):
        _join_lines(table)
    when = [columns[role] for role in ("time", "order") if role in columns]
    items = hash_ids(table.item_ids)
    owner_ranks = last_indices(np.argsort(hashes_of(table.owner_ids)), len(table.owner_ids))
    type_hashes = hash_ids(np.array(table.type_names, object))
    moments = np.empty(len(table), np.int32)

    def sort(_: slice, rows: slice) -> int:
        own = {role: column[rows] for role, column in columns.items()}
        keys = (_run_heads(*(column[rows] for column in when)) << 32) + owner_ranks[table.owners[rows]]
        order = stable_order(keys)
        heads = _run_heads(keys[order])
        tied = np.flatnonzero(np.bincount(heads)[heads] > 1)
        at = order[tied]
        details = [own["rating"][at]] if "rating" in own else []
        details += [type_hashes[own["type"][at]]] if "type" in own else []
        order[tied] = at[set_order(heads[tied], items[own["item"][at]], *details)]
        for column in own.values():
            column[:] = column[order]
        moments[rows] = rows.start + heads
        return int((heads != np.arange(len(heads))).sum())

    for role, column in columns.items():
        columns[role] = np.require(column, requirements="W")
    ties = sum(map_chunks(sort, chunks_of_time(when[0])))
    steps = len(table) - (last_indices(table.owners, len(table.owner_ids)) >= 0).sum()
    table.mostly_sets = bool(ties > MIN_SET_SHARE * steps)
    columns.pop("order", None)
    columns["moment"] = moments


def _join_lines(table: Events) -> None:
    """Bring an order's lines together: they get the time of its first, or else that row as their `order`."""
    columns = table.columns
    sessions = columns.get("session", np.zeros(len(table), np.int32))
    orders, distinct = pd.factorize((table.owners.astype(np.int64) << 32) + sessions)
    first = (len(table) - 1 - last_indices(orders[::-1], len(distinct)))[orders]
    first = np.where(sessions < 0, np.arange(len(table), dtype=np.int32), first)
    columns.pop("order", None)
    if (times := table.times) is None:
        columns["order"] = first
        table.keep(stable_order(first))
    else:
        columns["time"] = np.where(times - times[first] <= ORDER_SPAN, times[first], times)
        table.sort_by_time()


def _run_heads(*columns: NDArray[Any]) -> NDArray[np.int64]:
    """For each row, the first of the equal rows that stand together with it."""
    return np.maximum.accumulate(np.arange(len(columns[0])) * run_starts(*columns))
