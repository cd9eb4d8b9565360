import numpy as np
import pytest
from scipy import stats

from gpan.core.intervals import PerExampleMetric, paired_gain


@pytest.mark.parametrize(("sign", "power"), [(1, 1.0), (-1, 0.5)])
def test_the_interval_is_scipys_paired_bootstrap(sign, power):
    rng = np.random.default_rng(0)
    ours = rng.random(400)
    theirs = ours + rng.random(400) / 5
    gain = paired_gain(
        *(PerExampleMetric(values, np.arange(400), 0, power) for values in (ours, theirs)), sign
    )
    slow = stats.bootstrap(
        (ours, theirs),
        lambda a, b: sign * (a.mean() ** power - b.mean() ** power),
        paired=True,
        method="percentile",
        rng=1,
    )
    assert (gain.low, gain.high) == pytest.approx(tuple(slow.confidence_interval), abs=5e-4)
    assert gain.low < gain.value < gain.high < 0 if sign > 0 else 0 < gain.low < gain.value < gain.high


def test_repeating_a_sessions_examples_does_not_narrow_the_interval():
    values = np.random.default_rng(0).random((2, 50))
    once, often = (
        paired_gain(
            *(PerExampleMetric(row.repeat(times), np.arange(50).repeat(times), 0) for row in values), 1
        )
        for times in (1, 20)
    )
    assert (often.low, often.high) == pytest.approx((once.low, once.high))
