"""The signals that come from pair counts. All are found in one pass over the partners of a query's items."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpan.ranking import kernels
from gpan.ranking.counts import Counts, scratch
from gpan.ranking.events import FlatEvents, Floats, Integers, log1p
from gpan.ranking.kernels import AFTER, AFTER_LATELY, BEFORE, CHANNELS, NEAR, NEAR_LATELY, SHARED, WALK

PAIRED, LATE = 256, 30
"""The latest events of a query whose partners count, and those that count as late."""
SHARE_UNIT = 1 / 300
"""A partner's share of an item's pairs at which its signal turns from linear to logarithmic."""


class PairSignal(NamedTuple):
    """log(1 + the weighted sum, over a query's events, of the candidate's count with the event's item)."""

    channel: int
    weighting: str
    """One of `_weightings`."""
    is_cosine: bool = False
    """Otherwise a count is taken as a share of the item's total."""


PAIR_SIGNALS = {
    "nearby.lately": PairSignal(NEAR_LATELY, "recent_mean"),
    "nearby.lately_all": PairSignal(NEAR_LATELY, "late_mean"),
    "nearby.walk_share": PairSignal(WALK, "liked_mean"),
    "nearby.to_last": PairSignal(NEAR, "last"),
    "nearby.cosine": PairSignal(NEAR, "liked", is_cosine=True),
    "nearby.recent_cosine": PairSignal(NEAR, "recent", is_cosine=True),
    "nearby.shared": PairSignal(SHARED, "liked", is_cosine=True),
    "nearby.walk": PairSignal(WALK, "liked", is_cosine=True),
    "nearby.recent_walk": PairSignal(WALK, "recent", is_cosine=True),
    "nearby.disliked_walk": PairSignal(WALK, "disliked", is_cosine=True),
    "sequence.after": PairSignal(AFTER, "recent_mean"),
    "sequence.after_last": PairSignal(AFTER, "last"),
    "sequence.after_lately": PairSignal(AFTER_LATELY, "recent_mean"),
    "sequence.before_last": PairSignal(BEFORE, "last"),
    "sequence.cosine": PairSignal(AFTER, "very_recent", is_cosine=True),
}
_CHANNELS, _WEIGHTINGS, _IS_COSINE = zip(*PAIR_SIGNALS.values(), strict=True)
_SCALES = np.array(_CHANNELS) + CHANNELS * np.array(_IS_COSINE)


def pair_signals(
    counts: Counts, events: FlatEvents, listed: NDArray[np.bool_], start: Integers, item: Integers
) -> dict[str, Floats]:
    """For the candidates `item`, of which each query's begin at `start`. `listed` flags the known events."""
    rows, weightings = events.item, _weightings(events, listed)
    decay = counts.decay(rows)
    scales = np.concatenate([counts.as_share(rows, decay) / SHARE_UNIT, counts.as_cosine(rows, decay)], 1)
    weights = np.array([weightings[name] for name in _WEIGHTINGS]).T * scales.take(_SCALES, 1)
    sums = pair_sums(counts, (events.start, rows, weights), _CHANNELS, (start, item))
    partner_scale = counts.inverse_root[item]
    np.multiply(sums, partner_scale, out=sums, where=(_SCALES >= CHANNELS)[:, None])
    return dict(zip(PAIR_SIGNALS, log1p(sums), strict=True))


def pair_sums(
    counts: Counts,
    sources: tuple[Integers, Integers, NDArray[Any]],
    channels: Any,
    candidates: tuple[Integers, Integers],
) -> Floats:
    """`kernels.pair_sums` as [n, candidates], for items that the counts may not have."""
    start, item, weights = sources
    weighted = start, np.ascontiguousarray(weights, np.float32)
    candidates = candidates[0], np.minimum(candidates[1], len(counts))
    sums = kernels.pair_sums(
        weighted, counts.rows(item), np.array(channels), candidates, scratch(len(counts))
    )
    return sums.T.copy()


def _weightings(events: FlatEvents, listed: NDArray[np.bool_]) -> dict[str, NDArray[Any]]:
    """How much each event counts. The means add up to 1 in each query."""
    recency = 1 / (1 + events.steps_back)
    is_paired = events.back < PAIRED
    liked = events.liked & is_paired
    is_late = listed & (events.back < LATE)
    return {
        "recent_mean": events.shares(recency * is_late),
        "late_mean": events.shares(is_late),
        "liked_mean": events.shares(liked),
        "last": events.shares(events.steps_back == 0),
        "liked": liked,
        "disliked": is_paired & ~liked,
        "recent": liked * recency,
        "very_recent": 4 * liked * recency**2,
    }
