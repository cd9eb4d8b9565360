"""The neighbours of each item that the reranker reads."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array

from gpan.core.histories import Histories
from gpan.sessions.counting import Matrix
from gpan.sessions.item_knn import MAX_HISTORY, Neighbours, row_blocks, shared_users, user_item_matrix

__all__ = ["MAX_HISTORY", "Neighbours", "nearby_events", "shared_users", "user_item_matrix"]

REACH = 5
"""Events further apart than this in a history do not follow one another."""


def nearby_events(histories: Histories, items: int, *, both_ways: bool) -> Iterator[Matrix]:
    """Blocks of rows: how often an item closely follows another, or with `both_ways` is near it."""
    user, item, _ = histories.host_entries()
    by_item, counts = item.argsort(kind="stable"), np.bincount(item, minlength=items)
    starts, scale = np.concatenate([[0], counts.cumsum()]), (counts + 1.0) ** -0.5
    steps = np.array([step for step in range(-REACH if both_ways else 1, REACH + 1) if step])
    for first, last in row_blocks(counts * len(steps)):
        at = by_item[starts[first] : starts[last], None]
        inside = (
            (user.take(at + steps, mode="clip") == user[at]) & (at + steps >= 0) & (at + steps < len(item))
        )
        event, step = inside.nonzero()
        row, column = item[at[event, 0]], item[at[event, 0] + steps[step]]
        weight = (scale[row] * scale[column] / np.abs(steps[step])).astype(np.float32)
        yield csr_array((weight, (row - first, column)), shape=(last - first, items))
