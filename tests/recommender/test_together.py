"""What completes a cart."""

import warnings
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpan
from gpan.core.dataset import Queries
from gpan.core.errors import InputError, UnknownIdWarning
from gpan.ranking import carts
from tests.items.shop import START, fitted
from tests.servers import serving_here
from tests.stored import MODELS_3, format_3

pytestmark = pytest.mark.filterwarnings("ignore::gpan.core.errors.UnknownIdWarning")
MEALS = 30
GOODS = pd.DataFrame(
    [(f"{kind}{n}", f"{kind.rstrip('s')}{n}") for n in range(MEALS) for kind in ("main", "mains", "side")],
    columns=["item", "item_group_id"],
).assign(price=lambda goods: 1.0 + goods.index % 7)


def orders():
    """A main dish comes with its side, and often with milk. Each user has a drink, and eats everything."""
    rng, rows = np.random.default_rng(0), []
    for order in range(2000):
        user, meal = rng.integers(100), rng.integers(MEALS)
        lines = [f"main{meal}", f"side{meal}"]
        extras = {"milk": 0.4, f"mains{meal}": 0.3, f"drink{user % 20}": 0.6}
        lines += [item for item, chance in extras.items() if rng.random() < chance]
        rows += [(f"u{user}", f"o{order}", item, START + 3607 * order) for item in lines]
    return pd.DataFrame(rows, columns=["user", "order_id", "item", "time"])


@cache
def grocer(name):
    events = orders() if name.startswith("topn") else orders().rename(columns={"order_id": "session"})
    return fitted(name, GOODS, events, **({} if name == "pop" else {"train.epochs": 1}))[0]


@pytest.mark.parametrize("name", ["topn/gat", "gpan"])
def test_a_complement_comes_before_the_best_seller_and_no_variant_comes_at_all(name):
    model = grocer(name)
    assert model.model.cart_ranker.value
    assert bool(model.model.baskets.value) == (name == "topn/gat")
    rows = model.together([[f"main{n}"] for n in range(MEALS)], 5)
    assert rows["item"][rows["rank"] == 1].tolist() == [f"side{n}" for n in range(MEALS)]
    assert len(rows) == 5 * MEALS
    assert not any(
        item in (f"main{n}", f"mains{n}") for n, item in zip(rows["query"], rows["item"], strict=True)
    )


def test_a_cart_with_its_user_gets_what_that_user_adds_unless_seen_items_are_excluded():
    model, asked = grocer("topn/gat"), [{"user": f"u{n}", "items": ["main1", "side1"]} for n in range(20)]

    def with_own_drink(rows):
        return (rows["item"] == "drink" + rows["query"].astype(str)).sum()

    assert with_own_drink(model.together(asked, 2)) >= 18
    assert with_own_drink(model.together([cart["items"] for cart in asked], 2)) <= 2
    assert with_own_drink(model.together(asked, 50, exclude_seen=True)) == 0


@pytest.mark.parametrize("name", ["topn/gat", "gpan", "pop"])
@settings(max_examples=10)
@given(st.lists(st.sampled_from([*GOODS["item"][:9], "milk", "nothing"]), max_size=5), st.randoms())
def test_a_list_is_full_and_depends_on_neither_the_order_of_lines_nor_other_carts(name, cart, random):
    model = grocer(name)
    alone = model.together([cart], 8)
    mixed = model.together([random.sample(cart * 2, 2 * len(cart)), {"user": "u1", "items": ["side3"]}], 8)
    np.testing.assert_allclose(mixed["score"][:8], alone["score"], atol=1e-4)
    assert set(alone["item"]).isdisjoint(cart)
    assert alone["fallback"].all() == (set(cart) <= {"nothing"})


def test_it_takes_the_rules_and_names_what_is_wrong():
    model = grocer("topn/gat")
    rows = model.together([["main1"]], 3, exclude=["side1"], pin=["main1", "side7"], fields=["item_group_id"])
    assert rows["item"][0] == rows["item_group_id"][0] == "side7"
    assert {"main1", "side1"}.isdisjoint(rows["item"])
    with pytest.warns(UnknownIdWarning):
        assert model.together([["main1", "tea"], {"user": "x", "items": []}]).attrs["unknown"] == {
            "carts": ["x", "tea"]
        }
    assert model.together([]).empty
    for wrong in (["main1"], [{"user": "u1"}], [{"usr": "u1", "items": ["milk"]}]):
        with pytest.raises(InputError, match=r"cart|usr"):
            model.together(wrong)
    with pytest.raises(InputError, match="only_seen"):
        model.together([["main1"]], only_seen=True)


def test_the_saved_model_answers_alike_in_python_the_command_and_the_server(tmp_path, cli):
    model, cart = grocer("topn/gat"), {"user": "u3", "items": ["main1", "milk"]}
    model.save(tmp_path)
    wanted = model.together([cart], 4)["item"].tolist()
    assert gpan.together(tmp_path, [cart], 4)["item"].tolist() == wanted
    printed = cli.json("together", tmp_path, "main1", "milk", "--user", "u3", "-k", 4)
    with serving_here(tmp_path) as client:
        served = client.post("/together", json={"queries": [cart], "k": 4}).json()
        assert client.post("/together", json={"queries": ["u3"]}).status_code == 400
    assert [row["item"] for row in printed["rows"]] == [row["item"] for row in served["rows"]] == wanted


@pytest.mark.parametrize("name", MODELS_3)
def test_a_model_of_an_earlier_release_answers_or_says_why_not(name):
    model = gpan.load(format_3(name))
    cart = list(model.vocabularies["items"].ids[:2])
    if not model.model.task.ranks(model.model):
        with pytest.raises(InputError):
            model.together([cart])
        return
    with warnings.catch_warnings(action="error"):
        rows = model.together([cart], 3)
    assert len(set(rows["item"]) - set(cart)) == 3


@given(st.lists(st.lists(st.integers(0, 9), min_size=2, max_size=7), min_size=1, max_size=5))
def test_the_halves_of_a_basket_share_no_item_and_make_it_up(baskets):
    whole = Queries.of(np.concatenate(baskets), map(len, baskets))
    questions = carts.halves(whole, np.random.default_rng(0))
    row, item, _ = questions.queries.entries()
    for number in range(len(questions.queries)):
        given, rest = item[row == number], questions.targets.item[questions.targets.row == number]
        assert torch.cat([given, rest]).sort().values.tolist() in [sorted(set(own)) for own in baskets]
        assert 0 <= len(rest) - len(given) <= 1
