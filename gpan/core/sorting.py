"""Sorting, grouping and counting for a hundred million events, with little memory besides."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
CHUNK_SIZE = 1 << 17
"""Events in one chunk, so that the work stays in the cache."""


def is_sorted(keys: NDArray[Any]) -> bool:
    return bool((keys[1:] >= keys[:-1]).all())


def stable_order(keys: NDArray[Any]) -> NDArray[np.int64]:
    """`np.argsort(keys, kind="stable")` for integers, several times as fast.

    NumPy sorts values far faster than it finds their order, so each key carries its position in its low
    bits. A key too wide for the rest is sorted in passes, low bits first.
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


def grouped_order(keys: NDArray[Any], count: int) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """`stable_order` for keys from 0 to below `count`, and how often each comes.

    Transposing a sparse matrix with one entry a row is a counting sort.
    """
    from scipy.sparse import csr_array  # loading a model does not need SciPy

    rows = np.arange(len(keys) + 1, dtype=np.int32)
    by_key = csr_array((np.empty(len(keys), bool), keys, rows), shape=(len(keys), count)).tocsc()
    return by_key.indices, np.diff(by_key.indptr).astype(np.int64)


def counts_of(keys: NDArray[Any], count: int) -> NDArray[np.int64]:
    """`np.bincount`, without its copy of 32-bit keys to 64 bits."""
    counts = np.zeros(count, np.int64)
    np.add.at(counts, keys, 1)
    return counts


def map_chunks(work: Callable[[slice, slice], T], lengths: NDArray[np.int64]) -> Iterator[T]:
    """Run `work(groups, events)` on chunks of whole groups, on two threads. Both arguments are slices."""
    ends = np.concatenate([[0], np.cumsum(lengths)])
    edges = np.unique([*np.searchsorted(ends, np.arange(0, ends[-1], CHUNK_SIZE)), len(lengths)])
    with ThreadPoolExecutor(2) as pool:  # NumPy works without the interpreter's lock
        yield from pool.map(lambda at: work(slice(*at), slice(ends[at[0]], ends[at[1]])), pairwise(edges))


def parallel_take(values: NDArray[Any], indices: NDArray[Any]) -> NDArray[Any]:
    """`values[indices]` on two threads. NumPy is slow with 32-bit places, unless it gets few at a time."""
    found = np.empty(len(indices), values.dtype)
    chunks = np.diff([*range(0, len(indices), CHUNK_SIZE), len(indices)])
    list(map_chunks(lambda _, at: values.take(indices[at], out=found[at], mode="clip"), chunks))
    return found


def ranges(starts: NDArray[Any], lengths: NDArray[Any]) -> NDArray[np.int64]:
    """The ranges that begin at `starts` and have these `lengths`, end to end."""
    offsets = starts - (lengths.cumsum() - lengths)
    return np.asarray(np.arange(lengths.sum()) + offsets.repeat(lengths))


def occurrences(keys: NDArray[Any]) -> NDArray[np.int64]:
    """For each key, how many equal ones come before it."""
    order = keys.argsort(kind="stable")
    found = np.empty(len(keys), np.int64)
    found[order] = np.arange(len(keys)) - keys[order].searchsorted(keys[order])
    return found


def among(keys: NDArray[Any], others: NDArray[Any]) -> NDArray[np.bool_]:
    """As `np.isin`, where each of the `others` matches just one of the `keys`, the first that is left."""
    others = np.sort(others)
    return np.asarray(occurrences(keys) < others.searchsorted(keys, "right") - others.searchsorted(keys))


def last_indices(keys: NDArray[Any], count: int) -> NDArray[np.int32]:
    """The index of the last occurrence of each key in `range(count)`, or -1."""
    last = np.full(count, -1, np.int32)
    for first in range(0, len(keys), CHUNK_SIZE):
        chunk = keys[first : first + CHUNK_SIZE].astype(np.intp)
        last[chunk] = np.arange(first, first + len(chunk), dtype=np.int32)  # of several, the last one stays
    return last


def distinct(keys: NDArray[Any]) -> NDArray[Any]:
    """`np.unique`, by a plain sort, which is several times as fast."""
    keys = np.sort(keys)
    is_first = np.ones(len(keys), bool)
    is_first[1:] = keys[1:] != keys[:-1]
    return keys[is_first]


def union(*keys: NDArray[np.int64]) -> NDArray[np.int64]:
    return distinct(np.concatenate(keys))
