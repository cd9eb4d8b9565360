"""A batch of prefixes, laid out so that no layer loops over examples and few touch padding.

Layers that treat each click alone work on the flat [clicks, dim] layout, which has no padding.
Layers that relate the clicks of one prefix work on [bins, width] slots: each prefix takes a run of
slots as long as the next power of two, and runs sorted by length fill the bins exactly.
"""

from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.dataset import Queries, Tensors
from gpan.training.padding import SPARE_EXAMPLES, fixed_size, padded

MIN_WIDTH = 4
"""On CUDA, torch hands a batched product of inner size 1 to Triton, which needs a C compiler."""
MASKED = 1e30
VECTOR_WIDTH = 16
"""Floats in a CPU's widest register."""


@dataclass(frozen=True)
class SessionBatch(Tensors):
    """Session prefixes in both layouts, flat and packed, with the indices and masks that link them."""

    lengths: Tensor
    """[prefixes]"""
    prefix: Tensor
    """[clicks]: whose click this is; ascending."""
    item: Tensor
    """[clicks]"""
    back: Tensor
    """[clicks]: 0 for a prefix's last click, 1 for the one before, and so on."""
    count: Tensor
    """[clicks]: how often the click's item is in its prefix."""
    latest: Tensor
    """[clicks]: whether this is the item's last click in its prefix."""
    slot: Tensor
    """[clicks]: the click's place among the flattened slots."""
    click: Tensor
    """[bins, width]: the click in each slot; 0 in a spare one."""
    together: Tensor
    """[bins, width, width]: whether two slots hold clicks of one prefix. A spare slot is its own prefix."""
    same: Tensor
    """[bins, width, width]: whether they also hold the same item."""
    is_node: Tensor
    """[bins, 1, width]: whether the slot is its item's last in the prefix, which stands for its node."""

    @classmethod
    def of(cls, prefixes: Queries) -> Self:
        """Lay out `prefixes`, which are on the CPU, and of which at least one must have a click."""
        lengths = (prefixes.end.numpy() - prefixes.start.numpy()).astype(np.int64)
        prefix, item, back = prefixes.host_entries()
        exponents = np.frexp(np.maximum(lengths - 1, 0))[1]  # of each length, rounded up to a power of two
        order = np.argsort(-exponents.astype(np.int8), kind="stable")
        runs, first_slot = 1 << exponents[order].astype(np.int64), np.empty_like(lengths)
        first_slot[order] = runs.cumsum() - runs
        slot, width = (first_slot + lengths - 1)[prefix] - back, max(MIN_WIDTH, int(runs[0]))
        slots = -(-int(runs.sum()) // width) * width

        click, owner = np.zeros(slots, np.int64), -1 - np.arange(slots, dtype=np.int32)
        click[slot], owner[slot] = np.arange(len(slot)), prefix
        together = _pairwise_equal(owner.reshape(-1, width))
        same = together & _pairwise_equal(item[click].astype(np.int32).reshape(-1, width))
        # For each slot: its item's clicks in the prefix, and those that come later.
        counts = _sums_from_here_on(same.reshape(slots, width))
        is_node = counts.reshape(-1, width, width + 1).diagonal(1, 1, 2) == 0
        flat = lengths, prefix, item, back, counts[slot, 0], is_node.ravel()[slot], slot
        return cls(
            *map(torch.from_numpy, (*flat, click.reshape(-1, width), together, same, is_node[:, None]))
        )

    def padded(self) -> Self:
        """With a `fixed_size` of prefixes, clicks and bins. The further clicks belong to a further prefix."""
        prefixes, clicks, bins = map(fixed_size, (len(self.lengths), len(self.item), len(self.click)))
        prefixes += SPARE_EXAMPLES
        alone = torch.eye(self.click.shape[1], dtype=torch.bool)
        return type(self)(
            padded(self.lengths, prefixes),
            padded(self.prefix, clicks, prefixes - 1),
            padded(self.item, clicks),
            padded(self.back, clicks),
            padded(self.count, clicks),
            padded(self.latest, clicks),
            padded(self.slot, clicks),
            padded(self.click, bins),
            padded(self.together, bins, alone),
            padded(self.same, bins, alone),
            padded(self.is_node, bins, True),
        )

    def pack(self, clicks: Tensor) -> Tensor:
        """[clicks, ...] -> [bins, width, ...]"""
        return clicks.index_select(0, self.click.flatten()).view(*self.click.shape, *clicks.shape[1:])

    def unpack(self, slots: Tensor) -> Tensor:
        """[bins, width, ...] -> [clicks, ...]"""
        return slots.flatten(0, 1).index_select(0, self.slot)

    def sum(self, clicks: Tensor) -> Tensor:
        """[clicks, dim] -> [prefixes, dim]"""
        return clicks.new_zeros(len(self.lengths), clicks.shape[1]).index_add_(0, self.prefix, clicks)

    def mean(self, clicks: Tensor) -> Tensor:
        """[clicks, dim] -> [prefixes, dim]"""
        return self.sum(clicks) / self.lengths.clamp(min=1)[:, None]

    def last(self, clicks: Tensor) -> Tensor:
        """[clicks, dim] -> [prefixes, dim]. An empty prefix gets some other click."""
        return clicks.index_select(0, (self.lengths.cumsum(0) - 1).clamp(min=0))

    def broadcast(self, prefixes: Tensor) -> Tensor:
        """[prefixes, dim] -> [clicks, dim]"""
        return prefixes.index_select(0, self.prefix)


def masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    """A softmax over the last axis, among the places where `mask` holds. Each row must have one."""
    scores = scores + mask.view(torch.uint8).to(scores.dtype).sub_(1).mul_(MASKED)  # `where` is far slower
    # torch vectorises only along the innermost axis, so many short rows are transposed.
    if scores.is_cpu and scores.shape[-1] < VECTOR_WIDTH <= scores.shape[0]:
        return scores.flatten(0, -2).T.softmax(0).T.reshape(scores.shape)
    return scores.softmax(-1)


def _sums_from_here_on(rows: NDArray[np.bool_]) -> NDArray[np.float32]:
    """[n, width] -> [n, width + 1]: each row's sum from each column on, and then 0.

    The product is torch's, since NumPy's would start threads beyond --cpus. With `out`, no autocast applies.
    """
    sums = np.empty((len(rows), rows.shape[1] + 1), np.float32)
    torch.mm(torch.from_numpy(rows.astype(np.float32)), _triangle(rows.shape[1]), out=torch.from_numpy(sums))
    return sums


@cache
def _triangle(width: int) -> Tensor:
    return torch.from_numpy(np.tri(width, width + 1, dtype=np.float32))


def _pairwise_equal(slots: NDArray[np.int32]) -> NDArray[np.bool_]:
    return np.asarray(slots[:, :, None] == slots[:, None, :])
