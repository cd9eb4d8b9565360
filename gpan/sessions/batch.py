"""A batch of prefixes, laid out so that no layer loops over examples and few touch padding.

Layers that treat each click alone work on the flat [clicks, dim] layout, which has no padding.
Layers that relate the clicks of one prefix work on [bins, width] slots: each prefix takes a run of
slots as long as the next power of two, and runs sorted by length fill the bins exactly.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from gpan.core.dataset import Queries


@dataclass(frozen=True)
class SessionBatch:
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

    @classmethod
    def of(cls, prefixes: Queries, host_lengths: Tensor | None = None) -> Self:
        """At least one of `prefixes` must have a click. Every shape follows from `host_lengths`."""
        lengths = prefixes.lengths
        host_lengths = lengths.cpu() if host_lengths is None else host_lengths
        prefix, item, back = prefixes.entries(int(host_lengths.sum()))
        runs, order = _padded_lengths(lengths).sort(descending=True, stable=True)
        first_slot = torch.empty_like(runs).scatter_(0, order, runs.cumsum(0) - runs)
        slot = (first_slot + lengths - 1)[prefix] - back
        host_runs = _padded_lengths(host_lengths)
        width, used = int(host_runs.max()), int(host_runs.sum())
        slots = torch.arange(-(-used // width) * width, device=slot.device)

        click = torch.zeros_like(slots).index_copy_(0, slot, slots[: len(slot)]).view(-1, width)
        owner = (-1 - slots).index_copy_(0, slot, prefix).view(-1, width)
        together = _pairwise_equal(owner)
        same = together & _pairwise_equal(item[click])
        count = same.sum(2).flatten()[slot]
        latest = ~same.triu(1).any(2).flatten()[slot]
        return cls(lengths, prefix, item, back, count, latest, slot, click, together, same)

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


def _padded_lengths(lengths: Tensor) -> Tensor:
    """Each length rounded up to a power of two."""
    return 1 << torch.frexp((lengths - 1).clamp(min=0).float()).exponent.long()


def _pairwise_equal(slots: Tensor) -> Tensor:
    narrow = slots.int()
    return narrow[:, :, None] == narrow[:, None, :]
