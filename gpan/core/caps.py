"""How many examples of one session or user may count in a figure, so that none of them decides it."""

import numpy as np
from numpy.typing import NDArray

MIN_CAP = 50


def cap(sizes: NDArray[np.int64], share: float, total: float = np.inf) -> int:
    """The most examples that one session or user may contribute to a metric.

    It is `share` of the examples kept (counting at most `total`), but at least 5 times the 90th percentile.
    """
    sizes = sizes[sizes > 0]
    if share >= 1 or sizes.max(initial=0) <= MIN_CAP:
        return int(sizes.max(initial=0))
    floor, limit = max(MIN_CAP, 5 * int(np.quantile(sizes, 0.9, method="lower"))), int(sizes.max())
    while (lower := max(floor, int(share * min(total, sizes.clip(max=limit).sum())))) < limit:
        limit = lower
    return limit


def last_of_each(units: NDArray[np.integer], count: int) -> NDArray[np.bool_]:
    """For each example, whether it is among its unit's last `count`."""
    sizes, keep = np.bincount(units), np.ones(len(units), bool)
    if len(over := np.flatnonzero((sizes > count)[units])):
        over = over[np.argsort(units[over], kind="stable")]
        ends = np.searchsorted(units[over], units[over], side="right")
        keep[over] = ends - np.arange(len(over)) <= count
    return keep
