"""A merchant's rules, against a slow and obvious way to apply them to a model's whole ranking."""

import csv
import json
import warnings
from collections import Counter
from functools import cache

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpan
from gpan.core.errors import InputError
from gpan.items.rules import RULES
from gpan.serving.server.schemas import RecommendRequest, SimilarRequest
from gpan.workflows.examples import examples_page
from tests.items.shop import ITEMS, fitted, log, log_for, table, topic, with_table
from tests.stored import MODELS_3, format_3

pytestmark = pytest.mark.filterwarnings("ignore::gpan.core.errors.UnknownIdWarning")
BRANDS, TAGS = ["Acme", "ACME", "Bolt", "Cog", None], ["sale", "eco", "gift"]
SESSIONS = [["i1", "i9", "i17"], ["i4", "i238", "i12", "i4"], ["nowhere"], ["i2", "elsewhere"]]
QUERIES = {"gpan": SESSIONS, "pop": SESSIONS, "topn/gat": ["u3", ["i1", "i9"], "nobody"], "gat": ["u3", "u8"]}
ANY_VARIANTS = {"item_group_id": ITEMS}


def goods(first=0, last=ITEMS):
    """Three sizes make a product, though some items stand alone. Every column has empty cells."""
    rng, rows = np.random.default_rng(first), table(first, last)
    tags = ["|".join(tag for tag in TAGS if rng.random() < 0.4) for _ in range(first, last)]
    return rows.assign(
        item_group_id=[f"p{n % 8}-{n // 24}" if n % 7 else None for n in range(first, last)],
        brand=rng.choice(np.array(BRANDS, object), len(rows)),
        tags=tags,
        margin=np.where(rng.random(len(rows)) < 0.1, np.nan, rng.integers(-50, 400, len(rows)) / 10),
        image="https://shop.example/" + rows["item"] + ".png",
    )


GOODS = goods().set_index("item").astype(object).replace({np.nan: None})
RANKS = GOODS["margin"].astype(float).rank()
MARGINS = ((RANKS - RANKS.min()) / (RANKS.max() - RANKS.min())).fillna(0.5).to_dict()


@cache
def shop(name):
    return fitted(name, goods(), **({"train.epochs": 1} if name == "gpan" else {}))[0]


@cache
def cell(item, column):
    return GOODS[column].get(item)


@cache
def values(item, column):
    return set(str(cell(item, column) or "").lower().split("|")) - {""}


def fits(item, where):
    for column, condition in where.items():
        own = values(item, column)
        if own & set(condition.get("not", ())) or not own >= set(condition.get("all", ())):
            return False
        if "any" in condition and not own & set(condition["any"]):
            return False
    return True


def factor(item, boosts):
    found = 1
    for boost in boosts:
        if "where" in boost:
            found *= boost["factor"] if item in MARGINS and fits(item, boost["where"]) else 1
        elif item in MARGINS:
            found *= boost["factor"] ** MARGINS[item]
    return round(found, 12)


def slow_list(ranking, k, is_open, where, exclude, pin, max_per, boost):
    """`ranking` is the model's order of all items."""

    def passes(item):
        return is_open(item) and item not in exclude and fits(item, where)

    ranking = list(filter(passes, ranking))
    factors = {item: factor(item, boost) for item in [*GOODS.index, "unknown"]}
    depth = max(3 * k, int(k * (max(factors.values()) / min(factors.values()))))
    ranking[:depth] = sorted(ranking[:depth], key=lambda i: (ranking.index(i) + 1) / factors.get(i, 1))
    chosen = list(filter(passes, pin))
    for item in ranking:
        if len(chosen) >= k:
            break
        is_over = any(
            sum(value in values(other, column) for other in chosen) >= limit
            for column, limit in ({"item_group_id": 1} | max_per).items()
            for value in values(item, column)
        )
        if item not in chosen and not is_over:
            chosen.append(item)
    return chosen[:k]


def lists(answer, count):
    return [answer["item"][answer["query"] == number].tolist() for number in range(count)]


def seen_by(model, query):
    encoded = model.model.task.encode_queries(model.model, model.vocabularies, [query], in_full=True)
    ids = np.append(model.vocabularies["items"].ids, encoded.unknown_items)
    return set(ids[model.model.task.seen_items(model.model, encoded.queries)[1].numpy()])


IDS = st.lists(st.sampled_from([f"i{n}" for n in range(20)]), max_size=4, unique=True)
WHERE = st.sampled_from(
    [
        {},
        {"brand": {"not": ["acme"]}},
        {"tags": {"all": ["sale", "eco"]}},
        {"tags": {"any": ["sale", "gift"], "not": ["eco"]}, "brand": {"not": ["cog", "bolt"]}},
    ]
)
BOOSTS = st.one_of(
    st.fixed_dictionaries({"where": WHERE.filter(bool), "factor": st.sampled_from([0.3, 2.1, 7.3])}),
    st.fixed_dictionaries({"column": st.just("margin"), "factor": st.sampled_from([0.6, 3.1])}),
)
SOME_RULES = st.fixed_dictionaries(
    {
        "where": WHERE,
        "exclude": IDS,
        "pin": IDS,
        "max_per": st.dictionaries(
            st.sampled_from(["brand", "tags", "category", "item_group_id"]), st.integers(1, 3), max_size=3
        ),
        "boost": st.lists(BOOSTS, max_size=2),
    }
)


@pytest.mark.filterwarnings("ignore::gpan.items.where.UnmatchedValueWarning")
@pytest.mark.parametrize("name", QUERIES)
@given(rules=SOME_RULES, k=st.integers(1, 14), seen=st.sampled_from(["only", "never", "too"]))
def test_lists_are_the_slow_ones(name, rules, k, seen):
    model, queries = shop(name), QUERIES[name]
    whole = model.recommend(queries, 999, exclude_seen=False, max_per=ANY_VARIANTS)
    found = model.recommend(queries, k, only_seen=seen == "only", exclude_seen=seen == "never", **rules)
    for query, ranking, own in zip(
        queries, lists(whole, len(queries)), lists(found, len(queries)), strict=True
    ):
        known = seen_by(model, query)

        def is_open(item, known=known):
            return seen == "too" or (item in known) == (seen == "only")

        assert own == slow_list(ranking, k, is_open, **rules)
    assert (found["rank"] == found.groupby("query").cumcount() + 1).all()
    assert np.isfinite(found["score"]).all()


@pytest.mark.filterwarnings("ignore::gpan.items.where.UnmatchedValueWarning")
@pytest.mark.parametrize("name", ["gpan", "pop"])
@given(rules=SOME_RULES)
def test_similar_takes_the_rules_and_never_gives_an_items_variants(name, rules):
    model, asked = shop(name), ["i1", "nowhere", "i7", "i10"]
    whole = lists(model.similar(asked, 999, max_per=ANY_VARIANTS), 4)
    found = lists(model.similar(asked, 6, **rules), 4)
    for item, ranking, own in zip(asked, whole, found, strict=True):

        def is_open(other, item=item):
            return other != item and not values(item, "item_group_id") & values(other, "item_group_id")

        assert all(map(is_open, ranking))
        assert own == slow_list(ranking, 6, is_open, **rules)


def test_a_stock_list_overrules_a_pin():
    with pytest.warns(UserWarning, match="pin: 'i5' is not shown"):
        rows = (
            shop("gpan").filtered(exclude=["i5"]).recommend(SESSIONS[:1], 3, pin=["i5", "i6"], explain=True)
        )
    assert (rows["item"][0], rows["reason"][0], len(rows)) == ("i6", "pinned", 3)


@pytest.mark.parametrize("name", QUERIES)
def test_new_items_get_their_share_within_the_other_rules(name):
    model, queries = shop(name).with_items(goods(ITEMS, ITEMS + 80)), QUERIES[name]
    unseen = set(model.vocabularies["items"].ids[model.model.sizes["items"] :])
    rules = {"explore": 0.2, "where": {"brand": {"not": "cog"}}, "fields": ["brand", "item_group_id"]}
    found = model.recommend(queries, 10, explain=name != "pop", **rules)
    for number, rows in found.groupby("query"):
        is_new = rows["item"].isin(unseen)
        assert (len(rows), is_new[:5].sum() >= 1, is_new.sum() >= 2) == (10, True, True)
        assert rows["item_group_id"].dropna().is_unique
        assert rows["item"].tolist() == model.recommend([queries[number]], 10, **rules)["item"].tolist()
    assert "Cog" not in found["brand"].tolist()


def test_short_lists_share_the_exploring_and_get_new_items_that_fit():
    model = fitted("itemknn", table(0, ITEMS + 80))[0]
    unseen = model.vocabularies["items"].ids[model.model.sizes["items"] :]
    found = model.recommend([[f"i{n}"] for n in range(200)], 5, explore=0.1)
    new = found[found["item"].isin(unseen)]
    assert 80 < len(new) < 120
    assert (new["item"].map(topic) == new["query"].map(lambda n: topic(f"i{n}"))).mean() > 0.8


def test_fields_are_the_tables_cells_after_saving_and_with_later_rows(tmp_path):
    shop("gpan").save(tmp_path)
    later = pd.DataFrame({"item": ["i1", "x"], "title": ["renamed", None], "image": "https://shop.example/0"})
    names = ["title", "image", "brand", "margin"]
    expected = goods().set_index("item").reindex([*GOODS.index, "x", "elsewhere"])[names]
    expected.loc[later["item"], ["title", "image"]] = later[["title", "image"]].to_numpy()
    model = gpan.load(tmp_path, items=later)
    rows = model.recommend([["i2", "elsewhere"]], 999, fields=names, max_per=ANY_VARIANTS).set_index("item")
    pd.testing.assert_frame_equal(rows[names].sort_index(), expected.sort_index(), check_dtype=False)


def test_a_later_table_that_changes_only_an_unused_column_counts():
    first = goods(1, 2)
    model = shop("pop").with_items(first).with_items(first.assign(image="https://shop.example/new"))
    assert model.similar("i2", allow=["i1"], fields=["image"])["image"].tolist() == [
        "https://shop.example/new"
    ]


def test_a_field_never_replaces_a_column_of_the_answer():
    model = fitted("pop", table().rename(columns={"price": "score"}))[0]
    rows = model.recommend(SESSIONS, 3, fields=["score"])
    assert rows["score"].equals(model.recommend(SESSIONS, 3)["score"])
    assert rows["item_score"].tolist() == table().set_index("item")["price"][rows["item"]].tolist()


def test_a_model_that_was_stored_without_texts_says_so_and_takes_them():
    model = next(own for name in MODELS_3 if (own := gpan.load(format_3(name))).items)
    text = next(spec.name for spec in model.items.specs if spec.kind == "text")
    item = model.items.listed[0]
    with pytest.raises(InputError, match=f"saved without the text of {text}.*--items"):
        model.similar(item, fields=[text])
    mended = model.with_items(
        pd.DataFrame({model.items.featurizer.id_column: model.items.listed, text: "Hat"})
    )
    assert mended.similar(item, 1, fields=[text], allow=model.items.listed)[text].tolist() == ["Hat"]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"max_pre": {"brand": 1}}, "Did you mean 'max_per'"),
        ({"only_seen": True, "exclude_seen": True}, "contradict each other"),
        ({"only_seen": True, "explore": 0.1}, "contradict each other"),
        ({"where": {"tags": {"all": ["eco"], "not": ["ECO"]}}}, "contradicts itself"),
        ({"max_per": {"brnad": 1}}, "Unknown max_per column 'brnad'. Did you mean 'brand'"),
        ({"max_per": {"brand": 0}}, "at least 1"),
        ({"max_per": {"brand": 1.5}}, "whole number"),
        ({"max_per": 2}, "must be a dict"),
        ({"boost": {"column": "profit", "factor": 2}}, "Unknown boost column"),
        ({"boost": {"where": {"colour": "red"}, "factor": 2}}, "Unknown boost column"),
        ({"boost": {"column": "brand", "factor": 2}}, "holds categories"),
        ({"boost": {"column": "margin", "factor": -1}}, "from 0.001 to 1000"),
        ({"boost": {"brand": "acme"}}, "A boost is"),
        ({"explore": 10}, "from 0 to 1"),
        ({"pin": "i1"}, "pin must be a list"),
        ({"fields": ["titel"]}, "Did you mean 'title'"),
    ],
)
def test_a_bad_rule_is_refused(rules, message):
    with pytest.raises(InputError, match=message):
        shop("pop").recommend(SESSIONS, **rules)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"pin": ["i999"]}, "pin: 'i999' is no item"),
        ({"where": {"brand": {"not": ["Acne"]}}}, "no item has the brand 'Acne'"),
        ({"where": {"brand": {"all": ["acme", "bolt"]}}}, "contradict each other"),
        ({"boost": {"where": {"brand": "Acne"}, "factor": 2}}, "boost: no item has the brand 'Acne'"),
        ({"explore": 0.5, "allow": ["i1"]}, "no new item"),
    ],
)
def test_a_rule_without_effect_is_named(rules, message):
    for _ in range(2):  # the second time from what was kept
        with pytest.warns(UserWarning, match=message):
            shop("pop").recommend(SESSIONS[:1], **rules)


def test_every_rule_is_a_keyword_a_flag_and_a_field(cli):
    for command in ("recommend", "similar", "evaluate"):
        out = cli.run(command, "--help")[1]
        assert all(f"--{name.replace('_', '-')}" in out for name in RULES)
        assert RULES.keys() <= getattr(gpan, command).__signature__.parameters.keys()
    assert RULES.keys() <= RecommendRequest.model_fields.keys() & SimilarRequest.model_fields.keys()


def test_the_flags_are_the_keywords_and_a_table_has_titles(cli, tmp_path):
    shop("gpan").save(tmp_path)
    flags = "--where brand!=Cog --where tags&=sale,eco --where tags!=gift --max-per brand=2 --explore 0.2"
    flags += " --boost brand=bolt:3 --boost margin:2 --fields margin,brand --exclude-seen -k 8"
    expected = shop("gpan").recommend(
        [["i1"]],
        8,
        where={"brand": {"not": "Cog"}, "tags": {"all": ["sale", "eco"], "not": ["gift"]}},
        max_per={"brand": 2},
        explore=0.2,
        boost=[{"where": {"brand": "bolt"}, "factor": 3}, {"column": "margin", "factor": 2}],
        fields=["margin", "brand"],
        exclude_seen=True,
    )
    rows = json.loads(cli.run("recommend", tmp_path, "i1", *flags.split(), "--json")[1])["rows"]
    pd.testing.assert_frame_equal(pd.DataFrame(rows), expected, check_dtype=False)
    assert cell("i20", "title") in cli.run("similar", tmp_path, "i1", "--pin", "i20")[1]


def test_a_file_of_lists_takes_the_rules_and_keeps_fields_as_text(tmp_path):
    shop("pop").with_items(pd.DataFrame({"item": ["i5"], "title": ["=1+1"]})).save(tmp_path / "model")
    log(20).to_csv(tmp_path / "in.csv", index=False)
    rules = {"pin": ["i5"], "fields": ["title", "brand"]}
    gpan.recommend_file(tmp_path / "model", tmp_path / "in.csv", tmp_path / "out.csv", 2, **rules)
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [row["title"] for row in rows[::2]] == ["'=1+1"] * 20


@pytest.mark.parametrize("owner", ["session", "user"])
def test_evaluate_shows_what_rules_cost_and_training_leaves_a_page(cli, tmp_path, owner):
    events = log(600, owner, people=150 if owner == "user" else None)
    events[:2000].to_csv(old := tmp_path / "old.csv", index=False)
    events.to_csv(new := tmp_path / "new.csv", index=False)
    result = gpan.train("itemknn", old, items=table(), task="topn" if owner == "user" else None)
    name = "test/hit_at_20"
    harmless = gpan.evaluate(result.model, new, max_per={"category": 99})
    assert harmless.rules["with"] == harmless.rules["without"]
    assert harmless.rules["with"][name] == harmless.metrics[name] > 0.3
    with warnings.catch_warnings(action="error"):
        narrow = gpan.evaluate(result.model, new, where={"category": {"not": "indoor"}}).rules
    assert 0.3 < narrow["with"][name] / narrow["without"][name] < 0.8

    out = cli.run("evaluate", result.model, "--data", old, "--allow", "i1,i2")[1]
    assert "What the rules cost" in out
    assert "give data that the model has not learned" in out
    page = next(gpan.core.files.home().rglob(f"{result.run_id}/artifacts/examples.html")).read_text()
    assert "Query 20" in page


@pytest.mark.parametrize("name", ["gpan", "topn/gat", "gat"])
def test_the_page_has_titles_reasons_and_figures_and_no_user(name):
    model, data = with_table(name)
    model = model.with_items(table().assign(title=lambda rows: "<script>" + rows["title"]))
    page = examples_page(model, data)
    queries = model.model.task.sample_queries(data, 300)
    rows = model.recommend(queries, 10, explain=True)
    places = Counter(rows["item"])
    assert f"take {sum(count for _, count in places.most_common(20)) / len(rows):.1%} of" in page
    assert f"coverage of {len(places) / ITEMS:.1%}" in page
    assert f"<td>{rows['reason'][0]}</td>" in page
    assert ("&lt;script&gt;" in page, "<script" in page) == (True, False)
    assert not any(str(owner) in page for owner in log_for(name).iloc[:, 0].unique())
