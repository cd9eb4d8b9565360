"""How sure a difference between two models is: a paired bootstrap over sessions or users."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

RESAMPLES = 2000
CONFIDENCE = 0.95
MIN_UNITS = 20
"""Sessions or users. With fewer, a bootstrap interval is too narrow to be believed."""


@dataclass(frozen=True)
class PerExampleMetric:
    """A metric before averaging: it is `mean(values) ** power`. Examples are in the source's order."""

    values: NDArray[np.float64]
    units: NDArray[np.int64]
    """Each example's session or user. Examples of one unit are not independent, and are drawn together."""
    unknown_items: float
    """The share of the examples whose item the model has never seen."""
    power: float = 1.0
    counts: NDArray[np.float64] | None = None
    """What each example adds to the mean's denominator, if not 1."""

    @property
    def unit_count(self) -> int:
        """The sessions or users that count in the metric."""
        return len(np.unique(self.units if self.counts is None else self.units[self.counts > 0]))

    @property
    def metric(self) -> float:
        total = len(self.values) if self.counts is None else self.counts.sum()
        return float((self.values.sum() / total) ** self.power) if total else 0.0

    def select(self, examples: NDArray[np.bool_]) -> Self:
        """The metric on some of the examples."""
        counts = None if self.counts is None else self.counts[examples]
        return replace(self, values=self.values[examples], units=self.units[examples], counts=counts)

    def as_dict(self) -> dict[str, Any]:
        """Its fields as JSON takes them."""
        return {name: v.tolist() if isinstance(v, np.ndarray) else v for name, v in vars(self).items()}

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> Self:
        """The reverse of `as_dict`."""
        fields: dict[str, Any] = {
            name: np.array(v) if isinstance(v, list) else v for name, v in saved.items()
        }
        return cls(**fields)


@dataclass(frozen=True)
class Gain:
    """How much better one model is than another, in the metric's own units."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, value: float, resamples: NDArray[np.float64]) -> "Gain":
        low, high = np.quantile(resamples, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
        return cls(value, float(low), float(high))


def resampled(runs: Sequence[PerExampleMetric]) -> NDArray[np.float64]:
    """[runs, RESAMPLES]: each run's metric on the same resamples of the units."""
    assert all(np.array_equal(run.units, runs[0].units) for run in runs), "runs must share their examples"
    unit = np.unique(runs[0].units, return_inverse=True)[1]
    sums = np.array([[np.bincount(unit, column) for column in (run.values, run.counts)] for run in runs])
    rng, count, means = np.random.default_rng(0), sums.shape[2], []
    for _ in range(RESAMPLES):
        totals = sums.reshape(-1, count) @ np.bincount(rng.integers(count, size=count), minlength=count)
        means.append(totals[::2] / totals[1::2].clip(min=np.finfo(float).tiny))
    return np.asarray((np.array(means) ** [run.power for run in runs]).T)


def paired_gain(model: PerExampleMetric, baseline: PerExampleMetric, sign: int) -> Gain:
    """How much better `model` is than `baseline`, with its interval. `sign` is -1 if less is better."""
    ours, theirs = resampled([model, baseline])
    return Gain.of(sign * (model.metric - baseline.metric), sign * (ours - theirs))
