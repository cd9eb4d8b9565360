"""Rows that belong to groups of any size, such as a node's edges."""

from torch import Tensor


def grouped_softmax(scores: Tensor, group: Tensor, groups: int) -> Tensor:
    """[n, ...], [n] -> [n, ...], adding up to 1 over the rows of each group."""
    index = group.view(-1, *[1] * (scores.dim() - 1)).expand_as(scores)
    totals = scores.new_zeros(groups, *scores.shape[1:])
    maxima = totals.scatter_reduce(0, index, scores.detach(), "amax", include_self=False)
    exps = (scores - maxima.index_select(0, group)).exp()
    return exps / totals.scatter_add(0, index, exps).index_select(0, group)
