"""Weighted sums over a graph's edges as sparse products: no [edges, dim] tensor, forward or back."""

import warnings
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from gpan.core.dataset import Tensors
from gpan.training.layers import grouped_softmax

FEW_EDGES = 512
"""Up to here, gathering both rows of each edge is quicker than setting up a sparse matrix."""


@dataclass(frozen=True)
class Edges(Tensors):
    """Edges from source nodes to target nodes, grouped by target: the pattern of a CSR matrix."""

    start: Tensor
    """[targets + 1]: where each target's edges begin."""
    target: Tensor
    source: Tensor
    sources: int
    transpose: "Edges | None" = None
    """The same edges grouped by source, if given, or once a backward pass on a GPU has needed them."""
    transpose_order: Tensor | None = None
    """[edges]: for each edge of `transpose`, its place here."""

    @classmethod
    def of(cls, target: Tensor, source: Tensor, targets: int, sources: int) -> Self:
        """`target` must be sorted."""
        return cls(_starts(target, targets).to(source.dtype), target, source, sources)

    @property
    def targets(self) -> int:
        return self.start.shape[0] - 1

    def with_transpose(self, transpose: "Edges", order: Tensor) -> Self:
        """These edges, for a caller that has their transpose already."""
        return replace(self, transpose=transpose, transpose_order=order)

    def transposed_product(self, weights: Tensor, rows: Tensor) -> Tensor:
        """[edges], [targets, dim] -> [sources, dim], without a gradient"""
        if self.transpose is None and rows.is_cpu:  # SciPy scatters in half the time of sorting first
            from scipy.sparse import csc_array  # loading a model does not need SciPy

            columns = weights.detach().numpy(), self.source.numpy(), self.start.numpy()
            matrix = csc_array(columns, shape=(self.sources, self.targets))
            return torch.from_numpy(matrix @ rows.detach().numpy())
        if self.transpose is None:
            order = self.source.int().argsort(stable=True)
            ends = self.source.index_select(0, order), self.target.index_select(0, order)
            vars(self).update(transpose=Edges.of(*ends, self.sources, self.targets), transpose_order=order)
        assert self.transpose is not None and self.transpose_order is not None
        weights = weights.index_select(0, self.transpose_order)
        return csr_product(self.transpose.start, self.transpose.source, weights, rows)

    def total(self, values: Tensor) -> Tensor:
        """[edges] -> [targets]"""
        return values.new_zeros(self.targets).index_add_(0, self.target, values)

    def softmax(self, scores: Tensor) -> Tensor:
        """[edges] -> [edges], adding up to 1 for each target"""
        return grouped_softmax(scores, self.target, self.targets)

    def product(self, weights: Tensor, rows: Tensor) -> Tensor:
        """[edges], [sources, dim] -> [targets, dim]: each target's weighted sum of its sources' rows"""
        if not torch.is_grad_enabled():
            return csr_product(self.start, self.source, weights.float(), rows.float())
        return cast(Tensor, cast(Any, _Product).apply(weights.float(), rows.float().contiguous(), self))

    def dots(self, left: Tensor, right: Tensor) -> Tensor:
        """[targets, dim], [sources, dim] -> [edges]: the dot product of each edge's two rows"""
        if not torch.is_grad_enabled():
            return _sampled_product(self, left, right)
        return cast(Tensor, cast(Any, _Dots).apply(left.contiguous(), right.contiguous(), self))


class _Product(torch.autograd.Function):
    """A CSR product by `embedding_bag`, torch's fastest, with a backward much faster than its own."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, rows: Tensor, edges: Edges) -> Tensor:
        ctx.edges = edges
        ctx.save_for_backward(weights, rows if ctx.needs_input_grad[0] else None)
        return csr_product(edges.start, edges.source, weights, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (weights, rows), edges, grad = ctx.saved_tensors, ctx.edges, grad.contiguous()
        for_weights = for_rows = None
        if ctx.needs_input_grad[0]:
            for_weights = _sampled_product(edges, grad, rows)
        if ctx.needs_input_grad[1]:
            for_rows = edges.transposed_product(weights, grad)
        return for_weights, for_rows, None


class _Dots(torch.autograd.Function):
    """A dense product that is worked out only at the edges."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, edges: Edges) -> Tensor:
        ctx.edges = edges
        ctx.save_for_backward(left, right)
        return _sampled_product(edges, left, right)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        (left, right), edges, grad = ctx.saved_tensors, ctx.edges, grad.contiguous()
        return csr_product(edges.start, edges.source, grad, right), edges.transposed_product(grad, left), None


def _starts(group: Tensor, groups: int) -> Tensor:
    """`bincount` would wait for a GPU."""
    return torch.searchsorted(group, torch.arange(groups + 1, dtype=group.dtype, device=group.device))


def csr_product(start: Tensor, column: Tensor, values: Tensor, rows: Tensor) -> Tensor:
    """A CSR matrix times [columns, dim] rows, without a gradient."""
    return F.embedding_bag(
        column, rows.detach(), start, mode="sum", per_sample_weights=values.detach(), include_last_offset=True
    )


def _sampled_product(edges: Edges, left: Tensor, right: Tensor) -> Tensor:
    """[targets, dim], [sources, dim] -> [edges]: the dot product of each edge's two rows"""
    if not FEW_EDGES < edges.source.shape[0] <= edges.targets * edges.sources:  # torch refuses more
        return (left.index_select(0, edges.target) * right.index_select(0, edges.source)).sum(1)
    zeros = left.new_zeros(len(edges.source))
    with warnings.catch_warnings(), torch.autocast(left.device.type, enabled=False):
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        size = (edges.targets, edges.sources)
        pattern = torch.sparse_csr_tensor(edges.start, edges.source, zeros, size, check_invariants=False)
        return cast(Tensor, torch.sparse.sampled_addmm(pattern, left, right.T, beta=0).values())
