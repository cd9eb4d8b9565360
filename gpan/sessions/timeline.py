"""Where to cut a log of sessions for retraining."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpan.core.holdout import holdout_size


@dataclass(frozen=True)
class Edges:
    first: int
    """Sessions before this one ended outside the window."""
    edge: int
    """Sessions from this one on are held out."""
    asked: NDArray[np.bool_]
    """For each click held out, whether it is an example's target."""
    trained_until: int


def cut_latest(
    lengths: NDArray[np.int64],
    moments: NDArray[np.int64],
    count: int | None,
    window: int | None,
    after: int | None,
) -> Edges:
    """Sessions are in the order of their ends, and `moments` has an entry for each click.

    Whole sessions are held out. But a session may have begun before `after`, and an earlier model may
    have trained on that part of it, so only the clicks after it are asked.
    """
    starts = np.cumsum(lengths) - lengths
    ends = np.maximum.reduceat(moments, starts)
    first = int(np.searchsorted(ends, max(int(ends[0]), int(ends[-1]) - window))) if window else 0
    asked = np.ones(len(moments), bool) if after is None else moments > after
    asked[starts] = False
    size = holdout_size(count, int((lengths[first:] - 1).sum()))
    from_the_end = np.cumsum(np.add.reduceat(asked, starts, dtype=np.int64)[::-1])
    wanted = min(size, from_the_end[-1])
    held_out = int(np.searchsorted(from_the_end, wanted)) + 1
    edge = min(max(first + 1, len(lengths) - held_out), len(lengths))
    until = int(ends[edge - 1])
    return Edges(first, edge, asked[lengths[:edge].sum() :], until if after is None else max(until, after))
