"""Fits the few weights that combine a model's signals, on held-out examples."""

import torch
from torch import Tensor

PRIOR_STRENGTH = 10.0
TOLERANCE = 1e-3
"""The fit ends when no weight moves by more."""


def fit_softmax_regression(
    signals: Tensor,
    chosen: Tensor,
    prior: Tensor,
    *,
    importance: Tensor | None = None,
    valid: Tensor | None = None,
) -> Tensor:
    """[examples, candidates, n], [examples] -> the n weights of a softmax regression, by Newton's method.

    `importance` is how much each example counts, and `valid` flags the candidates that are no padding.
    """
    signals = signals - signals[torch.arange(len(chosen)), chosen][:, None]
    flat, weights = signals.flatten(0, 1).T.contiguous(), (prior := prior.to(signals))
    counts = flat.new_ones(len(chosen)) if importance is None else importance.to(flat)

    def loss_and_probs(weights: Tensor) -> tuple[Tensor, Tensor]:
        logits = (weights @ flat).view(signals.shape[:2])
        logits = logits if valid is None else logits.where(valid, -torch.inf)
        total = logits.logsumexp(1, keepdim=True)
        penalty = PRIOR_STRENGTH / 2 * (weights - prior).square().sum()
        return (total[:, 0] * counts).double().sum() + penalty, (logits - total).exp()

    loss, probs = loss_and_probs(weights)
    for _ in range(30):
        weighted = flat * (probs * counts[:, None]).flatten()
        means = weighted.view(len(prior), *probs.shape).sum(2)
        gradient = means.sum(1) + PRIOR_STRENGTH * (weights - prior)
        hessian = weighted @ flat.T - (means / counts) @ means.T
        hessian += PRIOR_STRENGTH * torch.eye(len(prior)).to(flat)
        step = torch.linalg.solve(hessian.double(), gradient.double()).to(flat)
        while step.abs().max() > TOLERANCE and (trial := loss_and_probs(weights - step))[0] > loss:
            step /= 2
        weights = weights - step
        if not step.abs().max() > TOLERANCE:
            break
        loss, probs = trial
    return weights
