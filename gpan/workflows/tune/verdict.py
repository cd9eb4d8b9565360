"""Whether a search found anything: its best trial against the start, beyond what luck would give."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from scipy import stats

from gpan.core.intervals import CONFIDENCE, MIN_UNITS, resampled
from gpan.core.metrics import metric_label
from gpan.workflows.tune.trials import FAILED, FINISHED, Measurement, Trial, Trials

NOISE_FREEDOM = 5
"""The degrees of freedom granted to the noise: two from the seeds, and more since the bootstrap bounds it."""


@dataclass(frozen=True)
class Verdict:
    """The finding of a search. The gain is in the objective's units, and above 0 for the better."""

    improved: bool
    gain: float
    """Of the winner over the start; where the start is kept, of the best other trial."""
    low: float
    high: float
    trial: int
    """The winner."""
    text: str


@dataclass(frozen=True)
class Interval:
    """One finished trial's gain over the start."""

    trial: Trial
    gain: float
    reach: float
    """How far the interval goes either way."""


def decide(trials: Trials) -> Verdict:
    """Keep the start, unless a trial clearly beats it. Of those as good as the best, the cheapest wins."""
    finished = [trial for trial in trials.ranked() if trial.outcome == FINISHED]
    best, label, found = finished[0], metric_label(trials.metric), intervals(trials)
    configs = f"{len(trials.all)} configs"
    if all(trial.number for trial in finished):
        text = (
            f"The starting config failed, so trial {best.number}, the best of {configs}, wins unchallenged."
        )
        return Verdict(True, 0.0, 0.0, 0.0, best.number, text)
    start = next(trial for trial in finished if trial.number == 0)
    if not found:
        cause = (
            f"validation has under {MIN_UNITS} sessions or users, too few to show a gain"
            if len(finished) > 1
            else "no other config ran in full"
        )
        return Verdict(False, 0.0, 0.0, 0.0, 0, f"The starting config is kept: {cause}.")
    clear = [interval for interval in found if interval.gain > interval.reach]
    top = shown = max(clear or found, key=lambda interval: interval.gain)
    if clear:
        equals = [c for c in clear if top.gain - c.gain <= standard_error(trials, top.trial, c.trial)]
        shown = min(equals, key=lambda interval: (trials.cost(interval.trial), -interval.gain))
    gain, low, high, number = (
        shown.gain,
        shown.gain - shown.reach,
        shown.gain + shown.reach,
        shown.trial.number,
    )
    figures = (
        f"{label} {trials.value(shown.trial):.4f} against the start's {trials.value(start):.4f}, "
        f"a gain of {gain:+.4f} ({CONFIDENCE:.0%} interval {low:+.4f} to {high:+.4f})"
    )
    if not clear:
        text = f"No clear gain: the starting config is kept. Of {configs}, trial {number} came closest to one"
        return Verdict(False, gain, low, high, 0, f"{text}, with {figures}.")
    cheaper = f" It is cheaper than trial {top.trial.number}, and as good." * (shown is not top)
    return Verdict(
        True, gain, low, high, number, f"Improved: of {configs}, trial {number} has {figures}.{cheaper}"
    )


def intervals(trials: Trials) -> list[Interval]:
    """Each finished trial against the start.

    The intervals hold all at once for every config that was tried (Bonferroni), and so for the best of them.
    """
    start, *others = sorted(trials.all, key=lambda trial: trial.number)
    if not start.measurement or start.measurement.per_example.unit_count < MIN_UNITS:
        return []
    tried = max(1, sum(trial.outcome != FAILED for trial in others))
    quantile = float(stats.norm.isf((1 - CONFIDENCE) / 2 / tried))
    return [
        Interval(
            trial,
            trials.sign * (trial.measurement.value - start.measurement.value),
            quantile * standard_error(trials, trial, start),
        )
        for trial in others
        if trial.measurement and trial.outcome == FINISHED
    ]


def standard_error(trials: Trials, one: Trial, other: Trial) -> float:
    """Of the difference between two finished trials: from the validation sample, and from their seeds."""
    assert one.measurement
    assert other.measurement
    seeds = trials.share * _seed_variance(trials)  # a longer training averages more of its luck away
    return math.sqrt(_sampling_variance([one.measurement, other.measurement]) + seeds)


def differs_beyond_seeds(trials: Trials) -> bool:
    """Whether the first-round figures vary more than the start's do from seed to seed, by an F-test."""
    values = [v for t in trials.all if t.outcome != FAILED and (v := trials.first_round_value(t)) is not None]
    if len(set(values)) < 2:
        return False
    seeds = list(trials.seeds.values())
    if len(seeds) < 2:  # only a model without gradient steps has none
        return True
    sampling = _sampling_variance(seeds)
    noise = (sampling + _seed_variance(trials)) / 2
    return statistics.variance(values) > noise * stats.f.ppf(CONFIDENCE, len(values) - 1, NOISE_FREEDOM)


def _seed_variance(trials: Trials) -> float:
    """What seeds add to the variance of a first-round difference, beyond what resampling examples shows."""
    if len(seeds := list(trials.seeds.values())) < 2:
        return 0.0
    return max(0.0, 2 * statistics.variance(seed.value for seed in seeds) - _sampling_variance(seeds))


def _sampling_variance(runs: Sequence[Measurement]) -> float:
    """The mean variance of the difference between two of the runs, by a paired bootstrap."""
    draws = resampled([run.per_example for run in runs])
    scale = runs[0].value / (runs[0].per_example.metric or 1)  # 1, unless another metric stands in
    return statistics.fmean((one - other).var() for one, other in combinations(draws, 2)) * scale**2
