"""Queries as their items' features describe them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from gpan.core.dataset import ItemFeatures, Queries, Tensors
from gpan.core.histories import Histories

WINDOW = 50
"""The latest items of a query whose features count."""
DISLIKED = 0.3
"""The weight of an item that was rated low: it still says what kind of item a user picks."""


@dataclass(frozen=True)
class Profiles(Tensors):
    """What the content scores need of a chunk of queries."""

    vectors: Tensor
    """[queries, 2, width]: a mean of the items that favours recent ones, and the last item. Each column of
    the table has unit length, so a product with an item's features is a sum of cosines."""
    length: Tensor
    """[queries]: the items of the catalogue that it has."""
    unseen_share: Tensor
    """[queries]: the unseen items' share of the mean."""
    own: Tensor
    """[pairs]: the `pair_keys` of each query and its own items, distinct and ascending."""
    recency: Tensor
    """[pairs]: the item's share of its query."""

    @classmethod
    def of(cls, queries: Queries, features: ItemFeatures, is_seen: Tensor) -> Self:
        """`is_seen` flags the catalogue's items that training had. It and the `queries` are on the CPU."""
        row, item, back = queries.host_entries()
        weight, count = (1.0 + back) ** -0.5, len(queries)
        if isinstance(queries, Histories):
            weight *= np.where(queries.liked.numpy()[queries.end.numpy()[row] - 1 - back], 1, DISLIKED)
        own, pair = np.unique((row << 32) + item, return_inverse=True)
        recency = np.bincount(pair, weight / np.bincount(row, weight)[row], len(own))

        listed = np.flatnonzero(item < len(features))
        length = np.bincount(row[listed], minlength=count)
        back = (length.cumsum() - 1)[row[listed]] - np.arange(len(listed))
        row, item, weight = (column[listed[back < WINDOW]] for column in (row, item, weight))
        unseen = np.bincount(row, weight * ~is_seen.numpy()[item], count)
        unseen_share = unseen / np.bincount(row, weight, count).clip(min=1e-9)

        values = features.values.numpy()[item].astype(np.float32)
        vectors = np.zeros((count, 2, values.shape[1]), np.float32)
        if len(row):
            starts = np.flatnonzero(np.diff(row, prepend=-1))
            vectors[row[starts], 1] = values[np.append(starts[1:], len(row)) - 1]
            vectors[row[starts], 0] = np.add.reduceat(values * weight[:, None].astype(np.float32), starts)
        norms = np.add.reduceat(vectors**2, np.cumsum([0, *features.widths[:-1]]), axis=2) ** 0.5
        vectors /= (norms + 1e-9).repeat(features.widths, axis=2)
        length_of, share_of, recency_of = (c.astype(np.float32) for c in (length, unseen_share, recency))
        return cls(*map(torch.from_numpy, (vectors, length_of, share_of, own, recency_of)))
