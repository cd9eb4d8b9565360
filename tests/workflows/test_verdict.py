"""A search's verdict, on simulated trials whose true gains are known."""

import numpy as np
import pytest
from optuna.distributions import IntDistribution

from gpan.catalog.models import configure
from gpan.core import intervals
from gpan.core.checkpoint import Epoch, History
from gpan.core.intervals import PerExampleMetric
from gpan.workflows.tune.noise import Noise
from gpan.workflows.tune.trials import Measurement, Trials
from gpan.workflows.tune.verdict import decide


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 60)


def verdict_of(trials):
    return decide(trials, Noise(trials))


def differs_beyond_seeds(trials):
    return not Noise(trials).explains_first_round()


def simulated(gains, seed=0, luck=0.0, sessions=100, sign=1, epochs=None):
    """Trial 0 and one for each gain. An example's noise is 0.1, and `luck` moves a whole run."""
    rng = np.random.default_rng(seed)
    difficulty, units = rng.random(4 * sessions), np.arange(4 * sessions) // 4

    def measured(gain):
        values = difficulty + sign * gain + rng.normal(0, luck) + rng.normal(0, 0.1, len(units))
        return Measurement(values.mean(), PerExampleMetric(values, units, 0))

    trials = Trials(configure("gpan"), {"train.epochs": IntDistribution(1, 9)}, "val/m", sign)
    for gain, length in zip([0, *gains], [4, *(epochs or [4] * len(gains))], strict=True):
        trial = trials.add({"train.epochs": length})
        trial.outcome, trial.measurement = "finished", measured(gain)
        epoch = Epoch(1, {"val/m": trial.measurement.value}, 1, 1.0)
        trial.history = History((epoch,), epoch, finished=True)
    trials.seeds = {0: trials.all[0].measurement, 1: measured(0), 2: measured(0)}
    return trials


def test_runs_that_were_stopped_early_do_not_make_keys_look_important():
    trials = simulated([0] * 9)
    for trial in trials.all[-3:]:
        epoch = Epoch(1, {"val/m": 0.1}, 1, 1.0)
        trial.outcome, trial.history = "pruned", History((epoch,), epoch, finished=False)
    assert not differs_beyond_seeds(trials)


@pytest.mark.parametrize("luck", [0, 0.005, 0.01])
def test_keys_that_do_nothing_seldom_give_a_gain_or_an_importance(luck):
    searches = [simulated([0] * 9, seed, luck) for seed in range(40)]
    assert sum(trials.ranked()[0].number != 0 for trials in searches) > 30
    assert sum(verdict_of(trials).improved for trials in searches) <= 4
    assert sum(map(differs_beyond_seeds, searches)) <= 4


@pytest.mark.parametrize("sign", [1, -1])
def test_a_real_gain_is_found_and_lies_in_its_interval(sign):
    trials = simulated([0, -0.1, 0.05, 0], sign=sign)
    verdict = verdict_of(trials)
    assert (verdict.improved, verdict.trial, differs_beyond_seeds(trials)) == (True, 3, True)
    assert 0 < verdict.low < 0.05 < verdict.high
    assert verdict.text.startswith("Improved")


def test_the_interval_is_that_of_the_known_noise_and_widens_with_the_configs_tried(monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 1000)
    for configs, quantile in ((1, 1.96), (25, 3.09)):
        (trials := simulated([0] * configs, sessions=400)).seeds.clear()
        for trial in trials.all[2:]:
            trial.outcome = "pruned"
        verdict = verdict_of(trials)
        assert (verdict.high - verdict.low) / 2 == pytest.approx(quantile * 0.1 * 2**0.5 / 40, rel=0.1)


def test_the_default_is_not_one_of_many_so_its_interval_is_not_widened():
    (trials := simulated([0.05] + [-0.1] * 24, epochs=[3] + [4] * 24)).seeds.clear()
    sampled = verdict_of(trials)
    trials.default = {"train.epochs": 3}
    default = verdict_of(trials)
    assert (sampled.high - sampled.low) / (default.high - default.low) == pytest.approx(3.09 / 1.96, rel=0.01)


def test_a_gain_that_seeds_explain_keeps_the_start():
    trials = simulated([0.05])
    assert verdict_of(trials).improved
    trials.seeds[1] = trials.all[1].measurement
    verdict = verdict_of(trials)
    assert (verdict.improved, verdict.trial) == (False, 0)
    assert verdict.low < 0 < verdict.gain
    assert verdict.text.startswith("No clear gain: the starting config is kept")


def test_among_equals_the_cheaper_wins():
    trials = simulated([0.1, 0.1, 0.05], epochs=[8, 2, 1])
    costly, cheap = (trial.measurement for trial in trials.all[1:3])
    trials.all[1].measurement = Measurement(cheap.value + 0.001, costly.per_example)
    assert verdict_of(trials).trial == 2


def test_under_twenty_sessions_show_no_gain():
    assert [verdict_of(simulated([0.5], sessions=count)).improved for count in (19, 20)] == [False, True]
