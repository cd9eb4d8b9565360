"""How much a search's figures vary by luck: with the validation sample, and with the seed."""

import math
import statistics
from collections.abc import Sequence
from itertools import combinations

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from gpan.core.intervals import CONFIDENCE, resampled
from gpan.workflows.tune.trials import FAILED, FINISHED, Measurement, Trial, Trials

MIN_FREEDOM = 5
"""The degrees of freedom granted to the noise: two from the seeds, and more since the bootstrap bounds it."""
MIN_SEED_SHARE = 0.25
"""A longer training averages more of its luck away, but is taken to keep this share of a screening's."""
STAND_IN_FACTOR = 2.0
"""On the relative error of a metric that stands in for the objective. AUC's is about twice RMSE's."""


class Noise:
    """The noise of a search with a measured, finished trial."""

    def __init__(self, trials: Trials) -> None:
        self._trials, seeds = trials, list(trials.seeds.values())
        measured = {t.number: t.measurement for t in trials.all if t.outcome == FINISHED and t.measurement}
        self._draws = dict(zip(measured, _resampled(list(measured.values())), strict=True))
        self._seed_variance, self._first_round_variance = 0.0, math.inf
        """Of a difference in the first round: what seeds add beyond the sample, and the whole."""
        if len(seeds) > 1:
            sampling = _variance_of_differences(_resampled(seeds))
            self._seed_variance = max(0.0, 2 * statistics.variance(seed.value for seed in seeds) - sampling)
            self._first_round_variance = sampling + self._seed_variance
        elif len(measured) > 1 and not trials.screens:
            self._first_round_variance = _variance_of_differences(list(self._draws.values()))

    def standard_error(self, one: Trial, other: Trial) -> float:
        """Of the difference between two finished trials."""
        return math.sqrt(
            _variance_of_differences([self._draws[t.number] for t in (one, other)]) + self._seeds
        )

    def reach(self, trial: Trial, start: Trial) -> float:
        """Half the width of a trial's interval against the start.

        It holds for all sampled configs at once (Bonferroni). The default was not picked from many.
        """
        error, tried = self.standard_error(trial, start), sum(t.outcome != FAILED for t in self._trials.all)
        choices = 1 if trial.params == self._trials.default else max(1, tried - 1)
        freedom = max(MIN_FREEDOM, 2 * (error**2 / self._seeds) ** 2) if self._seeds else 1e9  # Satterthwaite
        return error * float(stats.t.isf((1 - CONFIDENCE) / 2 / choices, freedom))

    def explains_first_round(self) -> bool:
        """Whether the first-round figures vary no more than luck would have them, by an F-test."""
        trials = self._trials  # a run that was stopped early trails for that alone
        complete = (
            t for t in trials.all if t.outcome == FINISHED or (trials.screens and t.outcome != FAILED)
        )
        figures = map(trials.first_round_value, complete)
        if len(values := [value for value in figures if value is not None]) < 2:
            return True
        bar = self._first_round_variance / 2 * stats.f.ppf(CONFIDENCE, len(values) - 1, MIN_FREEDOM)
        return bool(statistics.variance(values) <= bar)

    @property
    def _seeds(self) -> float:
        """What seeds add to the variance of a difference between full runs."""
        return max(MIN_SEED_SHARE, self._trials.share) * self._seed_variance


def _resampled(runs: Sequence[Measurement]) -> list[NDArray[np.float64]]:
    """Each run's objective on the same resamples of validation."""
    scale = runs[0].value / (runs[0].per_example.metric or 1)
    stands_in = not math.isclose(scale, 1, rel_tol=1e-4)
    return list(resampled([run.per_example for run in runs]) * scale * (STAND_IN_FACTOR if stands_in else 1))


def _variance_of_differences(draws: Sequence[NDArray[np.float64]]) -> float:
    return statistics.fmean((one - other).var() for one, other in combinations(draws, 2))
