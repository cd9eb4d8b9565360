"""What counts say about a session's own items and their co-clicked ones: the sparse inputs of the blend."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from gpan.core.dataset import Queries
from gpan.sessions.statistics import ClickStatistics

SEEN_WINDOW, PAIR_WINDOW = 200, 30
"""The last clicks that count as repeats, and those whose partners count."""
SHARE_UNIT = 1 / 300


@dataclass(frozen=True)
class Signals:
    """Distinct (query, item) pairs in ascending order. An item past the catalogue is an unknown one."""

    query: NDArray[np.int64]
    item: NDArray[np.int64]
    values: NDArray[np.float32]
    """[7, pairs]: from `repeated` to `repeated_in_a_long_session`, in the order of the blend's weights."""


def signals_of(queries: Queries, counts: ClickStatistics) -> Signals:
    """`counts` must be on the CPU."""
    query, item, back = queries.last(SEEN_WINDOW).host_entries()
    first, items = counts.first.numpy(), len(counts.trend)
    recency, paired = 1 / (1 + back), (back < PAIR_WINDOW) & (item < items)
    late, even = (
        w / np.maximum(np.bincount(query, w), 1e-9)[query] / SHARE_UNIT
        for w in (recency * paired, 1.0 * paired)
    )
    start = first.take(item, mode="clip")
    lengths = (first.take(item + 1, mode="clip") - start) * paired
    pair = np.arange(lengths.sum()) + (start + lengths - lengths.cumsum()).repeat(lengths)

    # One sort finds the distinct pairs: each key carries its position in its low bits.
    item_bits, position_bits = int(item.max(initial=items)).bit_length(), (len(item) + len(pair)).bit_length()
    rows = query << item_bits
    keys = np.concatenate([rows + item, rows.repeat(lengths) + counts.partner.numpy().take(pair)])
    keys = np.sort((keys << position_bits) + np.arange(len(keys)))
    position, keys = keys & ((1 << position_bits) - 1), keys >> position_bits
    is_first = np.ones(len(keys), bool)
    is_first[1:] = keys[1:] != keys[:-1]
    keys, place = keys[is_first], np.empty_like(position)
    place[position] = is_first.cumsum() - 1
    own, others = place[: len(item)], place[len(item) :]

    values = np.zeros((7, len(keys)), np.float32)
    near, after = counts.shares.index_select(0, torch.from_numpy(pair)).float().numpy().T
    late = late.repeat(lengths)
    for row, shares in zip(
        values[3:6], (near * late, after * late, near * even.repeat(lengths)), strict=True
    ):
        np.log1p(np.bincount(others, shares, len(keys)), out=row, dtype=np.float32)
    values[3:6, own] = 0
    values[0, own] = 1
    values[1, own] = np.log1p(3 * np.bincount(own, recency)[own])
    values[2, own] = np.log(np.bincount(own)[own])
    values[6, own] = np.log(np.bincount(query)[query])
    return Signals(keys >> item_bits, keys & ((1 << item_bits) - 1), values)
