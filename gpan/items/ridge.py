"""Predicts for unseen items what a model has learned of seen ones, from their features."""

from collections.abc import Callable

import torch
from torch import Tensor

MAX_ITEMS = 50_000
"""To fit on. The seen items are in a random order."""
PENALTIES = torch.logspace(-1, 5, 13, dtype=torch.float64)


def fit_ridge(features: Tensor, targets: Tensor, weights: Tensor | None = None) -> Callable[[Tensor], Tensor]:
    """[items, width], [first items, n] -> a function from some items' features to their [items, n].

    The penalty is chosen by generalised cross-validation, so features that say nothing predict the mean.
    """
    y = targets[:MAX_ITEMS].detach().cpu().float()
    x, share = features[: len(y)].float(), torch.ones(len(y)) if weights is None else weights[: len(y)].cpu()
    x_mean, y_mean = (share @ own / share.sum() for own in (x, y))
    x, y = ((own - mean) * share[:, None].sqrt() for own, mean in ((x, x_mean), (y, y_mean)))
    values, basis = torch.linalg.eigh((x.T @ x).double())
    projected, inverses = basis.T @ (x.T @ y).double(), 1 / (values.clamp(min=0) + PENALTIES[:, None])
    errors = y.square().sum() - (2 * inverses - values * inverses**2) @ projected.square().sum(1)
    best = (errors / (len(y) - inverses @ values).square()).argmin()
    mapping = (basis @ (inverses[best, :, None] * projected)).float()
    return lambda rows: torch.addmm(y_mean, rows.float() - x_mean, mapping)
