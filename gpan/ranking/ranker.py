"""The ranker: a small network from a candidate's signals to its score.

A network is overconfident on what it has memorised, and blurs the rare pairs and the trends that counts keep.
How to weigh them differs from log to log, so it is fitted and not configured.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from gpan.core.config import TrainConfig
from gpan.core.distributed_context import SINGLE_PROCESS
from gpan.ranking.events import Floats
from gpan.ranking.kernels import Array, kernel
from gpan.training.layers import grouped_softmax
from gpan.training.optimizer import Optimizer

HIDDEN = (48, 16)
BATCH_ROWS, MIN_STEPS, MAX_STEPS, PASSES = 4096, 150, 2000, 8
RATE = 0.01
PENALTIES = (10.0, 6.0, 2.0, 2.0)
"""For each layer, the weight of the prior against the sum of all losses. So it decides on a small log."""
FEW_TARGETS, MAX_PENALTY_FACTOR = 1500, 5
"""With fewer, the penalties rise in proportion: there are then more signals than the targets can weigh."""


@dataclass(frozen=True)
class Lists:
    """The ranker's examples: lists of candidates, end to end. All but `names` are [candidates]."""

    names: Sequence[str]
    signals: Floats
    """[candidates, names]"""
    number: NDArray[np.int64]
    """The candidate's list; ascending."""
    target: Floats
    """How much it counts that this one was chosen, or 0."""
    offset: Floats
    """Added to its score, such as the correction for sampling it."""


@dataclass(frozen=True)
class Ranker:
    """A linear term plus two hidden layers, on the signals that it `names`."""

    names: tuple[str, ...]
    linear: Tensor
    """[signals]"""
    first: Tensor
    """[hidden, signals + 1], with the bias last"""
    second: Tensor
    """[units, hidden + 1]"""
    out: Tensor
    """[units]"""
    slopes: Tensor
    """[signals]: how much a likely candidate's score rises with each, on average."""
    limits: Tensor
    """[3, signals]: the least and the largest value that the fit saw, and the prior's weight.

    Past those values only the prior counts. A new item can lie far outside, where the fit says nothing.
    """

    @classmethod
    def of_prior(cls, prior: Mapping[str, float]) -> Self:
        """The linear ranker with these weights."""
        linear = torch.tensor([*prior.values()], dtype=torch.float32)
        hidden = torch.zeros(1, len(prior) + 1), torch.zeros(1, 2), torch.zeros(1)
        return cls(tuple(prior), linear, *hidden, linear, no_limits(len(prior)))

    @cached_property
    def groups(self) -> list[str]:
        return list(dict.fromkeys(name.partition(".")[0] for name in self.names))

    def without(self, name: str) -> Self:
        """For a signal that will always be 0."""
        kept = [place for place, own in enumerate(self.names) if own != name]
        names = tuple(self.names[place] for place in kept)
        return replace(
            self,
            names=names,
            linear=self.linear[kept],
            first=self.first[:, [*kept, -1]],
            slopes=self.slopes[kept],
            limits=self.limits[:, kept],
        )

    def scores(self, inputs: Floats) -> Floats:
        """[signals, candidates] -> [candidates]"""
        within, scores = _within(np.ascontiguousarray(inputs), *self._on_host)
        scores += self._hidden(torch.from_numpy(within.T)).numpy()
        return scores

    def slope(self, name: str) -> float:
        return float(self.slopes[self.names.index(name)]) if name in self.names else 0.0

    def tensors(self) -> dict[str, Tensor]:
        """What is stored."""
        names = torch.tensor(list(" ".join(self.names).encode()), dtype=torch.uint8)
        return {spec.name: getattr(self, spec.name).clone() for spec in fields(self)[1:]} | {"names": names}

    @classmethod
    def of_tensors(cls, tensors: Mapping[str, Tensor]) -> Self:
        """The reverse of `tensors`. It copies them, since a product's rounding depends on their alignment."""
        weights = {name: tensor.cpu().clone() for name, tensor in tensors.items()}
        return cls(tuple(bytes(weights.pop("names").tolist()).decode().split()), **weights)

    def _forward(self, inputs: Tensor) -> Tensor:
        """[candidates, signals] -> [candidates]"""
        return torch.addmv(self._hidden(inputs), inputs, self.linear)

    def _hidden(self, inputs: Tensor) -> Tensor:
        """`_forward` without the linear term."""
        for weight, bias in self._layers:
            inputs = F.silu(torch.addmm(bias, inputs, weight), inplace=not torch.is_grad_enabled())
        return torch.mv(inputs, self.out)

    @cached_property
    def _on_host(self) -> tuple[Floats, Floats]:
        return self.limits.contiguous().numpy(), self.linear.numpy()

    @cached_property
    def _layers(self) -> list[tuple[Tensor, Tensor]]:
        return [(own[:, :-1].T.contiguous(), own[:, -1].contiguous()) for own in (self.first, self.second)]


def no_limits(signals: int) -> Tensor:
    return torch.tensor([[-torch.inf], [torch.inf], [0]]).repeat(1, signals)


@kernel
def _within(inputs: Array, limits: Array, linear: Array) -> tuple[Array, Array]:
    """The inputs within their `limits`; and the linear term, with the prior's for what lies past them."""
    within, scores = np.empty_like(inputs), np.zeros(inputs.shape[1], np.float32)
    for signal in range(len(inputs)):
        low, high, prior, weight = limits[0, signal], limits[1, signal], limits[2, signal], linear[signal]
        for place in range(len(scores)):
            value = inputs[signal, place]
            within[signal, place] = kept = low if value < low else high if value > high else value
            scores[place] += weight * kept + prior * (value - kept)
    return within, scores


def fit_ranker(lists: Lists, prior: Ranker, linear_only: Sequence[str], seed: int) -> Ranker:
    """The ranker that best picks the targets out of their lists, by a softmax.

    It starts from the linear `prior` and is pulled towards it. The hidden layers do not read the
    signals in `linear_only`. It standardises the signals of `lists` in place.
    """
    rng, signals = np.random.default_rng(seed), torch.from_numpy(lists.signals)
    start = torch.tensor([prior.slope(name) for name in lists.names])
    offset = signals @ start + torch.from_numpy(lists.offset)
    limits = torch.stack([signals.amin(0), signals.amax(0), start])
    std, mean = torch.std_mean(signals[:: 1 + len(signals) // 100_000], 0, correction=0)
    scale = (1 / std.clamp(min=0.25)).where(std > 1e-4, 0)  # a rare flag must not become huge
    signals.sub_(mean).mul_(scale)
    is_read = torch.tensor([name not in linear_only for name in lists.names] + [True])

    def layer(units: int, inputs: int) -> Tensor:
        return F.pad(torch.from_numpy(rng.normal(0, inputs**-0.5, (units, inputs))).float(), (0, 1))

    first, second = layer(HIDDEN[0], len(start)), layer(HIDDEN[1], HIDDEN[0])
    weights = nn.ParameterList([torch.zeros(len(start)), first, second, torch.zeros(HIDDEN[1])])

    def correction() -> Ranker:
        linear, first, second, out = weights
        return Ranker(tuple(lists.names), linear, first * is_read, second, out, start, limits)

    number, target = torch.from_numpy(lists.number), torch.from_numpy(lists.target)
    edges = np.unique([*lists.number.searchsorted(lists.number[::BATCH_ROWS]), len(number)])
    batches = [slice(*pair) for pair in pairwise(edges.tolist())]
    steps, total = min(MAX_STEPS, max(MIN_STEPS, PASSES * len(batches))), float(target.sum())
    order = np.concatenate([rng.permutation(len(batches)) for _ in range(math.ceil(steps / len(batches)))])
    optimizer = Optimizer(weights, TrainConfig(), 0.0)
    strength = min(MAX_PENALTY_FACTOR, max(1, FEW_TARGETS / total)) / total
    with torch.enable_grad():
        for step in range(steps):
            rows = batches[order[step]]
            scores = correction()._forward(signals[rows]) + offset[rows]
            gradient = _softmax_gradient(scores.detach(), number[rows], target[rows])
            (scores @ (gradient * (len(batches) / total))).backward()
            for weight, penalty in zip(weights, PENALTIES, strict=True):
                weight.grad.add_(weight.detach(), alpha=penalty * strength)
            optimizer.step(RATE * min(1, (step + 1) / 20) * (1 - step / steps), SINGLE_PROCESS)
        weights.requires_grad_(False)
        fitted, rows = correction(), slice(edges[min(len(batches), 8)])
        inputs = signals[rows].clone().requires_grad_()
        scores = fitted._forward(inputs) + offset[rows]
        likely = _softmax_gradient(scores.detach(), number[rows], target[rows]) + target[rows]
        slopes = torch.autograd.grad(scores @ (likely / likely.sum()), inputs)[0].sum(0)
    first = fitted.first[:, :-1] * scale
    return replace(
        fitted,
        linear=start + fitted.linear * scale,
        first=torch.cat([first, (fitted.first[:, -1] - first @ mean)[:, None]], 1),
        second=fitted.second.data,
        out=fitted.out.data,
        slopes=start + slopes * scale,
    )


def _softmax_gradient(scores: Tensor, number: Tensor, target: Tensor) -> Tensor:
    """The gradient of the cross-entropy of a softmax over each list, by the scores."""
    own, lists = number - number[0], int(number[-1] - number[0]) + 1
    return (
        grouped_softmax(scores, own, lists) * target.new_zeros(lists).index_add_(0, own, target)[own] - target
    )
