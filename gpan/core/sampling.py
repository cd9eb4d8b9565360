"""Chooses the items that one step of a sampled softmax scores."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Candidates:
    """The items that one step scores: the batch's own, counted exactly, then draws from the rest.

    The rest is cut into equal runs with one draw from each, which stands for its run. Items are numbered
    in a random order, so a run is a random set; and no draw can repeat another.
    """

    items: Tensor
    own: Tensor
    """The batch's own items, ascending, then numbers past the catalogue."""
    log_weights: Tensor
    """Added to each candidate's logit."""

    @classmethod
    def draw(cls, clicked: Tensor, catalogue: int, negatives: int, rng: np.random.Generator) -> Self:
        """No shape depends on a GPU's data: there, the room that repeated items leave goes to more draws."""
        ordered = clicked.sort().values
        distinct = F.pad((ordered.diff() > 0).cumsum(0), (1, 0))
        exact = distinct[-1] + 1
        size = min(catalogue, negatives + (int(exact) if clicked.is_cpu else len(clicked)))
        place = torch.arange(size, device=clicked.device)
        own = (place + catalogue).scatter_(0, distinct, ordered)

        rest, draws, run = catalogue - exact, (size - exact).clamp(min=1), (place - exact).clamp(min=0)
        first = run * rest // draws
        span = (run + 1) * rest // draws - first
        uniform = torch.from_numpy(rng.random(size))
        uniform = (uniform.pin_memory() if clicked.is_cuda else uniform).to(clicked.device, non_blocking=True)
        nth = first + (uniform * span).long()
        # The n-th item outside `own` lies past as many own items as have at most n others before them.
        drawn = nth + torch.searchsorted(own - place, nth, right=True)
        is_own = place < exact
        return cls(torch.where(is_own, own, drawn), own, torch.where(is_own, 1, span).log())

    def column(self, items: Tensor) -> Tensor:
        """Where some of the batch's own items stand among the candidates."""
        return torch.searchsorted(self.own, items)
