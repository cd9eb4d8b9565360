"""Cross-entropy over the catalogue or a sample of it, without ever holding all the logits."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpan.core.ranking import chunk_rows
from gpan.core.sampling import Candidates

CPU_LOGITS, GPU_LOGITS = 1 << 23, 1 << 27
"""Logits in a chunk. More than in scoring, since every chunk also adds to the whole table's gradient."""


@dataclass(frozen=True)
class Bonus:
    """Amounts added to a few logits: `value[i]` at (`row[i]`, `column[i]`)."""

    row: Tensor
    column: Tensor
    value: Tensor

    def add_to(self, chunk: Tensor, first_row: int) -> tuple[Tensor, Tensor]:
        """Add what falls in `chunk`. Returns each entry's flat place in it, and whether it has one."""
        row = self.row - first_row
        inside = (row >= 0) & (row < len(chunk))
        place = (row * chunk.shape[1] + self.column) * inside
        chunk.view(-1).index_add_(0, place, (self.value * inside).to(chunk.dtype))
        return place, inside


def softmax_loss(
    queries: Tensor, items: Tensor, targets: Tensor, bonus: Bonus | None, sample: Candidates | None
) -> Tensor:
    """[n, dim] queries, [columns, dim] items, [n] target columns -> the summed cross-entropy."""
    device = "cuda" if queries.is_cuda else "cpu"
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else items.dtype
    with torch.autocast(device, enabled=False):
        arguments = queries.to(dtype), items.to(dtype), bonus and bonus.value, targets, bonus, sample
        loss: Tensor = _Loss.apply(*arguments)  # type: ignore[no-untyped-call]
    return loss


class _Loss(torch.autograd.Function):
    """Works out the gradients in the forward pass, while each chunk of logits is still in the cache."""

    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        items: Tensor,
        _bonus_value: Tensor | None,
        targets: Tensor,
        bonus: Bonus | None,
        sample: Candidates | None,
    ) -> Tensor:
        rows = chunk_rows(len(items), CPU_LOGITS if queries.is_cpu else GPU_LOGITS)
        accum_dtype = torch.promote_types(queries.dtype, torch.float32)
        buffer = queries.new_empty(min(rows, len(queries)), len(items))
        d_queries, d_items = torch.empty_like(queries), torch.empty_like(items)
        d_bonus = torch.zeros_like(bonus.value) if bonus else None
        target_probs = queries.new_empty(len(queries), 1, dtype=accum_dtype)
        for start in range(0, len(queries), rows):
            batch = slice(start, start + rows)
            target = targets[batch, None]
            chunk = torch.mm(queries[batch], items.T, out=buffer[: len(target)]).to(accum_dtype)
            if sample:
                chunk += sample.log_weights
            added = bonus.add_to(chunk, start) if bonus else None
            torch.softmax(chunk, 1, out=chunk)
            target_probs[batch] = chunk.gather(1, target)
            chunk.scatter_(1, target, target_probs[batch] - 1)
            if added and d_bonus is not None:
                d_bonus += chunk.view(-1)[added[0]] * added[1]
            chunk = chunk.to(queries.dtype)
            torch.mm(chunk, items, out=d_queries[batch])
            d_items.addmm_(chunk.T, queries[batch], beta=1 if start else 0)
        ctx.gradients = d_queries, d_items, d_bonus
        return -target_probs.clamp(min=torch.finfo(accum_dtype).tiny).log().sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        scaled = [None if gradient is None else gradient.mul_(scale) for gradient in ctx.gradients]
        del ctx.gradients
        return *scaled, None, None, None
