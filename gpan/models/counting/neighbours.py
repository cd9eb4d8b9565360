"""Item-KNN, for sessions and for lists: each item's most similar items, in a sparse table."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor, nn

from gpan.core.histories import Histories
from gpan.models.counting.matrices import Matrix, filter_entries, rows_of, top_per_row
from gpan.training.layers import resize_on_load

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
    for first, last in row_blocks(pairs):
        shared = by_item[first:last] @ matrix
        shared.data /= of_item[rows_of(shared) + first] * of_neighbour[shared.indices]
        yield shared


def row_blocks(work: NDArray[Any]) -> Iterator[tuple[int, int]]:
    """Ranges of rows, each with about CHUNK_PAIRS of the rows' `work`."""
    total = work.cumsum()
    edges = np.unique([0, *total.searchsorted(np.arange(CHUNK_PAIRS, total[-1], CHUNK_PAIRS)), len(work)])
    return pairwise(edges.tolist())
