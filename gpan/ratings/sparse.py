"""Weighted sums over a graph's edges as sparse products: no [edges, dim] tensor, forward or back."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from gpan.core.segments import grouped_softmax


@dataclass(frozen=True)
class Edges:
    """Edges from source nodes to target nodes, grouped by target: the pattern of a CSR matrix."""

    start: Tensor
    """[targets + 1]: where each target's edges begin."""
    target: Tensor
    source: Tensor
    sources: int

    @classmethod
    def of(cls, target: Tensor, source: Tensor, targets: int, sources: int) -> Self:
        """`target` must be sorted."""
        return cls(_starts(target, targets), target, source, sources)

    @property
    def targets(self) -> int:
        return len(self.start) - 1

    @cached_property
    def by_source(self) -> tuple[Tensor, Tensor, Tensor]:
        """The transposed pattern: the order of the edges in it, their targets, and each source's start."""
        order = self.source.int().argsort(stable=True)
        return order, self.target.index_select(0, order), _starts(self.source, self.sources)

    def total(self, values: Tensor) -> Tensor:
        """[edges] -> [targets]"""
        return values.new_zeros(self.targets).scatter_add(0, self.target, values)

    def softmax(self, scores: Tensor) -> Tensor:
        """[edges] -> [edges], adding up to 1 for each target"""
        return grouped_softmax(scores, self.target, self.targets)

    def product(self, weights: Tensor, rows: Tensor) -> Tensor:
        """[edges], [sources, dim] -> [targets, dim]: each target's weighted sum of its sources' rows"""
        return cast(Tensor, cast(Any, _Product).apply(weights.float(), rows.float().contiguous(), self))


class _Product(torch.autograd.Function):
    """A CSR product by `embedding_bag`, torch's fastest, with a backward much faster than its own."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, rows: Tensor, edges: Edges) -> Tensor:
        ctx.edges = edges
        ctx.save_for_backward(weights, rows)
        return _csr_product(edges.start, edges.source, weights, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (weights, rows), edges, grad = ctx.saved_tensors, ctx.edges, grad.contiguous()
        for_weights = for_rows = None
        if ctx.needs_input_grad[0]:
            for_weights = _sampled_product(edges, grad, rows)
        if ctx.needs_input_grad[1]:
            order, target, start = edges.by_source
            for_rows = _csr_product(start, target, weights.index_select(0, order), grad)
        return for_weights, for_rows, None


def _starts(group: Tensor, groups: int) -> Tensor:
    return F.pad(group.bincount(minlength=groups).cumsum(0), (1, 0))


def _csr_product(start: Tensor, column: Tensor, values: Tensor, rows: Tensor) -> Tensor:
    return F.embedding_bag(
        column, rows.detach(), start, mode="sum", per_sample_weights=values.detach(), include_last_offset=True
    )


def _sampled_product(edges: Edges, left: Tensor, right: Tensor) -> Tensor:
    """[targets, dim], [sources, dim] -> [edges]: the dot product of each edge's two rows"""
    zeros = left.new_zeros(len(edges.source))
    if not len(zeros):
        return zeros
    with warnings.catch_warnings(), torch.autocast(left.device.type, enabled=False):
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        size = (edges.targets, edges.sources)
        pattern = torch.sparse_csr_tensor(edges.start, edges.source, zeros, size, check_invariants=False)
        return cast(Tensor, torch.sparse.sampled_addmm(pattern, left, right.T, beta=0).values())
