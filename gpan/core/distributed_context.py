"""The workers of one run, seen from one of them."""

from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class DistributedContext:
    """The default is a lone worker on the CPU. Several need torch's default process group."""

    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def share(self, count: int) -> slice:
        """This worker's run of `count` things. The runs, in rank order, cover each thing once."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def sum_(self, tensor: Tensor) -> Tensor:
        """Add up `tensor` over the workers, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, mine: Tensor, count: int) -> Tensor:
        """[this worker's share of count, ...] -> [count, ...]"""
        whole = mine.new_zeros((count, *mine.shape[1:]))
        whole[self.share(count)] = mine
        return self.sum_(whole)


SINGLE_PROCESS = DistributedContext()
