import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpan.catalog.data import load
from gpan.catalog.models import configure
from gpan.core import learned
from gpan.core.holdout import hold_out
from gpan.core.learned import Learned

CONFIG = configure("pop", {"data.validation": 0, "data.test": 0})
SECOND, START = 10**9, 1_700_000_000


def unlearned(earlier, now):
    log = load(now, CONFIG)
    return log, ~Learned.of(load(earlier, CONFIG).events, with_test=True).holds(log.events)


def asked(held):
    test = held.log.test
    return [int(item) for item in test.ids[test.clicks[test.asked]]]


@given(
    st.integers(0, 999),
    st.integers(1, 20),
    st.none() | st.integers(100, 250),
    st.integers(40, 220),
    st.sampled_from([8, 10_000]),
)
def test_the_holdout_is_the_latest_clicks_that_neither_model_has_trained_on(seed, count, window, after, keys):
    """Sessions overlap in time, and each item is named after the second at which it was clicked."""
    moments = np.arange(200)
    owner = (moments + np.random.default_rng(seed).integers(30, size=200)) // 6
    table = pd.DataFrame({"session": owner, "item": moments, "time": START + moments})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(learned, "MOST_KEYS", keys)
        held = hold_out(*unlearned(table[: after + 1], table), count, window and window * SECOND)

    sessions = sorted((list(s) for _, s in table.groupby("session")["item"] if len(s) > 1), key=max)
    sessions = [s for s in sessions if not window or max(s) >= max(sessions[-1]) - window]
    fresh = [[click for click in s[1:] if click > after] for s in sessions]
    expected = []
    while len(expected) < count and any(fresh):
        expected[:0] = fresh.pop()
    assert asked(held) == expected
    if expected:
        past = held.log.past
        trained = [click for session in sessions[: len(fresh)] for click in session]
        assert [int(item) for item in past.ids[past.clicks]] == trained
        assert len(held.log.split(CONFIG).test) == len(expected)


def test_without_times_a_session_that_grows_is_asked_only_its_new_clicks():
    table = pd.DataFrame({"session": np.arange(60) // 3, "item": np.arange(60)})
    grown = pd.concat([table, pd.DataFrame({"session": [0, 1], "item": [60, 61]})])
    assert asked(hold_out(*unlearned(table, grown), 10, None)) == [60, 61]


def test_without_times_new_rows_are_found_wherever_the_file_has_them():
    table = pd.DataFrame({"session": np.arange(90) // 3, "item": np.arange(90)})
    newest_first = table[::-1]
    held = hold_out(*unlearned(newest_first[9:], newest_first), 20, None)
    assert asked(held) == [88, 87, 85, 84, 82, 81]
    assert len(held.log.past) == 27


@pytest.mark.parametrize("keys", [200, 10_000])
def test_other_visitors_of_the_same_period_are_unlearned(monkeypatch, keys):
    monkeypatch.setattr(learned, "MOST_KEYS", keys)
    table = pd.DataFrame({"session": np.arange(3000) // 3, "item": np.arange(3000) % 50})
    table["time"] = START + table.index
    mine, others = table[table["session"] % 2 == 0], table[table["session"] % 2 == 1]
    assert unlearned(mine, others)[1].all()
    assert not unlearned(mine, mine.assign(session=mine["session"] + 7))[1].any()


def test_long_histories_get_a_holdout_with_enough_of_them_to_judge():
    table = pd.DataFrame({"session": np.arange(60_000) // 200, "item": np.arange(60_000) % 997})
    assert hold_out(load(table, CONFIG), None, None, None).units == 40
