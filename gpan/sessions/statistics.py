"""Count statistics of each item: its trend, and the items clicked around it."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor

from gpan.core.dataset import Queries, Tensors
from gpan.sessions.counting import Matrix, filter_entries, rows_of, top_per_row

REACH = 10
"""Clicks further apart than this are no pair."""
PARTNERS = 64
"""Co-clicked items kept for each item."""
TREND_SPAN, PAIR_SPAN = 0.1, 0.25
"""The share of the log over which a click's weight falls by a factor of e."""
NEAR_SHRINK, NEXT_SHRINK = 2.0, 5.0
CHUNK_CLICKS = 1 << 17


@dataclass(frozen=True)
class ClickStatistics(Tensors):
    """Each item's trend, and its most co-clicked items in CSR layout."""

    trend: Tensor
    """[items]: the logarithm of how much more an item is clicked lately than over the whole log."""
    first: Tensor
    """[items + 1]: item i's pairs are `first[i]:first[i + 1]`."""
    partner: Tensor
    """[pairs]"""
    shares: Tensor
    """[pairs, 2]: the partner's share of the clicks near the item, lately, and of the clicks after it."""

    @classmethod
    def of(cls, sessions: Queries, items: int) -> Self:
        """`sessions` are whole, and oldest first."""
        session, item, _ = (entries.cpu().numpy() for entries in sessions.entries())
        age, clicks = np.linspace(1, 0, len(item)), np.bincount(item, minlength=items)
        recency = np.exp(-age / TREND_SPAN)
        trend = (np.bincount(item, recency, items) + 0.5) / (clicks * recency.mean() + 0.5)

        by_item, starts = item.argsort(kind="stable"), np.concatenate([[0], clicks.cumsum()])
        edges = np.unique([0, *item[by_item[::CHUNK_CLICKS]], items])
        decay = np.exp(-age / PAIR_SPAN)
        blocks = [
            _pairs(by_item[starts[low] : starts[high]], session, item, decay, range(low, high), items)
            for low, high in pairwise(edges)
        ]
        return cls(
            torch.from_numpy(np.log(trend)).float(),
            torch.from_numpy(np.concatenate([[0], *(np.diff(b.indptr) for b in blocks)]).cumsum()),
            torch.from_numpy(np.concatenate([b.indices for b in blocks])).int(),
            torch.cat([torch.view_as_real(torch.from_numpy(b.data)).half() for b in blocks]),
        )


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
