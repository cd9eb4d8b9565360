"""Sets some training sessions aside, to fit the ranker on examples that the network has not learned."""

import torch
from torch import Tensor

from gpan.sessions.data import Examples

EXAMPLES, MAX_SHARE = 30_000, 0.15
"""About so many examples are held out, and at most this share of them."""
MAX_STRIDE = 5


def held_out_sessions(train: Examples) -> Tensor:
    """For each session, whether it is kept from the gradient.

    The latest sessions are the most like those to come. But only they show the newest items, so they are
    held out at a stride, and the network has the rest.
    """
    sizes: Tensor = train.session.unique_consecutive(return_counts=True)[1]
    wanted = min(EXAMPLES, MAX_SHARE * len(train))
    stride = min(MAX_STRIDE, round(2 * MAX_SHARE * len(train) / wanted))
    is_late = sizes.flip(0).cumsum(0).flip(0) <= stride * wanted
    return is_late & (torch.arange(len(sizes), 0, -1, device=sizes.device) % stride == 0)


def held_out_examples(train: Examples) -> Tensor:
    """For each example, whether its session is."""
    session: Tensor = train.session.unique_consecutive(return_inverse=True)[1]
    return held_out_sessions(train)[session]
