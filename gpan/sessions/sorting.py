"""A stable sort for tens of millions of clicks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def is_sorted(keys: NDArray[Any]) -> bool:
    return bool((keys[1:] >= keys[:-1]).all())


def stable_order(keys: NDArray[Any]) -> NDArray[np.int64]:
    """`np.argsort(keys, kind="stable")` for integers, several times as fast.

    NumPy sorts values far faster than it finds their order, so each key carries its position in its low
    bits. A key too wide for the rest is sorted in pieces, the lowest first.
    """
    if is_sorted(keys):
        return np.arange(len(keys))
    bits, least = len(keys).bit_length(), int(keys.min())
    rest = np.subtract(keys, least, dtype=np.int64).view(np.uint64)
    span = int(keys.max()) - least
    unit = int(np.gcd.reduce(rest[:1000]))  # times are mostly whole seconds or milliseconds
    if span >> (64 - bits) and unit > 1 and ((coarse := rest // unit) * unit == rest).all():
        rest, span = coarse, span // unit
    higher = rest >> (64 - bits) if span >> (64 - bits) else None
    rest <<= bits
    rest |= np.arange(len(keys), dtype=np.min_scalar_type(len(keys)))
    rest.sort()
    rest &= (1 << bits) - 1
    order: NDArray[np.int64] = rest.view(np.int64)
    return order if higher is None else order[stable_order(higher.view(np.int64)[order])]
