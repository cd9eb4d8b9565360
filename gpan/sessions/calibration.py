"""Sets some training sessions aside, to fit the blend on examples that the network has not learned."""

from dataclasses import replace

import torch
from torch import Tensor

from gpan.core.dataset import Queries
from gpan.core.scores import Entries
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


def other_clicks(train: Examples, items: int) -> Tensor:
    """[items]: the clicks on each outside the held-out sessions."""
    return train.whole()[~held_out(train)].entries()[1].bincount(minlength=items)


def clicks_before_held_out(train: Examples) -> int:
    """How many clicks come before the first held-out session."""
    starts = train.whole().start[held_out(train)]
    return int(starts[0]) if len(starts) else len(train.prefixes.values)


def as_unknown(prefixes: Queries, known: Tensor) -> Queries:
    """With each item that is not `known` numbered past the catalogue, by adding its size."""
    number = torch.arange(len(known), device=known.device) + len(known) * ~known
    return replace(prefixes, values=number[prefixes.values])


def calibration_set(train: Examples, items: int, repeats_unknown: bool) -> tuple[Queries, Entries]:
    """The held-out prefixes, and the target of each with how much it counts.

    An item that no other session has would be unknown in real use. As a target it is left out, unless the
    model `repeats_unknown`: then it is numbered as an unknown item is, and counts where it is a repeat.
    """
    known = other_clicks(train, items) > 0
    eligible = ~gets_gradient(train) & (known[train.targets] | (train.repeated & repeats_unknown))
    prefixes, targets = train.prefixes[eligible], targets_of(train, eligible)
    if not repeats_unknown:
        return prefixes, targets
    return as_unknown(prefixes, known), replace(targets, item=targets.item + items * ~known[targets.item])


def targets_of(train: Examples, examples: Tensor) -> Entries:
    """For the flagged `examples`: each one's place among them, its target, and how much it counts."""
    targets, weights = train.targets[examples].long(), train.weights(examples)
    row = torch.arange(len(targets), device=targets.device)
    return Entries(
        row, targets, torch.ones_like(row).float() if weights is None else weights / weights.mean()
    )
