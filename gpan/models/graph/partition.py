"""The denominator of a sampled softmax for each user, without ever holding all the logits."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from gpan.core.dataset import Tensors

TINY = 1e-20


@dataclass(frozen=True)
class Negatives(Tensors):
    """The draws of consecutive groups of users, end to end.

    Each group has its own: with so few steps, draws shared by all would leave most items never pushed down.
    """

    items: Tensor
    log_weights: Tensor
    """Beside `items`: the logarithm of how many items each stands for."""
    excluded: Tensor
    """Places in a group's flattened [users, draws] of items that the user has, which are no rivals."""
    starts: list[tuple[int, ...]]
    """Where each group's users, `items` and `excluded` begin, and where the last group's end."""


def log_partition(users: Tensor, items: Tensor, bias: Tensor, negatives: Negatives) -> Tensor:
    """[n, dim], [items, dim], [items] -> [n]: the log of the sum of exp(user . item + bias) over the draws.

    The logits are cosines times at most 50, so none can overflow.
    """
    device = "cuda" if users.is_cuda else "cpu"
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else items.dtype
    with torch.autocast(device, enabled=False):
        found: Tensor = _LogPartition.apply(users.to(dtype), items, bias, negatives)  # type: ignore[no-untyped-call]
    return found


def _groups(
    users: Tensor, items: Tensor, bias: Tensor, negatives: Negatives
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """For each group: its rows of `users`, its draws, their vectors, and the exponentials of the logits."""
    for first, last in pairwise(negatives.starts):
        rows, draws, excluded = map(slice, first, last)
        drawn = negatives.items[draws]
        vectors, offsets = items.index_select(0, drawn).to(users.dtype), bias.index_select(0, drawn)
        terms = (users[rows] @ vectors.T).to(bias.dtype).add_(offsets + negatives.log_weights[draws]).exp_()
        terms.view(-1).index_fill_(0, negatives.excluded[excluded], 0)
        yield rows, drawn, vectors, terms


class _LogPartition(torch.autograd.Function):
    """Works the logits out again in the backward pass, which is faster than keeping them."""

    @staticmethod
    def forward(ctx: Any, users: Tensor, items: Tensor, bias: Tensor, negatives: Negatives) -> Tensor:
        totals = torch.cat([terms.sum(1) for *_, terms in _groups(users, items, bias, negatives)]) + TINY
        ctx.negatives = negatives
        ctx.save_for_backward(users, items, bias, totals)
        return totals.log()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        users, items, bias, totals = ctx.saved_tensors
        d_users, d_items, d_bias = torch.empty_like(users), torch.zeros_like(items), torch.zeros_like(bias)
        scale = grad / totals
        for rows, drawn, vectors, terms in _groups(users, items, bias, ctx.negatives):
            d_bias.index_add_(0, drawn, scale[rows] @ terms)
            terms, scaled = terms.to(users.dtype), (users[rows] * scale[rows, None]).to(users.dtype)
            d_users[rows] = (terms @ vectors) * scale[rows, None]
            d_items.index_add_(0, drawn, (terms.T @ scaled).to(items.dtype))
        return d_users, d_items, d_bias, None
