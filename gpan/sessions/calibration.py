"""Sets some training sessions aside, to fit the blend on examples that the network has not learned."""

from dataclasses import replace

import torch
from torch import Tensor

from gpan.core.dataset import Queries
from gpan.sessions.data import Examples

HELD_OUT, HELD_OUT_SHARE = 5000, 0.1

STRIDE = 3


def held_out(train: Examples) -> Tensor:
    """For each session, whether it is kept from the gradient for `Blend.fit`.

    The latest sessions are the most like those to come. But only they show the newest items, so the network
    must have most of them.
    """
    sizes: Tensor = train.session.unique_consecutive(return_counts=True)[1]
    from_here = sizes.flip(0).cumsum(0).flip(0)
    latest = from_here <= STRIDE * min(HELD_OUT, HELD_OUT_SHARE * len(train))
    return latest & (torch.arange(len(sizes), 0, -1, device=sizes.device) % STRIDE == 0)


def gets_gradient(train: Examples) -> Tensor:
    """For each example, whether the gradient may see it."""
    session: Tensor = train.session.unique_consecutive(return_inverse=True)[1]
    return ~held_out(train)[session]


def calibration_set(train: Examples, items: int, repeats_unknown: bool) -> tuple[Queries, Tensor]:
    """The held-out prefixes and targets.

    An item that no other session has would be unknown in real use. As a target it is left out, unless the
    model `repeats_unknown`: then it is numbered as an unknown item is, and counts where it is a repeat.
    """
    trained_items = train.whole()[~held_out(train)].entries()[1]
    known = trained_items.bincount(minlength=items) > 0
    eligible = ~gets_gradient(train) & (known[train.targets] | (train.repeated & repeats_unknown))
    prefixes, targets = train.prefixes[eligible], train.targets[eligible]
    if not repeats_unknown:
        return prefixes, targets
    number = torch.arange(items, device=known.device) + items * ~known
    return replace(prefixes, values=number[prefixes.values]), number[targets]
