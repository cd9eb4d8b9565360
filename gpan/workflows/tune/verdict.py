"""Whether a search found anything: its best trial against the start, beyond what luck would give."""

from dataclasses import dataclass

from gpan.core.intervals import CONFIDENCE, MIN_UNITS
from gpan.core.metrics import metric_label
from gpan.workflows.tune.noise import Noise
from gpan.workflows.tune.trials import FINISHED, Trial, Trials


@dataclass(frozen=True)
class SearchVerdict:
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


def decide(trials: Trials, noise: Noise) -> SearchVerdict:
    """Keep the start, unless a trial clearly beats it. Of those as good as the best, the cheapest wins."""
    finished = [trial for trial in trials.ranked() if trial.outcome == FINISHED]
    best, label = finished[0], metric_label(trials.metric)
    found = intervals(trials, noise)
    configs = f"{len(trials.all)} configs"
    if all(trial.number for trial in finished):
        text = (
            f"The starting config failed, so trial {best.number}, the best of {configs}, wins unchallenged."
        )
        return SearchVerdict(True, 0.0, 0.0, 0.0, best.number, text)
    start = next(trial for trial in finished if trial.number == 0)
    if not found:
        cause = (
            f"validation has under {MIN_UNITS} sessions or users, too few to show a gain"
            if len(finished) > 1
            else "no other config ran in full"
        )
        return SearchVerdict(False, 0.0, 0.0, 0.0, 0, f"The starting config is kept: {cause}.")
    clear = [interval for interval in found if interval.gain > interval.reach]
    top = shown = max(clear or found, key=lambda interval: interval.gain)
    if clear:
        equals = [c for c in clear if top.gain - c.gain <= noise.standard_error(top.trial, c.trial)]
        shown = min(equals, key=lambda interval: (trials.cost(interval.trial), -interval.gain))
    gain, low, high, number = (
        shown.gain,
        shown.gain - shown.reach,
        shown.gain + shown.reach,
        shown.trial.number,
    )
    assert start.measurement
    before = start.measurement.value
    figures = (
        f"{label} {before + trials.sign * gain:.4f} against the start's {before:.4f}, "
        f"a gain of {gain:+.4f} ({CONFIDENCE:.0%} interval {low:+.4f} to {high:+.4f})"
    )
    if not clear:
        text = f"No clear gain: the starting config is kept. Of {configs}, trial {number} came closest to one"
        return SearchVerdict(False, gain, low, high, 0, f"{text}, with {figures}.")
    cheaper = f" It is cheaper than trial {top.trial.number}, and as good." * (shown is not top)
    return SearchVerdict(
        True, gain, low, high, number, f"Improved: of {configs}, trial {number} has {figures}.{cheaper}"
    )


def intervals(trials: Trials, noise: Noise) -> list[Interval]:
    """Each finished trial against the start, if that was measured on enough sessions or users."""
    start, *others = sorted(trials.all, key=lambda trial: trial.number)
    if not start.measurement or start.measurement.per_example.unit_count < MIN_UNITS:
        return []
    return [
        Interval(
            trial,
            trials.sign * (trial.measurement.value - start.measurement.value),
            noise.reach(trial, start),
        )
        for trial in others
        if trial.measurement and trial.outcome == FINISHED
    ]
