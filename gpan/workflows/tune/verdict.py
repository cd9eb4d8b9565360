"""Whether a search found anything: the saved model against the start, on events that chose neither."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gpan.core.intervals import CONFIDENCE, MIN_UNITS, Gain, PerExampleMetric, resampled
from gpan.core.metrics import metric_label
from gpan.core.task import Evaluation
from gpan.workflows.tune.combination import Winner
from gpan.workflows.tune.trials import Trial, Trials

STAND_IN_FACTOR = 2.0
"""On the relative error of a metric that stands in for the objective. AUC's is about twice RMSE's."""


@dataclass(frozen=True)
class SearchVerdict:
    """The finding of a search. The gain is in the objective's units, and above 0 for the better."""

    improved: bool
    gain: float
    low: float
    high: float
    trial: int
    """The winner; of a combination, its first."""
    text: str


@dataclass(frozen=True)
class Measurement:
    """A model's objective on the test part, with what its uncertainty is worked out from."""

    value: float
    per_example: PerExampleMetric
    """The objective example by example; for one that has no such form, the task's default objective."""

    @classmethod
    def of(cls, saved: Mapping[str, Any] | None) -> Self | None:
        """The reverse of `measured`."""
        return cls(saved["value"], PerExampleMetric.of(saved["per_example"])) if saved else None


def measured(evaluation: Evaluation, trials: Trials) -> dict[str, Any] | None:
    """A Measurement as JSON takes it, unless the objective is undefined on the test part."""
    name, default = (key.removeprefix("val/") for key in (trials.metric, trials.task.metric))
    per_example = evaluation.per_example.get(name) or evaluation.per_example.get(default)
    if name not in evaluation.metrics or not per_example:
        return None
    return {"value": evaluation.metrics[name], "per_example": per_example.as_dict()}


def decide(
    trials: Trials,
    winner: Winner,
    saved: Measurement | None,
    test_start: Callable[[Trial, int], Measurement | None],
) -> SearchVerdict:
    """`test_start` refits the start, with its seed plus an offset, and tests it.

    A gain that is narrowly clear may be a seed's luck, so it must also hold against a second seed.
    """
    number, count = winner.trials[0].number, len(trials.all)
    start = next((trial for trial in trials.contenders() if trial.number == 0), None)
    chosen = f"trial {number}" if len(winner.trials) == 1 else f"the combination of trials {winner.label}"
    chosen = f"of {count} configs, {chosen} is saved as the best bet on validation"

    def without_figures(text: str) -> SearchVerdict:
        return SearchVerdict(not start, 0.0, 0.0, 0.0, number, text)

    if not start:
        return without_figures(f"The starting config failed: {chosen}.")
    if winner.label == "0":
        cause = (
            f"of {count} configs, none is a better bet on validation" if count > 1 else "no other was tried"
        )
        return without_figures(f"The starting config is kept: {cause}.")
    if not saved or saved.per_example.unit_count < MIN_UNITS:
        return without_figures(f"No clear gain: {chosen}, but the test part is too small to show one.")
    first = test_start(start, 0)
    if not first or not np.array_equal(first.per_example.units, saved.per_example.units):
        return without_figures(f"No clear gain: {chosen}, but its test examples are not the start's.")
    gain = _gain(saved, first, trials.sign)
    if 0 < gain.low < gain.value / 2 and (second := test_start(start, 1)):
        again = _gain(saved, second, trials.sign)
        gain = Gain(gain.value, min(gain.low, again.low), max(gain.high, again.high))
    label = metric_label(trials.metric.replace("val/", "test/"))
    finding = "Improved" if gain.low > 0 else "Worse than the start" if gain.high < 0 else "No clear gain"
    text = (
        f"{finding}: {chosen}. It has {label} {saved.value:.4f} "
        f"against the start's {first.value:.4f}, a gain of {gain.value:+.4f} "
        f"({CONFIDENCE:.0%} interval {gain.low:+.4f} to {gain.high:+.4f})."
    )
    return SearchVerdict(gain.low > 0, gain.value, gain.low, gain.high, number, text)


def _gain(saved: Measurement, start: Measurement, sign: int) -> Gain:
    """By a paired bootstrap over sessions or users."""
    ours, theirs = resampled([saved.per_example, start.per_example])
    errors = ours - theirs - (saved.per_example.metric - start.per_example.metric)
    scale = saved.value / (saved.per_example.metric or 1)
    if not math.isclose(scale, 1, rel_tol=1e-4) and saved.value:
        errors *= scale * STAND_IN_FACTOR
    gain = sign * (saved.value - start.value)
    return Gain.of(gain, gain + sign * errors)
