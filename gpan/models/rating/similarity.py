"""An item-based neighbourhood correction, from the user's ratings of items that have the same raters.

These are the paths user - item j - another user - item i. They belong to the pair, so the product of two
short node vectors cannot hold them. Only the first edge's rating is read, and never the pair's own.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor

from gpan.models.rating.base import Factors

MAX_USER_RATINGS = 64
"""Ratings used of each user. The paths through a user grow with its square, so the cap keeps work linear."""
CHUNK_PAIRS = 1 << 13
NONE = -1
GATES = 3
SHRINKAGE = 0.04
"""The total similarity at which the correction is halved. The network learns a factor on it."""


class ItemSimilarity:
    """Item-item similarity from shared baskets: all that a user rated, and all that they rated on one day.

    similarity(i, j) is the sum of 1 / size over the baskets with both, over sqrt(i's degree * j's degree).
    For a pair (u, i), the weight is the sum of similarity(i, j) over u's items j, and the weighted residual
    is that sum with each term times u's residual on j. Nothing is learned, so it runs in SciPy.
    """

    def __init__(self, start: Tensor, item: Tensor, day: Tensor, residual: Tensor, items: int) -> None:
        """User u rated `item[start[u]:start[u + 1]]`."""
        starts, self._item, days, residuals = (t.cpu().numpy() for t in (start, item, day, residual))
        self.users, degree = len(starts) - 1, np.diff(starts)
        self._user = user = np.repeat(np.arange(self.users, dtype=np.int32), degree)
        place = np.arange(len(user)) - starts[user]
        kept = place * MAX_USER_RATINGS % degree[user] < MAX_USER_RATINGS  # evenly spaced
        user, column = user[kept], self._item[kept]
        self._item_degree = np.bincount(column, minlength=items)
        self._start = np.concatenate([[0], np.cumsum(degree.clip(max=MAX_USER_RATINGS))]).astype(np.int32)
        scaled = self._item_degree[column] ** -0.5
        self._weight, self._weighted_residual = (
            csr_array((values.astype(np.float32), column, self._start), shape=(self.users, items))
            for values in (scaled, scaled * residuals[kept])
        )
        # Baskets are numbered users first, then visits (a user's day).
        visit = pd.factorize((user.astype(np.int64) << 32) + days[kept])[0]
        self._visit = (self.users + visit).astype(np.int32)
        self._visit_of_rating = np.full(len(kept), NONE, np.int32)
        self._visit_of_rating[kept] = self._visit
        basket, column = np.concatenate([user, self._visit]), np.tile(column, 2)
        self._share = (1 / np.bincount(basket).clip(1)).astype(np.float32)
        ones = np.ones(len(basket), np.float32)
        self._baskets = csr_array((ones, (basket, column)), (len(self._share), items))
        self._holders = csr_array((self._share[basket], (column, basket)), (items, len(self._share)))

    def of_pairs(self, user: Tensor, item: Tensor) -> Tensor:
        """[n], [n] -> [2, n]: the weights and the weighted residuals"""
        sums = self._sums(user.cpu().numpy(), item.cpu().numpy(), np.full(len(user), NONE, np.int32))
        return torch.from_numpy(sums).to(user.device)

    def of_training(self) -> Tensor:
        """[2, ratings]: `of_pairs` for each training rating, without the paths that run over that rating."""
        return torch.from_numpy(self._sums(self._user, self._item, self._visit_of_rating))

    def of_users(self, user: Tensor) -> Tensor:
        """[n] -> [2, n, items]: `of_pairs` for every item"""
        users = user.cpu().numpy()
        own = (self._weight[users], self._weighted_residual[users])
        sums = np.stack([(rows @ self._holders @ self._baskets).toarray() for rows in own])
        sums /= np.sqrt(self._item_degree.clip(1), dtype=np.float32)
        return torch.from_numpy(sums).to(user.device)

    def _sums(
        self, user: NDArray[np.int32], item: NDArray[np.int32], visit: NDArray[np.int32]
    ) -> NDArray[np.float32]:
        """Where `visit` is not NONE, the pair is itself in that basket and its user's, and is taken out."""
        sums, order = np.zeros((2, len(user)), np.float32), np.argsort(item, kind="stable")
        for first in range(0, len(order), CHUNK_PAIRS):
            pairs = order[first : first + CHUNK_PAIRS]
            u, i, own_visit = user[pairs], item[pairs], visit[pairs]
            inside, lengths = own_visit != NONE, self._start[u + 1] - self._start[u]
            pair = np.repeat(np.arange(len(pairs)), lengths)  # each pair, once for each of its user's ratings
            rating = np.arange(len(pair)) + (self._start[u + 1] - np.cumsum(lengths))[pair]
            other = self._weight.indices[rating]
            items, row = np.unique(i, return_inverse=True)
            shared = _entries(self._holders[items] @ self._baskets, row[pair], other)
            shared -= (inside * self._share[u])[pair]
            shared -= (self._visit[rating] == own_visit[pair]) * self._share[own_visit][pair]
            shared[inside[pair] & (other == i[pair])] = 0
            norm = np.sqrt((self._item_degree[i] - inside).clip(1))
            for found, own in zip(sums, (self._weight, self._weighted_residual), strict=True):
                found[pairs] = np.bincount(pair, shared * own.data[rating], len(pairs)) / norm
        return sums


def correction(sums: Tensor, gates: Tensor) -> Tensor:
    """[2, ...] sums and the user's plus the item's [..., GATES] -> [...] to add to the prediction

    The gates are the user's baseline residual, the gain on a deviation from it, and the log-shrinkage.
    """
    (weight, weighted_residual), (baseline, gain, log_shrinkage) = sums, gates.unbind(-1)
    deviation: Tensor = (weighted_residual - weight * baseline) / (
        weight + SHRINKAGE * log_shrinkage.clamp(-5, 5).exp()
    )
    return gain * deviation


@dataclass(frozen=True)
class FactorsWithSimilarity(Factors):
    """`Factors` whose predictions include the item-similarity correction."""

    similar: ItemSimilarity
    gates: Tensor
    """[nodes, GATES]"""

    def of_pairs(self, user: Tensor, item: Tensor) -> Tensor:
        sums = self.similar.of_pairs(user, item - self.similar.users)
        return super().of_pairs(user, item) + correction(sums, self.gates[user] + self.gates[item])

    def of_users(self, user: Tensor, out: Tensor) -> Tensor:
        gates = self.gates[user, None] + self.gates[self.similar.users :]
        return super().of_users(user, out).add_(correction(self.similar.of_users(user), gates))


def _entries(
    matrix: "csr_array[np.float32]", row: NDArray[np.int64], column: NDArray[np.int32]
) -> NDArray[np.float32]:
    """`matrix[row, column]` for sorted rows. A dense copy of each row beats sorting and searching."""
    found, dense = np.empty(len(row), np.float32), np.zeros(matrix.shape[1], np.float32)
    asked, held = np.searchsorted(row, np.arange(matrix.shape[0] + 1)).tolist(), matrix.indptr.tolist()
    for r in range(matrix.shape[0]):
        filled = matrix.indices[held[r] : held[r + 1]]
        dense[filled] = matrix.data[held[r] : held[r + 1]]
        found[asked[r] : asked[r + 1]] = dense[column[asked[r] : asked[r + 1]]]
        dense[filled] = 0
    return found
