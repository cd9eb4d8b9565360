"""`where`, `similar`, `vectors`, `explain` and `with_items` on a loaded model."""

import copy

import numpy as np
import pandas as pd
import pytest

from gpan.catalog.data import load
from gpan.catalog.models import configure
from gpan.core.errors import InputError
from gpan.core.reasons import AFTER, BEHAVIOUR, CONTENT, POPULAR, REPEAT, TRENDING, WITH
from gpan.ranking.ranker import Ranker
from gpan.recommender import Recommender
from gpan.training.trainer import fit
from tests.items.shop import ITEMS, LATE, fitted, table, topic, with_table
from tests.logs import stars
from tests.toys import new_model, recommender, small

NAMES = ["gpan", "topn/gat", "gat"]
QUERIES = [["i1", "i9"], ["i239"], ["nowhere"], ["i4", "i238", "i12"]]


@pytest.fixture(scope="module")
def plain():
    """Without a table. Its sessions mostly go on to the next number."""
    return recommender(small())


@pytest.mark.parametrize("name", NAMES)
def test_where_filters_before_the_top_k(name):
    model, rows = with_table(name)[0], table()
    fitting = rows["item"][rows["category"].str.contains("Outdoor|legos") & (rows["price"] <= 30)]
    everything = model.recommend(QUERIES, k=999)
    expected = everything[everything["item"].isin(fitting)].groupby("query").head(7)
    for _ in range(2):  # the second time from the kept filter
        found = model.recommend(QUERIES, k=7, where={"category": ("outdoor", "Legos"), "price": {"max": 30}})
        assert found["item"].tolist() == expected["item"].tolist()


def test_a_value_that_no_item_has_is_named_with_the_nearest(cli, tmp_path):
    model = with_table("gpan")[0]
    for _ in range(2):  # the second time from the kept filter
        with pytest.warns(UserWarning, match="the category 'Kits'. Its nearest values are 'kites'"):
            assert model.recommend(QUERIES, where={"category": "Kits"}).empty
    model.save(tmp_path)
    status, out, err = cli.run("similar", tmp_path, "i3", "--where", "category=dolls,kits")
    assert (status, "i9" in out) == (0, True)
    assert err.startswith("Warning: where: no item has the category 'kits'.")


@pytest.mark.parametrize(
    ("where", "unmatched"),
    [
        ({}, {}),
        ({"Category": ["KITES", "toys>indoor"], "price": {"max": 30}}, {}),
        ({"category": ["kites", "boats"], "price": 0.5}, {"category": ["boats"], "price": ["0.5"]}),
        ({"price": {"min": 900}}, {"price": ["900"]}),
        ({"category": ["kites", " dolls", "kites, dolls"]}, {}),  # as `--where` gives `kites, dolls`
        ({"category": ["kites", " boats", "kites, boats"]}, {"category": [" boats"]}),
    ],
)
def test_unmatched_values(where, unmatched):
    answer = with_table("gpan")[0].recommend([], where=where)
    assert answer.attrs == ({"unknown": {"where": unmatched}} if unmatched else {})


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"catgory": "x"}, "Did you mean 'category'"),
        ({"title": "x"}, "title was taken as text"),
        ({"price": {"below": 3}}, "a min, a max or both"),
        ({"price": {"min": 9, "max": 3}}, "above its max"),
        ({"price": "cheap"}, "holds numbers"),
        ({"category": {"max": 3}}, "holds categories"),
        ({"category": [None]}, "text or a number"),
        ("price<3", "must be a dict"),
    ],
)
def test_a_bad_condition_is_refused(where, message):
    with pytest.raises(InputError, match=message):
        with_table("gpan")[0].recommend(QUERIES, where=where)


def test_a_model_without_a_table_says_what_it_lacks(plain):
    for call in (lambda: plain.recommend([["1"]], where={"a": 1}), lambda: plain.with_items(table())):
        with pytest.raises(InputError, match="Train it with --items"):
            call()


@pytest.mark.parametrize("name", NAMES)
def test_similar_ranks_by_the_exported_vectors_and_never_gives_the_item_itself(name):
    model, asked = with_table(name)[0], ["i3", "nowhere", "i239"]
    frame, rows = model.vectors(), model.similar(asked, k=999)
    vectors = pd.DataFrame(np.stack(frame["vector"]), frame["item"])
    for query in (0, 2):
        own, slow = rows[rows["query"] == query], (vectors @ vectors.loc[asked[query]]).drop(asked[query])
        assert (len(own), own["score"].is_monotonic_decreasing) == (ITEMS - 1, True)
        np.testing.assert_allclose(own["score"], slow[own["item"]], atol=1e-5)
        assert (own["item"][:10].map(topic) == topic(asked[query])).mean() > 0.7
    assert rows.groupby("query")["fallback"].all().tolist() == [False, True, False]
    assert set(model.similar("i3", where={"category": "kites"}, exclude=["i4"])["item"].map(topic)) == {
        "kite"
    }


@pytest.mark.parametrize("name", NAMES)
def test_a_new_item_needs_no_training_and_survives_saving(name, tmp_path):
    model = with_table(name)[0]
    before = model.recommend(QUERIES)
    new = pd.DataFrame(
        {"item": ["x"], "title": "big kite set", "category": "Toys > Indoor > kites", "price": 9}
    )
    model.with_items(new).save(tmp_path)
    grown = Recommender.load(tmp_path)
    assert "x" in grown.recommend([["i4", "i12"]], k=30)["item"].tolist()
    assert set(grown.recommend([["x"]], k=5, exclude_seen=True)["item"].map(topic)) == {"kite"}
    assert grown.recommend([["i0"]], where={"price": 9, "category": "kites"})["item"].tolist() == ["x"]
    pd.testing.assert_frame_equal(model.recommend(QUERIES), before)
    in_stock = model.filtered(allow=iter(["x", "i0", "i4"]), where={"category": "kites"}).with_items(new)
    assert set(in_stock.recommend([["i1"]])["item"]) == {"x", "i4"}
    with pytest.raises(InputError, match=r"none of the columns.*category, price, title"):
        model.with_items(new[["item"]].assign(colour="red"))


@pytest.mark.parametrize("name", NAMES)
def test_explain_adds_reasons_and_changes_no_row(name):
    model, queries = with_table(name)[0], QUERIES * 15
    rows = model.recommend(queries, k=30, explain=True)
    pd.testing.assert_frame_equal(rows.drop(columns=["reason", "because"]), model.recommend(queries, k=30))
    assert all(row.because in ("", *queries[row.query]) for row in rows.itertuples())
    assert ((rows["because"] != "") == rows["reason"].isin([AFTER, WITH, BEHAVIOUR, CONTENT])).all()
    assert set(rows["reason"][rows["fallback"] & (rows["item"] != "nowhere")]) == {POPULAR}
    of_unseen = rows[(rows["query"] == 57) & (rows["item"] != "i239")][:10]
    in_fashion = (of_unseen["reason"] == TRENDING) & (of_unseen["item"].str[1:].astype(int) >= LATE)
    of_unseen = of_unseen[~in_fashion]  # the shop's late items are
    assert set(zip(of_unseen["reason"], of_unseen["because"], strict=True)) == {(CONTENT, "i239")}


def test_the_reason_follows_the_weights_of_the_real_score(plain):
    def reasons(signal):
        model = copy.deepcopy(plain.model)
        model.ranker.value = Ranker.of_prior(dict.fromkeys(model.prior, 0.01) | {signal: 9.0})
        rows = Recommender(model, plain.vocabularies, {}).recommend([["200", "7"]], k=1, explain=True)
        return rows[["item", "reason", "because"]].to_numpy().tolist()[0]

    assert reasons("repeats.own")[1:] == [REPEAT, ""]
    assert reasons("sequence.after") in (["8", AFTER, "7"], ["9", AFTER, "7"])
    assert reasons("nearby.lately")[1:] == [WITH, "7"]
    assert reasons("trends.span_1")[1] == "in fashion"


def test_a_rating_model_without_vectors_never_calls_an_item_similar_to_itself():
    config = configure("bias")
    data = load(stars(), config).split(config)
    list(fit(model := new_model(config, data), data))
    rows = Recommender(model, data.vocabularies, {}).similar(np.int64(3), k=999)
    assert sorted([*rows["item"], "3"]) == sorted(data.vocabularies["items"].ids)
    assert rows["rank"].tolist() == list(range(1, len(rows) + 1))


def test_a_new_item_with_nothing_but_a_price_is_similar_to_none():
    model = with_table("gpan")[0].with_items(pd.DataFrame({"item": ["blank"], "price": [9.99]}))
    rows = model.similar([*table()["item"], "blank"], 30)
    assert "blank" not in set(rows["item"])
    assert rows.groupby("query").size().tolist() == [30] * (ITEMS + 1)


def test_similar_keeps_to_a_category_that_behaviour_says_nothing_of():
    goods = table()[["item"]].assign(category=[f"shelf {n // 8 % 5}" for n in range(240)])
    model = fitted("topn/gat", goods)[0]
    rows = model.similar(goods["item"][:80], 3, fields=["category"])
    assert (rows["category"] == goods["category"].to_numpy()[rows["query"]]).mean() > 0.9
