"""The denominator of a softmax for each user, without ever holding all the logits."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

CPU_ROWS, GPU_ROWS = 256, 1 << 15
"""Users in a chunk. On a CPU its logits fit the core's cache."""
TINY = 1e-20


def log_partition(users: Tensor, items: Tensor, bias: Tensor, excluded: Tensor) -> Tensor:
    """[n, dim], [m, dim], [m] -> [n]: log(sum(exp(users @ items.T + bias))) without the `excluded` entries.

    Those are ascending places in the flattened [n, m]. Cosine logits are bounded, so none can overflow.
    """
    device = "cuda" if users.is_cuda else "cpu"
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else items.dtype
    with torch.autocast(device, enabled=False):
        found: Tensor = _LogPartition.apply(users.to(dtype), items.to(dtype), bias, excluded)  # type: ignore[no-untyped-call]
    return found


def _exponentials(
    users: Tensor, items: Tensor, bias: Tensor, excluded: Tensor
) -> Iterator[tuple[slice, Tensor]]:
    rows = CPU_ROWS if users.is_cpu else GPU_ROWS
    firsts = torch.arange(0, len(users) + rows, rows, device=users.device) * len(items)
    edges = torch.searchsorted(excluded, firsts).tolist()
    for number, first in enumerate(range(0, len(users), rows)):
        chunk = (users[first : first + rows] @ items.T).to(bias.dtype).add_(bias).exp_()
        chunk.view(-1).index_fill_(0, excluded[edges[number] : edges[number + 1]] - first * len(items), 0)
        yield slice(first, first + rows), chunk


class _LogPartition(torch.autograd.Function):
    """Works the logits out again in the backward pass, which is faster than keeping them."""

    @staticmethod
    def forward(ctx: Any, users: Tensor, items: Tensor, bias: Tensor, excluded: Tensor) -> Tensor:
        totals = torch.cat([chunk.sum(1) for _, chunk in _exponentials(users, items, bias, excluded)]) + TINY
        ctx.save_for_backward(users, items, bias, excluded, totals)
        return totals.log()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        users, items, bias, excluded, totals = ctx.saved_tensors
        d_users, d_items, d_bias = (
            torch.empty_like(users),
            bias.new_zeros(items.shape),
            torch.zeros_like(bias),
        )
        scale = grad / totals
        for rows, chunk in _exponentials(users, items, bias, excluded):
            d_bias += scale[rows] @ chunk
            chunk = chunk.to(users.dtype)
            d_users[rows] = (chunk @ items) * scale[rows, None]
            d_items += chunk.T @ (users[rows] * scale[rows, None]).to(users.dtype)
        return d_users, d_items.to(items.dtype), d_bias, None
