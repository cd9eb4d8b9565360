"""The workers of one run, seen from one of them."""

from dataclasses import dataclass, field
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


@dataclass(frozen=True)
class DistributedContext:
    """A worker's rank, world size and device. Several workers need torch's default process group."""

    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def share(self, count: int) -> slice:
        """This worker's shard of `count` elements. In rank order, the shards cover each element once."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def sum_(self, tensor: Tensor) -> Tensor:
        """Add up `tensor` over the workers, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def summed(self, tensor: Tensor) -> Tensor:
        """`sum_` with a gradient. All workers must reach it in the same order, forward and back."""
        return cast(Tensor, cast(Any, _Sum).apply(tensor)) if self.size > 1 else tensor

    def gather(self, local: Tensor, count: int) -> Tensor:
        """[this worker's share of count, ...] -> [count, ...]"""
        gathered = local.new_zeros((count, *local.shape[1:]))
        gathered[self.share(count)] = local
        return self.sum_(gathered)

    def data_parallel(self, model: nn.Module) -> nn.Module:
        """`model` under DDP, which averages its gradients over the workers; or itself, if it needs none."""
        if self.size == 1 or not any(p.requires_grad for p in model.parameters()):
            return model
        return DistributedDataParallel(model, forward_sync_buffers=False, gradient_as_bucket_view=True)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        dist.all_reduce(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        dist.all_reduce(total := grad.clone(memory_format=torch.contiguous_format))
        return total


SINGLE_PROCESS = DistributedContext()
