"""Counts which items are clicked near one another, and after one another."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from gpan.core.sorting import stable_order
from gpan.sessions.counting import Matrix, filter_entries, rows_of, top_per_row

REACH = 10
"""Clicks further apart than this are no pair."""

PARTNERS = 64
"""Co-clicked items kept for each item."""

NEAR_SHRINK, NEXT_SHRINK = 2.0, 5.0

CHUNK_CLICKS = 1 << 17


def co_clicks(
    session: NDArray[np.int64], item: NDArray[np.int64], decay: NDArray[np.float64], items: int
) -> list[Matrix]:
    """The rows of an [items, items] matrix, in blocks that bound the memory, from every click of a log."""
    by_item = stable_order(item)
    starts = np.concatenate([[0], np.bincount(item, minlength=items).cumsum()])
    edges = np.unique([0, *item[by_item[::CHUNK_CLICKS]], items])
    return [
        _pairs(by_item[starts[low] : starts[high]], session, item, decay, range(low, high), items)
        for low, high in pairwise(edges)
    ]


def _pairs(
    at: NDArray[np.int64],
    session: NDArray[np.int64],
    item: NDArray[np.int64],
    decay: NDArray[np.float64],
    rows: range,
    items: int,
) -> Matrix:
    """[rows, items] from the clicks `at`. An entry holds both shares, as its real and its imaginary part."""
    found = []
    for direction in (1, -1):
        here = at
        for distance in range(1, REACH + 1):
            there = here + direction * distance
            inside = (session.take(there, mode="clip") == session[here]) & (there >= 0) & (there < len(item))
            here, there = here[inside], there[inside]
            weight = (decay[here] / distance**0.5 + 1j * (direction > 0) / distance).astype(np.complex64)
            found.append([column[item[here] != item[there]] for column in (weight, item[here], item[there])])
    weight, row, column = map(np.concatenate, zip(*found, strict=True))
    pairs = csr_array((weight, (row - rows.start, column)), shape=(len(rows), items))
    row = rows_of(pairs)
    for part, shrink in ((pairs.data.real, NEAR_SHRINK), (pairs.data.imag, NEXT_SHRINK)):
        part /= np.bincount(row, part, len(rows))[row] + shrink
    return filter_entries(pairs, top_per_row(pairs, PARTNERS, pairs.data.real + pairs.data.imag))
