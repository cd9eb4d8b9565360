"""Embedding tables, and the one encoder through which items reach a model."""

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


def unit_length(rows: Tensor) -> Tensor:
    return rows * (rows.square().sum(1, keepdim=True) + 1e-12).rsqrt()
