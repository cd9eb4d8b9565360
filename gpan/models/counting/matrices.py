"""What the models that count share: sparse matrices of who had what, and each item's nearest neighbours."""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor, nn

from gpan.core.dataset import Queries
from gpan.core.histories import Histories
from gpan.core.model import Scorer
from gpan.core.scores import Entries, Scores, Shortlist
from gpan.training.layers import resize_on_load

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


def popularity_scorer(
    popularity: Tensor, size: int, rows: int, preferred: Callable[[Any], Entries] | None
) -> Scorer:
    """Ranks by `popularity`, after the `preferred` items of each chunk of `rows` queries.

    Only the `size` most popular items are scored. That changes no list, since the others follow in order.
    """
    shortlist = Shortlist.of(popularity, size)
    dense = popularity[shortlist.items]

    def score(queries: Queries) -> Iterator[Scores]:
        for first in range(0, len(queries), rows):
            chunk = queries[first : first + rows]
            scores = Scores(dense.repeat(len(chunk), 1), shortlist)
            yield scores.with_entries(preferred(chunk)) if preferred else scores

    return score


MAX_HISTORY = 256
"""The latest events of a user that count. It keeps work linear: pairs grow with a history's square."""
CHUNK_PAIRS = 1 << 22


class Neighbours(nn.Module):
    """For each item, some other items and a weight for each, in CSR layout."""

    start: Tensor
    item: Tensor
    weight: Tensor

    def __init__(self, items: int) -> None:
        super().__init__()
        self.register_buffer("start", torch.zeros(items + 1, dtype=torch.long))
        self.register_buffer("item", torch.zeros(0, dtype=torch.int32))
        self.register_buffer("weight", torch.zeros(0))
        resize_on_load(self, "item", "weight")

    def fill(self, blocks: Iterable[Matrix], count: int) -> None:
        """Keep the `count` largest entries in each row of an items-by-items matrix, given in blocks."""
        kept, first = [], 0
        for block in blocks:
            others = filter_entries(block, rows_of(block) + first != block.indices)
            kept.append(filter_entries(others, top_per_row(others, count)))
            first += block.shape[0]
        lengths = np.concatenate([[0], *(np.diff(block.indptr) for block in kept)])
        self.start = torch.from_numpy(lengths.cumsum()).to(self.start)
        self.item = torch.from_numpy(np.concatenate([b.indices for b in kept], dtype=np.int32)).to(self.item)
        self.weight = torch.from_numpy(np.concatenate([b.data for b in kept])).to(self.weight)

    def expand(self, row: Tensor, item: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each neighbour of the [n] `item`s: which of the n, its place in [rows, items], its weight."""
        start = self.start.index_select(0, item)
        lengths = self.start.index_select(0, item + 1) - start
        which = torch.repeat_interleave(lengths)
        entry = (start + lengths - lengths.cumsum(0)).index_select(0, which)
        entry += torch.arange(len(which), device=which.device)
        place = (row * (len(self.start) - 1)).index_select(0, which).add_(self.item.index_select(0, entry))
        return which, place, self.weight.index_select(0, entry)


def user_item_matrix(histories: Histories, items: int, disliked: float = 1.0) -> Matrix:
    """[histories, items]: 1 where the user has the item, or `disliked` if they never liked it."""
    user, item, _, liked = (column.cpu().numpy() for column in histories.events())
    shape = len(histories), items
    matrix = csr_array((liked + np.float32(1e-9), (user, item)), shape=shape)
    matrix.data = np.where(matrix.data >= 1, np.float32(1), np.float32(disliked))
    return matrix


def shared_users(
    matrix: Matrix, user_damping: float, damping: float, shrink: float = 0.0
) -> Iterator[Matrix]:
    """Blocks of rows of the item similarity: the users that two items share, over a mean of their own counts.

    `matrix` has a row for each user, or each session, which counts as its number of items to the power
    `-user_damping`. `damping` is the neighbour's exponent in the geometric mean of the two counts, to each of
    which `shrink` is added.
    """
    sizes = np.diff(matrix.indptr)
    by_item = matrix.T.tocsr()
    by_item.data *= sizes[by_item.indices] ** -float(user_damping)
    support = np.diff(by_item.indptr).clip(min=1) + float(shrink)
    of_item = support ** (1 - damping)
    of_neighbour = support**damping
    pairs = np.bincount(rows_of(by_item), sizes[by_item.indices], len(support))
    total = pairs.cumsum()
    edges = np.unique([0, *total.searchsorted(np.arange(CHUNK_PAIRS, total[-1], CHUNK_PAIRS)), len(pairs)])
    for first, last in pairwise(edges.tolist()):
        shared = by_item[first:last] @ matrix
        shared.data /= of_item[rows_of(shared) + first] * of_neighbour[shared.indices]
        yield shared
