"""A small network that orders each user's candidates, fitted on events that got no gradient step.

Embeddings are overconfident on what they have memorised and blur rare pairs, which counts keep. How to weigh
the two, and trends, order and repeats, differs from log to log, so it is fitted and not configured.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpan.core.config import TrainConfig
from gpan.core.distributed_context import SINGLE_PROCESS
from gpan.core.optimizer import Optimizer
from gpan.topn.signals import RETRIEVAL, Candidates

HIDDEN, STEPS, BATCH_USERS, RATE = 24, 200, 192, 0.04
PENALTY = 2.0
"""The weight of the prior, that the retrieval score is right, against the sum of the users' losses."""
SIGNALS = len(RETRIEVAL)
_SHAPES = (SIGNALS,), (HIDDEN, SIGNALS), (HIDDEN,), (HIDDEN,)


class Reranker(nn.Module):
    """The retrieval score, plus a linear and a one-layer correction from the standardised signals."""

    moments: Tensor
    """[2, signals]: the means and the standard deviations."""
    weights: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("moments", torch.stack([torch.zeros(SIGNALS), torch.ones(SIGNALS)]))
        self.register_buffer("weights", torch.zeros(sum(map(np.prod, _SHAPES))))

    def scores(self, candidates: Candidates, own: tuple[Tensor, Tensor] | None) -> Tensor:
        """[users, items]: the candidates in their new order, and below them the rest as they were retrieved.

        `own` are (user, item) pairs that could not be candidates, and keep their standing among them.
        """
        scores, items, valid = candidates.retrieval, candidates.items, candidates.valid
        before = scores.gather(1, items)
        change = self.correction(candidates.signals) * valid
        after, mean_change = before + change, change.sum(1) / valid.sum(1).clamp(min=1)
        kept = None if own is None else scores[own] + mean_change[own[0]]
        lowest_before, lowest_after = (side.where(valid, torch.inf).amin(1) for side in (before, after))
        scores.add_((lowest_after - lowest_before - 1e-3).nan_to_num_(0.0)[:, None]).scatter_(1, items, after)
        if own is not None and kept is not None:
            scores[own] = kept
        return scores

    def correction(self, signals: Tensor) -> Tensor:
        """[..., signals] -> [...]: what is added to a candidate's retrieval score."""
        return _correction((signals - self.moments[0]) / self.moments[1], self.weights)

    def fit(self, signals: Tensor, retrieval: Tensor, hits: Tensor, seed: int) -> None:
        """[users, candidates, signals], and [users, candidates] scores and shares of each user's targets."""
        if not len(signals):
            self.weights.zero_()
            return
        std, mean = torch.std_mean(signals.flatten(0, 1), 0, correction=0)
        self.moments.copy_(torch.stack([mean, std.where(std > 1e-4, torch.inf)]))
        inputs, rng = (signals - self.moments[0]) / self.moments[1], np.random.default_rng(seed)
        start = np.zeros(len(self.weights), np.float32)
        start[SIGNALS : SIGNALS * (1 + HIDDEN)] = rng.normal(0, SIGNALS**-0.5, HIDDEN * SIGNALS)
        holder = nn.ParameterList([torch.from_numpy(start).to(self.weights.device)])
        optimizer, weights = Optimizer(holder, TrainConfig(), 0.0), holder[0]
        with torch.enable_grad():
            for step in range(STEPS):
                users = torch.from_numpy(rng.permutation(len(inputs))[:BATCH_USERS]).to(inputs.device)
                scores = retrieval[users] + _correction(inputs[users], weights)
                loss = -(scores.log_softmax(1) * hits[users]).sum() / len(users)
                (loss + PENALTY / len(inputs) * weights.square().sum()).backward()
                optimizer.step(RATE * (1 - step / STEPS), SINGLE_PROCESS)
        self.weights.copy_(weights.detach())


def _correction(inputs: Tensor, weights: Tensor) -> Tensor:
    """[..., signals] -> [...]"""
    linear, hidden, bias, out = weights.split([int(np.prod(shape)) for shape in _SHAPES])
    correction: Tensor = inputs @ linear + F.silu(F.linear(inputs, hidden.view(_SHAPES[1]), bias)) @ out
    return correction
