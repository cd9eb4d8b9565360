"""How sure a difference between two models is: a paired bootstrap over sessions or users."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

RESAMPLES = 2000
CONFIDENCE = 0.95


@dataclass(frozen=True)
class Outcomes:
    """A metric before averaging: it is `mean(values) ** power`. Examples are in the source's order."""

    values: NDArray[np.float64]
    units: NDArray[np.int64]
    """Each example's session or user. Examples of one unit are not independent, and are drawn together."""
    unknown_items: float
    """The share of the examples whose item the model has never seen."""
    power: float = 1.0

    @property
    def metric(self) -> float:
        return float(self.values.mean() ** self.power)


@dataclass(frozen=True)
class Gain:
    """How much better one model is than another, in the metric's own units."""

    value: float
    low: float
    high: float


def paired_gain(model: Outcomes, rival: Outcomes, sign: int) -> Gain:
    """`sign` is 1 if more of the metric is better, -1 if less is."""
    assert np.array_equal(model.units, rival.units), "both must have met the same examples"
    unit = np.unique(model.units, return_inverse=True)[1]
    sums = np.stack([np.bincount(unit, values) for values in (model.values, rival.values, None)])
    rng, count, gains = np.random.default_rng(0), sums.shape[1], []
    for _ in range(RESAMPLES):
        ours, theirs, examples = sums @ np.bincount(rng.integers(count, size=count), minlength=count)
        gains.append(sign * ((ours / examples) ** model.power - (theirs / examples) ** model.power))
    low, high = np.quantile(gains, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return Gain(sign * (model.metric - rival.metric), float(low), float(high))
