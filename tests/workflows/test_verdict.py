"""A search's verdict, on simulated test figures whose true gains are known."""

import numpy as np
import pytest

from gpan.core import intervals
from gpan.core.intervals import PerExampleMetric
from gpan.workflows.tune.combination import Winner
from gpan.workflows.tune.verdict import Measurement, decide
from tests.workflows.test_trials import finish, search_of


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 200)


def verdict_of(gain, seed=0, luck=0.0, sessions=100, sign=1, starts=(0, 0), winner=1):
    """An example's noise is 0.1, and `luck` moves a whole run. Also returns the start's seeds that ran."""
    rng, asked = np.random.default_rng(seed), []
    difficulty, units = rng.random(4 * sessions), np.arange(4 * sessions) // 4

    def measured(shift):
        values = difficulty + sign * shift + rng.normal(0, luck) + rng.normal(0, 0.1, len(units))
        return Measurement(values.mean(), PerExampleMetric(values, units, 0))

    def test_start(trial, offset):
        asked.append(offset)
        return measured(starts[offset])

    trials = search_of({}, sign=sign)
    for value in (0.5, 0.5 + sign / 10):
        finish(trials.add(trials.kinds[0], {}), value)
    return decide(trials, Winner.of(trials.all[winner]), measured(gain), test_start), asked


@pytest.mark.parametrize("luck", [0, 0.005, 0.01])
def test_a_lead_on_validation_that_is_luck_is_seldom_called_a_gain(luck):
    verdicts = [verdict_of(0, seed, luck)[0] for seed in range(100)]
    assert sum(verdict.improved for verdict in verdicts) <= 10
    assert {verdict.trial for verdict in verdicts} == {1}


@pytest.mark.parametrize("sign", [1, -1])
def test_a_real_gain_is_found_and_lies_in_its_interval(sign):
    verdict, seeds = verdict_of(0.05, sign=sign)
    assert (verdict.improved, seeds) == (True, [0])
    assert 0 < verdict.low < 0.05 < verdict.high
    assert verdict.text.startswith("Improved")
    assert verdict_of(-0.05, sign=sign)[0].text.startswith("Worse than the start")


def test_the_interval_is_that_of_the_known_noise(monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 1000)
    verdict, _ = verdict_of(0.1, sessions=400)
    assert (verdict.high - verdict.low) / 2 == pytest.approx(1.96 * 0.1 * 2**0.5 / 40, rel=0.1)


def test_a_narrow_gain_must_hold_against_a_second_seed():
    narrow = 0.02 - verdict_of(0)[0].gain
    assert verdict_of(narrow, starts=(0, -0.02))[0].improved
    verdict, seeds = verdict_of(narrow, starts=(0, 0.04))
    assert (verdict.improved, seeds) == (False, [0, 1])
    assert verdict.low < 0 < verdict.gain
    assert verdict.text.startswith("No clear gain")


def test_a_start_that_wins_is_not_trained_again():
    verdict, seeds = verdict_of(0, winner=0)
    assert (verdict.improved, verdict.trial, verdict.gain, seeds) == (False, 0, 0, [])


def test_under_twenty_sessions_show_no_gain():
    assert [verdict_of(0.5, sessions=count)[0].improved for count in (19, 20)] == [False, True]
