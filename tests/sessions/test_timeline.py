import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from gpan.catalog.data import load
from gpan.catalog.models import configure

CONFIG = configure("pop", {"data.validation": 0, "data.min_item_count": 1})
SECOND, START = 10**9, 1_700_000_000


@given(
    st.integers(0, 999),
    st.integers(1, 20),
    st.none() | st.integers(100, 250),
    st.none() | st.integers(0, 220),
)
def test_the_holdout_is_the_latest_clicks_that_neither_model_has_trained_on(seed, count, window, after):
    """Sessions overlap in time, and each item is named after the second at which it was clicked."""
    moments = np.arange(200)
    owner = (moments + np.random.default_rng(seed).integers(30, size=200)) // 6
    table = pd.DataFrame({"session": owner, "item": moments, "time": START + moments})
    source = load(table, CONFIG, keep_times=True)
    held = source.holdout(
        count, window and window * SECOND, None if after is None else (START + after) * SECOND
    )

    sessions = sorted((list(s) for _, s in table.groupby("session")["item"] if len(s) > 1), key=max)
    sessions = [s for s in sessions if not window or max(s) >= max(sessions[-1]) - window]
    fresh = [[click for click in s[1:] if after is None or click > after] for s in sessions]
    expected = []
    while len(expected) < count and any(fresh):
        expected[:0] = fresh.pop()
    assert held.cut.examples == len(expected)
    if expected:
        log = held.source
        assert [int(item) for item in log.test.ids[log.test.clicks[log.test.asked]]] == expected
        trained = [click for session in sessions[: len(fresh)] for click in session]
        assert [int(item) for item in log.past.ids[log.past.clicks]] == trained
        assert held.cut.trained_until == (START + max(*trained, after or 0)) * SECOND
        assert len(log.split(CONFIG).test) == len(expected)


def test_without_times_a_session_that_grows_is_asked_only_its_new_clicks():
    table = pd.DataFrame({"session": np.arange(60) // 3, "item": np.arange(60)})
    before = load(table, CONFIG, keep_times=True).holdout(2, None, None)
    grown = pd.concat([table, pd.DataFrame({"session": [0, 1], "item": [60, 61]})])
    test = load(grown, CONFIG, keep_times=True).holdout(10, None, before.cut.trained_until).source.test
    assert list(test.ids[test.clicks[test.asked]]) == ["58", "59", "60", "61"]
