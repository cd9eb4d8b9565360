"""The list metrics against a plain loop over users."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpan.tasks.list_metrics import HeldOutEvents, evaluate_lists

EVENTS = st.lists(st.tuples(st.integers(0, 5), st.integers(-3, 39), st.booleans()), min_size=1, max_size=80)

MODEL = SimpleNamespace(sizes={"items": 40}, catalogue_size=40, item_counts=lambda: None)


def list_of(user):
    return np.random.default_rng(user).permutation(40)[:20]


def measure(events, **limits):
    unit, item, liked = map(np.array, zip(*events, strict=True))
    held_out = HeldOutEvents(unit, item, liked, unit)
    return evaluate_lists(
        held_out, lambda at: np.array([*map(list_of, unit[at.numpy()])]).reshape(-1, 20), MODEL, **limits
    )


@given(EVENTS)
def test_metrics_are_means_over_the_users_with_a_like(events):
    wanted = {}
    for user, item, liked in events:
        if liked:
            wanted.setdefault(user, set()).add(item)
    expected = {
        name: [] for name in ("recall_at_10", "recall_at_20", "ndcg_at_10", "ndcg_at_20", "hit_at_20")
    }
    for user, items in wanted.items():
        for k in (10, 20):
            places = [place for place, item in enumerate(list_of(user)[:k]) if item in items]
            ideal = sum(1 / math.log2(place + 2) for place in range(min(k, len(items))))
            expected[f"recall_at_{k}"].append(len(places) / len(items))
            expected[f"ndcg_at_{k}"].append(sum(1 / math.log2(place + 2) for place in places) / ideal)
        expected["hit_at_20"].append(bool(places))
    found = measure(events).metrics
    if not wanted:
        assert found == {}
        return
    for name, values in expected.items():
        assert found[name] == pytest.approx(np.mean(values)), name
    assert found["coverage_at_20"] == len({item for user in wanted for item in list_of(user)}) / 40


def test_a_sample_of_the_users_keeps_a_value_for_every_event():
    scores = measure([(user, list_of(user)[0], True) for user in range(10)], max_users=5).per_example
    assert scores["ndcg_at_20"].counts.tolist() == [1, 0] * 5
    assert scores["ndcg_at_20"].metric == 1
