"""The loss of a graph model: each event against its user's draws, without ever holding all the logits."""

import math
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from gpan.models.graph.batch import GraphBatch
from gpan.training.softmax import CPU_LOGITS, GPU_LOGITS, product_type

TINY = 1e-20
DISLIKE_MARGIN = math.log(20)
"""A disliked item is pushed down while the model gives it more than about a twentieth of the probability."""
LOG2_E = math.log2(math.e)
"""On a CPU, `exp2` is twice as fast as `exp`."""


def graph_loss(users: Tensor, items: Tensor, bias: Tensor, batch: GraphBatch) -> Tensor:
    """[users, dim], [items, dim], [items] -> the summed loss, where a logit is user . item + bias.

    With Z the sum of exp(logit) over a user's draws, a like costs log(1 + Z / exp(logit)), and a dislike
    log(1 + exp(logit + DISLIKE_MARGIN) / Z). The logits are cosines times at most 50, so none can overflow.
    """
    dtype, targets = product_type(items), batch.targets()
    liked = batch.whole.liked.index_select(0, batch.events)
    with torch.autocast(users.device.type, enabled=False):
        own = targets.dots(users, items) + bias.index_select(0, targets.source) + DISLIKE_MARGIN * ~liked
        events = _Events.of(batch, own.detach(), targets.total(batch.weights * ~liked))
        others, with_gradient = cast(Any, _Partition).apply(users.to(dtype), items, bias, batch, events)
        margins = own - others.index_select(0, targets.target)
        losses = F.softplus(torch.where(liked, -margins, margins))
        return cast(Tensor, losses @ batch.weights + with_gradient)


@dataclass(frozen=True)
class _Events:
    """What the loss's derivative by Z needs. It lies along the edges, where each group has a fixed range."""

    terms: Tensor
    """[edges]: exp(logit) of an event, with a dislike's margin."""
    weights: Tensor
    """[edges]: 0 for those that are no event."""
    dislikes: Tensor
    """[users]: the weight of each one's dislikes."""

    @classmethod
    def of(cls, batch: GraphBatch, logits: Tensor, dislikes: Tensor) -> "_Events":
        terms = torch.zeros_like(batch.whole.shown).index_copy_(0, batch.events.long(), logits.exp())
        return cls(terms, torch.zeros_like(terms).index_add_(0, batch.events, batch.weights), dislikes)

    def slopes(self, totals: Tensor, users: slice, edges: slice, row: Tensor) -> Tensor:
        """[some users]: the derivative of the loss by their Z. `row` places the users of their `edges`."""
        shares = self.weights[edges] / totals.index_select(0, row).add_(self.terms[edges])
        return (self.dislikes[users] / -totals).index_add_(0, row, shares)


class _Partition(torch.autograd.Function):
    """Gives log Z for each user, as a constant, and a 0 that has the loss's gradient through Z.

    That is worked out in the forward pass, while a few groups' logits are still in the cache.
    """

    @staticmethod
    def forward(
        ctx: Any, users: Tensor, items: Tensor, bias: Tensor, batch: GraphBatch, events: _Events
    ) -> tuple[Tensor, Tensor]:
        size, (groups, draws) = batch.group_size, batch.negatives.shape
        step = max(1, (CPU_LOGITS if users.is_cpu else GPU_LOGITS) // (size * draws))
        buffer, totals = bias.new_empty(min(step, groups) * size * draws + 1), bias.new_ones(len(users))
        offsets = (bias.take(batch.negatives) + batch.log_weights).mul_(LOG2_E)
        ctx.gradients = d_users, d_items, d_bias = [torch.zeros_like(own) for own in (users, items, bias)]
        for first in range(0, groups, step):
            drawn, first_row = batch.negatives[first : first + step], first * size
            rows = slice(first_row, min(len(users), first_row + len(drawn) * size))
            edges = slice(batch.group_starts[first], batch.group_starts[first + len(drawn)])
            row = batch.whole.to_users.target[edges] - first_row
            own, vectors = _by_group(users[rows], size), F.embedding(drawn, items).to(users.dtype)
            terms = buffer[: drawn.numel() * size].view(len(drawn), size, draws)
            if users.dtype == terms.dtype:
                torch.bmm(own, vectors.mT, out=terms)
            else:
                terms.copy_(own @ vectors.mT)
            torch.add(offsets[first : first + step, None], terms, alpha=LOG2_E, out=terms).exp2_()
            if batch.first_places is not None:
                buffer.index_fill_(0, _places_of_own(batch, drawn, edges, row), 0)
            total = torch.add(terms.sum(2).flatten()[: rows.stop - first_row], TINY, out=totals[rows])
            slopes = _by_group(events.slopes(total, rows, edges, row)[:, None], size)
            d_bias.index_add_(0, drawn.flatten(), (slopes.mT @ terms).flatten())
            terms, own = terms.to(users.dtype), (own * slopes).to(users.dtype)
            d_users[rows] = (terms @ vectors).mul_(slopes).flatten(0, 1)[: len(total)]
            d_items.index_add_(0, drawn.flatten(), (terms.mT @ own).flatten(0, 1).to(items.dtype))
        ctx.mark_non_differentiable(totals.log_())
        return totals, bias.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor, scale: Tensor) -> tuple[Tensor | None, ...]:
        scaled = [gradient.mul_(scale) for gradient in ctx.gradients]
        del ctx.gradients
        return *scaled, None, None


def _by_group(rows: Tensor, size: int) -> Tensor:
    """[n, dim] -> [groups, size, dim]. Zeros fill up the last group."""
    spare = -len(rows) % size
    return (F.pad(rows, (0, 0, 0, spare)) if spare else rows).view(-1, size, rows.shape[1])


def _places_of_own(batch: GraphBatch, drawn: Tensor, edges: slice, row: Tensor) -> Tensor:
    """For each of some groups' `edges`: its place in their [users, draws], or else the one past the last."""
    assert batch.first_places is not None
    (groups, draws), size, row = drawn.shape, batch.group_size, row.long()
    item, first, drawn = batch.whole.to_users.source[edges], row // size * draws, drawn.flatten()
    at = batch.first_places.index_select(0, item)
    at = at.add_(drawn.index_select(0, first + at) < item).clamp_(max=draws - 1)
    is_drawn = (drawn.index_select(0, first + at) == item).logical_and_(batch.whole.shown[edges])
    return torch.where(is_drawn, row * draws + at, groups * size * draws)
