import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpan.events import splits
from gpan.events.splits import under_cap


@given(st.lists(st.integers(0, 4), max_size=30), st.integers(5, 8))
def test_each_unit_keeps_its_last_examples(units, count):
    expected = [units[at:].count(unit) <= count for at, unit in enumerate(units)]
    sizes = np.append(np.bincount(np.array(units, int), minlength=5), np.ones(100, int))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(splits, "MIN_CAP", count)
        assert under_cap(np.array(units, int), sizes, 0.001).tolist() == expected


def cap(sizes, share):
    units = np.arange(len(sizes)).repeat(sizes)
    return np.bincount(units[under_cap(units, sizes, share)]).max()


def test_the_cap_stops_one_giant_and_leaves_histories_that_are_all_long():
    short = np.full(2500, 4)
    assert cap(np.append(short, 50_000), 0.02) == 204  # 2% of the 10,204 that count
    assert cap(np.append(short, 50_000), 1) == 50_000
    assert cap(np.arange(100, 400, 10), 0.02) == 390
