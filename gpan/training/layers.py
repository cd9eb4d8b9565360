"""The layers that networks share: embedding tables, dropout, a grouped softmax, and buffers of any size."""

from collections.abc import Mapping
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn


class SparseEmbedding(nn.Module):
    """An embedding table. A `sparse` one stays out of autograd and DDP: only rows taken are updated."""

    def __init__(
        self, rows: int, dim: int, std: float, *, sparse: bool, holds: tuple[str, ...] = ("items",)
    ) -> None:
        """`holds` names the vocabularies whose ids the rows stand for, one after the other."""
        super().__init__()
        self.sparse, self.holds = sparse, holds
        self.weight = nn.Parameter(torch.empty(rows, dim).normal_(std=std), requires_grad=not sparse)
        self.taken: tuple[Tensor, Tensor] | None = None

    def take(self, rows: Tensor) -> Tensor:
        """[n] -> [n, dim]. When sparse: once a step, distinct rows, and the same ones on every worker."""
        values = self.weight.index_select(0, rows)
        if self.sparse and self.training:
            self.taken = rows, values.requires_grad_()
        return values


class ItemEncoder(SparseEmbedding):
    """Turns item numbers into vectors. With `normalize` they have unit length, for cosine scores."""

    def __init__(
        self,
        rows: int,
        dim: int,
        std: float,
        *,
        sparse: bool,
        normalize: bool = False,
        holds: tuple[str, ...] = ("items",),
    ) -> None:
        super().__init__(rows, dim, std, sparse=sparse, holds=holds)
        self.normalize = normalize

    def forward(self, items: Tensor) -> Tensor:
        """[n] -> [n, dim], under the rules of `take`."""
        return self._scaled(self.take(items))

    def all(self) -> Tensor:
        """[rows, dim]"""
        return self._scaled(self.weight)

    def _scaled(self, rows: Tensor) -> Tensor:
        return unit_length(rows) if self.normalize else rows


def unit_length(rows: Tensor, length: float = 1.0) -> Tensor:
    """[n, dim], with each row scaled to this `length`. A row of zeros stays."""
    if rows.requires_grad and torch.is_grad_enabled():
        return cast(Tensor, cast(Any, _UnitLength).apply(rows, length))
    return rows * inverse_lengths(rows, length)


def inverse_lengths(rows: Tensor, length: float = 1.0) -> Tensor:
    """[n, dim] -> [n, 1]: the factors that give each row this `length`."""
    inverse: Tensor = torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp_(min=1e-6).reciprocal()
    return inverse if length == 1 else inverse * length


class _UnitLength(torch.autograd.Function):
    """Autograd's own gradient takes twice as many passes over the rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, length: float) -> Tensor:
        scaled = rows * (factors := inverse_lengths(rows, length))
        ctx.length = length
        ctx.save_for_backward(scaled, factors)
        return scaled

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        scaled, factors = ctx.saved_tensors
        along = (result := grad * scaled).sum(1, keepdim=True)
        return torch.addcmul(grad, scaled, along, value=-(ctx.length**-2), out=result).mul_(factors), None


LEVELS = 1 << 16


class Dropout(nn.Dropout):
    """`nn.Dropout` that draws 16 random bits for each value on a CPU."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p):
            return input
        if not input.is_cpu:
            return super().forward(input)
        random_bits = torch.empty(-(-input.numel() // 4), dtype=torch.long).random_(-(2**63), None)
        uniform = random_bits.view(torch.int16)[: input.numel()].view(input.shape)
        threshold = min(round(self.p * LEVELS), LEVELS - 1)
        return input * (uniform >= threshold - LEVELS // 2).to(input.dtype).mul_(
            LEVELS / (LEVELS - threshold)
        )


def grouped_softmax(scores: Tensor, group: Tensor, groups: int) -> Tensor:
    """[n, ...], [n] -> [n, ...], adding up to 1 over the rows of each group."""
    index = group.view(-1, *[1] * (scores.dim() - 1)).expand_as(scores)
    totals = scores.new_zeros(groups, *scores.shape[1:])
    maxima = totals.scatter_reduce(0, index, scores.detach(), "amax", include_self=False)
    exps = (scores - maxima.index_select(0, group)).exp()
    return exps / totals.scatter_add(0, index, exps).index_select(0, group)


def resize_on_load(module: nn.Module, *names: str) -> None:
    """Make these buffers of `module` take the shapes of those in any state that it loads."""
    module.register_load_state_dict_pre_hook(partial(_resize, names))


def _resize(
    names: tuple[str, ...], module: nn.Module, state: Mapping[str, Tensor], prefix: str, *_: Any
) -> None:
    for name in names:
        if prefix + name in state:
            module.register_buffer(name, module.get_buffer(name).new_empty(state[prefix + name].shape))
