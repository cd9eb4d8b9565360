import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpan.catalog.data import load
from gpan.catalog.models import configure
from gpan.events import learned
from gpan.events.holdout import hold_out
from gpan.events.learned import LearnedEvents
from tests.logs import day, days

CONFIG = configure("pop", {"data.validation": 0, "data.test": 0})
SECOND, START = 10**9, 1_700_000_000


def unlearned(earlier, now):
    log = load(now, CONFIG)
    return log, ~LearnedEvents.of(load(earlier, CONFIG).events, with_test=True).contains(log.events)


def asked(held):
    test = held.log.test
    return [int(item) for item in test.item_ids[test.items[test.columns["example"]]]]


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
        patch.setattr(learned, "MAX_KEYS", keys)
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
        assert [int(item) for item in past.item_ids[past.items]] == trained
        assert len(held.log.split(CONFIG).test) == len(expected)


def test_without_times_a_session_that_grows_is_asked_only_its_new_clicks():
    table = pd.DataFrame({"session": np.arange(60) // 3, "item": np.arange(60)})
    grown = pd.concat([table, pd.DataFrame({"session": [0, 1], "item": [60, 61]})])
    assert asked(hold_out(*unlearned(table, grown), 10, None)) == [60, 61]


def test_without_times_new_rows_are_found_wherever_the_file_has_them():
    table = pd.DataFrame({"session": np.arange(90) // 3, "item": np.arange(90) ^ 1})  # not in the ids' order
    newest_first = table[::-1]
    held = hold_out(*unlearned(newest_first[9:], newest_first), 20, None)
    assert asked(held) == [89, 86, 84, 85, 83, 80]
    assert len(set(held.log.past.owners)) == 27


WEEK = days(3).assign(time=lambda rows: rows["time"] + rows.index % 7 / 7)
EXPORTS = {
    "as before": lambda rows: rows,
    "in another zone": lambda rows: rows.assign(time=rows["time"] + 3600),
    "rounded to seconds": lambda rows: rows.assign(time=rows["time"].round()),
    "rounded to minutes": lambda rows: rows.assign(time=rows["time"] // 60 * 60),
    "with sessions numbered anew": lambda rows: rows.assign(session=pd.factorize(rows["session"])[0]),
}


@pytest.mark.parametrize("keys", [1000, 100_000])
@pytest.mark.parametrize("export", EXPORTS)
def test_events_stay_learned_when_they_are_exported_otherwise(monkeypatch, export, keys):
    monkeypatch.setattr(learned, "MAX_KEYS", keys)
    old = len(days(2))
    _, new = unlearned(WEEK[:old], EXPORTS[export](WEEK))
    assert not new[:old].any()
    assert new[old:].mean() > 0.7


def test_without_times_sessions_stay_learned_when_each_export_numbers_them_anew():
    earlier, now = (EXPORTS["with sessions numbered anew"](days(n)[::-1].iloc[:, :2]) for n in (2, 3))
    assert unlearned(earlier, now)[1].tolist() == [True] * len(day(2)) + [False] * len(days(2))


def test_with_days_for_times_the_rest_of_a_day_is_unlearned():
    table = day(0).assign(time=START // 86_400 * 86_400, item=lambda rows: rows["item"] * 37 % 61)
    old = (table["session"].str[2:].astype(int) < 200).sum()
    assert unlearned(table[:old], table)[1].tolist() == [False] * old + [True] * (len(table) - old)


def test_a_few_rows_dated_days_ahead_hide_no_new_event():
    ahead = day(5, 2)
    assert unlearned(pd.concat([days(2), ahead]), pd.concat([days(3), ahead]))[1].sum() == len(day(2))


def test_long_histories_get_a_holdout_with_enough_of_them_to_judge():
    table = pd.DataFrame({"session": np.arange(60_000) // 200, "item": np.arange(60_000) % 997})
    assert hold_out(load(table, CONFIG), None, None, None).units == 40
