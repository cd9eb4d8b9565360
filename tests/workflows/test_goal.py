"""Ranking for a later event of one type."""

import numpy as np
import pandas as pd
import pytest

import gpan
from gpan.core.errors import InputError
from gpan.events.holdout import hold_out
from tests.items.shop import START, fitted, source_of
from tests.toys import SMALL

GOAL = {"data.goal": "Purchase"}


def visits(owner="session", count=900):
    """A visit views three show pieces of one aisle, and some then buy the aisle's one bargain."""
    rng, rows = np.random.default_rng(0), []
    for visit in range(count):
        who = visit if owner == "session" else rng.integers(count * 5 // 9)
        events = [(f"piece{who % 6}-{n}", "view") for n in rng.permutation(5)[:3]]
        events += [(f"bargain{who % 6}", "purchase")] * (rng.random() < 0.4)
        rows += [(f"v{who}", *event, START + 600 * visit + 7 * n) for n, event in enumerate(events)]
    return pd.DataFrame(rows, columns=[owner, "item", "event", "time"])


@pytest.mark.parametrize(("name", "owner"), [("gpan", "session"), ("topn/gat", "user")])
def test_the_lists_and_the_figures_follow_the_goal(name, owner):
    queries = [[f"piece{aisle}-0"] for aisle in range(6)]
    model, data = fitted(name, None, visits(owner, 3600), **GOAL)
    assert model.recommend(queries, 1)["item"].tolist() == [f"bargain{aisle}" for aisle in range(6)]
    targets = data.test.targets if owner == "session" else data.test.item
    assert all(item.startswith("bargain") for item in data.vocabularies["items"].ids[targets.numpy()])
    usual = fitted(name, None, visits(owner))[0].recommend(queries, 1)
    assert usual["item"].str.startswith("piece").all()


def test_a_prefix_ends_before_the_first_goal_and_not_always_just_before():
    events = visits()
    second = events[events["event"] == "purchase"].assign(item="piece0-0", time=events["time"] + 1)
    config, source = source_of("gpan", None, pd.concat([events, second.dropna()]), **GOAL)
    data = source.split(config)
    row, item, _ = data.test.prefixes.entries()
    assert set(data.test.prefixes.lengths.tolist()) == {1, 2, 3}
    assert data.test.repeated.tolist() == [own in item[row == n] for n, own in enumerate(data.test.targets)]
    assert data.test.repeated.any()


@pytest.mark.parametrize(("name", "owner"), [("gpan", "session"), ("topn/gat", "user")])
def test_the_gate_holds_out_goals_and_has_an_example_for_each(name, owner):
    config, source = source_of(name, None, visits(owner), **GOAL)
    holdout = hold_out(source.log, None, 40, None)
    bought = visits(owner).query("event == 'purchase'")["time"] * 10**9
    assert np.isin(holdout.events.timestamps[holdout.positions], bought).all()
    assert len(holdout.log.split(config).test) == len(holdout.positions) == 40


def test_data_suggests_it_and_a_goal_that_matches_nothing_is_refused():
    events = visits()
    assert "--goal purchase" in gpan.data(events).notes["goal"]
    assert "goal" not in gpan.data(events.assign(event="purchase")).notes
    for given, goal, message in (
        ("demo", "purchase", "has no event types"),
        (events, "purchse", "Did you mean 'purchase'"),
        (events.drop(columns="event"), "purchase", "needs a column of types"),
        (
            events[(events["event"] == "view") | (events.index < 500)],
            "purchase",
            "validation part has no event",
        ),
    ):
        with pytest.raises(InputError, match=message):
            gpan.data(given, overrides={"data.goal": goal})


def test_a_retraining_keeps_its_champions_goal():
    events, settings = visits(), SMALL | {"train.epochs": 1}
    gpan.retrain("bargains", events[:2000], goal="purchase", overrides=settings)
    assert gpan.retrain("bargains", events).version == 2
    assert gpan.load("models:/bargains/2").model.config.data.goal == "purchase"
