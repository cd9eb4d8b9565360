"""The signals that come from pair counts. All are found in one pass over the partners of a query's items."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpan.ranking import kernels
from gpan.ranking.counts import Counts, scratch
from gpan.ranking.events import FlatEvents, Floats, Integers
from gpan.ranking.kernels import (
    AFTER,
    AFTER_LATELY,
    BEFORE,
    CHANNELS,
    NEAR,
    NEAR_LATELY,
    SHARED,
    WALK,
    Array,
    kernel,
)

PAIRED, LATE = 256, 30
"""The latest events of a query whose partners count, and those that count as late."""
SHARE_UNIT = 1 / 300
"""A partner's share of an item's pairs at which its signal turns from linear to logarithmic."""
WEIGHTINGS = ("recent_mean", "late_mean", "liked_mean", "last", "liked", "disliked", "recent", "very_recent")
"""How much each event counts; see `_weights`. The first four add up to 1 in each query."""


class PairSignal(NamedTuple):
    """log(1 + the weighted sum, over a query's events, of the candidate's count with the event's item)."""

    channel: int
    weighting: str
    """One of WEIGHTINGS."""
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
NEARBY, SEQUENCE = (
    tuple(name.removeprefix(group) for name in PAIR_SIGNALS if name.startswith(group))
    for group in ("nearby.", "sequence.")
)
_CHANNELS, _WEIGHTINGS, _IS_COSINE = np.array(
    [(own.channel, WEIGHTINGS.index(own.weighting), own.is_cosine) for own in PAIR_SIGNALS.values()]
).T.copy()


def pair_signals(
    counts: Counts, events: FlatEvents, listed: NDArray[np.bool_], start: Integers, item: Integers
) -> Floats:
    """[NEARBY + SEQUENCE, candidates]. Each query's begin at `start`, and `listed` flags known events."""
    weights = _weights(
        (events.start, events.steps_back, events.liked, listed),
        counts.scales(events.item),
        (_CHANNELS, _WEIGHTINGS, _IS_COSINE),
    )
    sums = pair_sums(counts, (events.start, events.item, weights), _CHANNELS, (start, item))
    _one_plus(sums, _IS_COSINE, counts.inverse_root[item])
    return np.log(sums, out=sums)


def pair_sums(
    counts: Counts,
    sources: tuple[Integers, Integers, NDArray[Any]],
    channels: Any,
    candidates: tuple[Integers, Integers],
) -> Floats:
    """`kernels.pair_sums` as [n, candidates], for items that the counts may not have."""
    start, item, weights = sources
    weighted = start, np.ascontiguousarray(weights, np.float32)
    marks = scratch(len(counts))
    return kernels.pair_sums(weighted, counts.rows(item), np.asarray(channels), candidates, marks)


@kernel
def _weights(events: tuple[Array, Array, Array, Array], scales: Array, signals: tuple[Array, ...]) -> Array:
    """[events, signals]: each event's weighting, times the `Counts.scales` of its item's row."""
    start, steps_back, liked, listed = events
    channels, weightings, is_cosine = signals
    found = np.empty((len(liked), len(channels)), np.float32)
    by_weighting = np.empty((len(liked), len(WEIGHTINGS)))
    for query in range(len(start) - 1):
        totals = np.zeros(len(WEIGHTINGS))
        for event in range(start[query], start[query + 1]):
            back, recency = start[query + 1] - 1 - event, 1 / (1 + steps_back[event])
            late, paired = 1.0 * (listed[event] and back < LATE), 1.0 * (back < PAIRED)
            like, last = paired * liked[event], 1.0 * (steps_back[event] == 0)
            own = recency * late, late, like, last, like, paired - like, like * recency, 4 * like * recency**2
            for number, weight in enumerate(own):
                by_weighting[event, number] = weight
                totals[number] += weight
        for event in range(start[query], start[query + 1]):
            for signal, number in enumerate(weightings):
                weight = by_weighting[event, number] / (max(totals[number], 1e-9) if number < 4 else 1)
                share, cosine = scales[1, event, channels[signal]], scales[2, event, channels[signal]]
                found[event, signal] = weight * (cosine if is_cosine[signal] else share / SHARE_UNIT)
    return found


@kernel
def _one_plus(sums: Array, is_cosine: Array, inverse_root: Array) -> None:
    """In place, and with a cosine's sums scaled by the candidate."""
    one = np.float32(1)
    for signal in range(len(sums)):
        for place in range(len(inverse_root)):
            sums[signal, place] = one + sums[signal, place] * (
                inverse_root[place] if is_cosine[signal] else one
            )


@kernel
def partner_weights(start: Array, steps_back: Array, liked: Array, as_cosine: Array) -> Array:
    """[events, channels], for `kernels.best_partners`. Late events weigh more, but in the walk all alike."""
    found = np.zeros((len(liked), CHANNELS), np.float32)
    for query in range(len(start) - 1):
        for event in range(max(start[query], start[query + 1] - PAIRED), start[query + 1]):
            if liked[event]:
                found[event, WALK] = as_cosine[event, WALK]
                for channel in (NEAR, AFTER, AFTER_LATELY):
                    found[event, channel] = as_cosine[event, channel] / (1 + steps_back[event])
    return found
