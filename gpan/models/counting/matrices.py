"""What the models that count share: sparse matrices of who clicked what, and their strongest entries."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array

from gpan.core.dataset import Queries
from gpan.core.scores import Entries, Scores

Matrix = csr_array


def incidence_matrix(sessions: Queries, items: int) -> Matrix:
    """[sessions, items]: 1 where the session has clicked the item."""
    session, item, _ = sessions.host_entries()
    matrix = csr_array((np.ones(len(item)), (session, item)), shape=(len(sessions), items))
    matrix.data[:] = 1
    return matrix


def rows_of(matrix: Matrix) -> NDArray[np.int64]:
    """Each stored entry's row."""
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))


def top_per_row(
    matrix: Matrix, count: int, strength: NDArray[np.floating] | None = None
) -> NDArray[np.bool_]:
    """Which stored entries are among their row's `count` strongest. A tie goes to the lower column."""
    strength = matrix.data if strength is None else strength
    keep = np.ones(matrix.nnz, bool)
    for row in np.flatnonzero(np.diff(matrix.indptr) > count):
        entries = slice(*matrix.indptr[row : row + 2])
        values, columns = strength[entries], matrix.indices[entries]
        threshold = np.partition(values, -count)[-count]
        above, tied = values > threshold, values == threshold
        last = np.sort(columns[tied])[count - above.sum() - 1]
        keep[entries] = above | (tied & (columns <= last))
    return keep


def filter_entries(matrix: Matrix, keep: NDArray[np.bool_]) -> Matrix:
    """`matrix` with just these of its stored entries."""
    starts = np.concatenate([[0], np.cumsum(keep)])[matrix.indptr]
    return csr_array((matrix.data[keep], matrix.indices[keep], starts), shape=matrix.shape)


def above_popularity(
    chunks: Iterator[Scores], queries: Queries, scores: Callable[[Queries], Matrix]
) -> Iterator[Scores]:
    """Put the items that have a score first: it is added to 1, which no share of the clicks exceeds."""
    done = 0
    for chunk in chunks:
        found = scores(queries[done : done + len(chunk)])
        columns = rows_of(found), found.indices.astype(np.int64), (1 + found.data).astype(np.float32)
        done += len(chunk)
        yield chunk.with_entries(Entries(*(torch.from_numpy(c).to(chunk.dense.device) for c in columns)))
