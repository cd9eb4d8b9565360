"""An inverted index over clusters of similar items, so that a query need not read a long table."""

import math
import warnings

import numpy as np
import torch
from torch import Tensor

from gpan.core.dataset import ItemFeatures

MAX_EXACT = 16_384
"""Up to this many items are scored one by one. More are searched by cluster."""
SAMPLE_PER_CLUSTER, ROUNDS = 48, 6
SCANNED, MAX_PROBES = 2048, 16
"""A search reads the best clusters until it has seen this many items, or this many clusters."""
CHUNK_ROWS = 16_384


def cluster(values: Tensor) -> Tensor:
    """[items, width] -> [items]: k-means, with as many clusters as each has items."""
    if len(values) <= MAX_EXACT:
        return torch.zeros(len(values), dtype=torch.int32)
    from scipy.cluster.vq import kmeans2  # loading a model does not need SciPy

    count, rng = math.isqrt(len(values)), np.random.default_rng(0)
    sample = values[rng.permutation(len(values))[: SAMPLE_PER_CLUSTER * count]].float().numpy()
    distinct = np.unique((sample * rng.random(sample.shape[1], np.float32)).sum(1), return_index=True)[1]
    with warnings.catch_warnings(action="ignore"):  # of an empty cluster, which does no harm
        centres = kmeans2(sample, sample[rng.permutation(distinct)[:count]], ROUNDS, minit="matrix")[0]
    return nearest(values, torch.from_numpy(centres))


def nearest(values: Tensor, centres: Tensor) -> Tensor:
    """[items, width], [clusters, width] -> [items]"""
    offsets = centres.square().sum(1) / -2
    parts = (torch.addmm(offsets, part.float(), centres.T).numpy() for part in values.split(CHUNK_ROWS // 8))
    return torch.from_numpy(np.concatenate([part.argmax(1) for part in parts])).int()


def centres_of(values: Tensor, clusters: Tensor) -> Tensor:
    """[items, width], [items] -> [clusters, width]: the mean of each."""
    sizes = clusters.bincount()
    totals = torch.zeros(len(sizes), values.shape[1])
    for own, part in zip(clusters.split(CHUNK_ROWS), values.split(CHUNK_ROWS), strict=True):
        totals.index_add_(0, own.long(), part.float())
    return totals / sizes.clamp(min=1)[:, None]


class ClusterIndex:
    """Finds, approximately, those of some items whose features have the largest product with a vector."""

    def __init__(self, features: ItemFeatures, items: Tensor) -> None:
        clusters, order = features.cluster[items].sort(stable=True)
        _, clusters, sizes = clusters.unique_consecutive(return_inverse=True, return_counts=True)
        values = features.values.index_select(0, items[order])
        self._centres, self._sizes = centres_of(values, clusters).T.contiguous(), sizes
        self._values = values.split(sizes.tolist())
        self._items = [own.numpy() for own in items[order].split(sizes.tolist())]

    def search(self, vectors: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """[queries, width] -> up to `count` items for each, as pairs of a row and an item."""
        best = (vectors @ self._centres).topk(min(MAX_PROBES, len(self._sizes)))[1]
        probes, found = (self._sizes[best].cumsum(1) < SCANNED).sum(1) + 1, []
        for vector, clusters, used in zip(vectors.half(), best.tolist(), probes.tolist(), strict=True):
            products = torch.cat([self._values[c] @ vector for c in clusters[:used]]).float().numpy()
            places = np.argpartition(-products, min(count, len(products)) - 1)[:count]
            found.append(np.concatenate([self._items[c] for c in clusters[:used]])[places])
        rows = np.arange(len(found)).repeat([len(items) for items in found])
        return torch.from_numpy(rows), torch.from_numpy(np.concatenate(found))
