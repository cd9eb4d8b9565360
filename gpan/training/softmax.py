"""Cross-entropy over the catalogue or a sample of it, without ever holding all the logits.

An example's logits are its products with the candidates that the whole batch shares, followed by a few of its
own, which the model works out itself. The target is always among its own.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from gpan.core.dataset import Tensors
from gpan.training.padding import fixed_size, padded

CPU_LOGITS, GPU_LOGITS = 1 << 17, 1 << 27
"""Logits in a chunk. On a CPU they fit the core's cache."""
FAR_BELOW = -1e4
"""Added to a logit, it leaves no probability."""
MIN_ROWS = 192
"""In a chunk. Every chunk adds to the gradient of all candidates, which must not outweigh its products."""


@dataclass(frozen=True)
class SoftmaxLayout(Tensors):
    """How the shared and the own logits of each example make up its softmax."""

    targets: Tensor
    """[n]: the target's place among the example's own logits."""
    duplicates: Tensor
    """[n, own]: the shared candidate that is the same item as each own one, and so is left out; or -1."""
    log_weights: Tensor | None = None
    """[shared]: added to the logits of sampled candidates."""
    weights: Tensor | None = None
    """[n]: how much each example counts, if not 1."""
    excluded: Tensor | None = None
    """[n, shared]: the further candidates that each example leaves out."""

    def padded(self, examples: int) -> Self:
        """For so many `examples`, and a `fixed_size` of sampled candidates. The further ones do not count."""
        weights = torch.ones(len(self.targets)) if self.weights is None else self.weights
        layout = replace(
            self,
            targets=padded(self.targets, examples),
            duplicates=padded(self.duplicates, examples, -1),
            weights=padded(weights, examples),
        )
        spare = 0 if self.log_weights is None else fixed_size(len(self.log_weights)) - len(self.log_weights)
        if self.log_weights is not None:
            layout = replace(layout, log_weights=F.pad(self.log_weights, (0, spare), value=FAR_BELOW))
        if self.excluded is not None:
            layout = replace(layout, excluded=F.pad(self.excluded, (0, spare, 0, examples - len(weights))))
        return layout


def product_type(values: Tensor) -> torch.dtype:
    """The type in which autocast, if it is on, multiplies these."""
    device = "cuda" if values.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else values.dtype


def softmax_loss(queries: Tensor, shared: Tensor, own_logits: Tensor, layout: SoftmaxLayout) -> Tensor:
    """[n, dim], [shared, dim] and [n, own], with -inf in spare places -> the summed cross-entropy."""
    dtype = product_type(shared)
    with torch.autocast("cuda" if queries.is_cuda else "cpu", enabled=False):
        loss: Tensor = _Loss.apply(queries.to(dtype), shared.to(dtype), own_logits, layout)  # type: ignore[no-untyped-call]
    return loss


class _Loss(torch.autograd.Function):
    """Works out the gradients in the forward pass, while each chunk of logits is still in the cache."""

    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, shared: Tensor, own_logits: Tensor, layout: SoftmaxLayout
    ) -> Tensor:
        count, dtype = len(shared), queries.dtype
        rows = max(MIN_ROWS, (CPU_LOGITS if queries.is_cpu else GPU_LOGITS) // count)
        exact = torch.promote_types(dtype, torch.float32)
        buffer = queries.new_empty(min(rows, len(queries)), count + own_logits.shape[1], dtype=exact)
        duplicates = layout.duplicates.where(layout.duplicates >= 0, count)
        d_queries, d_shared = torch.empty_like(queries), torch.empty_like(shared)
        d_own = torch.empty_like(own_logits, dtype=exact)
        weights = d_own.new_ones(len(queries), 1) if layout.weights is None else layout.weights[:, None]
        weighted = (queries * weights).to(dtype)
        for start in range(0, len(queries), rows):
            batch = slice(start, start + rows)
            chunk = buffer[: len(queries[batch])]
            products = chunk[:, :count]
            if dtype == exact:
                torch.mm(queries[batch], shared.T, out=products)
            else:
                products.copy_(queries[batch] @ shared.T)
            if layout.log_weights is not None:
                products += layout.log_weights
            if layout.excluded is not None:  # several times as fast as masked_fill_
                products.add_(layout.excluded[batch].view(torch.uint8), alpha=FAR_BELOW)
            chunk.scatter_(1, duplicates[batch], -torch.inf)
            chunk[:, count:] = own_logits[batch]
            torch.softmax(chunk, 1, out=chunk)
            d_own[batch], products = chunk[:, count:], products.to(dtype)
            torch.mm(products, shared, out=d_queries[batch])
            d_shared.addmm_(products.T, weighted[batch], beta=1 if start else 0)
        probabilities = d_own.gather(1, layout.targets[:, None])
        d_own.scatter_(1, layout.targets[:, None], probabilities - 1).mul_(weights)
        ctx.gradients = d_queries.mul_(weights), d_shared, d_own.to(own_logits.dtype)
        return -(weights * probabilities.clamp(min=torch.finfo(exact).tiny).log()).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        scaled = [gradient.mul_(scale) for gradient in ctx.gradients]
        del ctx.gradients
        return *scaled, None
