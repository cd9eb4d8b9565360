"""Sets some training sessions aside, to fit the ranker on examples that the network has not learned."""

import numpy as np
import torch
from torch import Tensor

from gpan.core.dataset import splitmix64
from gpan.tasks.sessions.data import Examples

EXAMPLES, MAX_SHARE = 30_000, 0.15
"""About so many examples are held out, and at most this share of them."""
MAX_STRIDE = 5
GOAL_SESSIONS, GOAL_SPAN = 5000, 0.6
"""With a goal: at most so many sessions that reach it, from this latest share of those."""


def held_out_sessions(train: Examples) -> Tensor:
    """For each session, whether it is kept from the gradient.

    The latest sessions are the most like those to come. But only they show the newest items, so one in every
    few is held out, and the network has the rest.
    """
    sizes: Tensor = train.session.unique_consecutive(return_counts=True)[1]
    if train.goal is not None:
        return _held_out_for_goal(train.goal, sizes)
    wanted = min(EXAMPLES, MAX_SHARE * len(train))
    stride = min(MAX_STRIDE, round(2 * MAX_SHARE * len(train) / wanted))
    is_late = sizes.flip(0).cumsum(0).flip(0) <= stride * wanted
    return is_late & _one_in(stride, torch.arange(len(sizes), device=sizes.device).flip(0))


def _held_out_for_goal(goal: Tensor, sizes: Tensor) -> Tensor:
    """Few sessions reach the goal, and only they teach the ranker. So it gets every other one of them."""
    reaches = goal.cumsum(0)[sizes.cumsum(0) - 1].diff(prepend=sizes.new_zeros(1)) > 0
    following = reaches.flip(0).cumsum(0).flip(0)
    is_late = following <= min(2 * GOAL_SESSIONS, GOAL_SPAN * int(reaches.sum()))
    return reaches & is_late & _one_in(2, following)


def _one_in(stride: int, numbers: Tensor) -> Tensor:
    """Flags one of every `stride` consecutive numbers. A hash says which, since a log may have a rhythm."""
    run, place = np.divmod(numbers.cpu().numpy().astype(np.uint64), np.uint64(stride))
    return torch.from_numpy(splitmix64(run) % np.uint64(stride) == place).to(numbers.device)


def held_out_examples(train: Examples) -> Tensor:
    """For each example, whether its session is."""
    session: Tensor = train.session.unique_consecutive(return_inverse=True)[1]
    return held_out_sessions(train)[session]
