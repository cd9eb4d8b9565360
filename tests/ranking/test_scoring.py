"""What a ranked list depends on, and what it does not."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpan.core.dataset import NO_TIME, UNKNOWN, Queries
from gpan.core.errors import InputError
from gpan.ranking.signals import GROUPS
from gpan.training.trainer import fit
from tests.items.shop import fitted, log, source_of, table, with_table
from tests.recommender.test_together import grocer
from tests.toys import new_model

pytestmark = pytest.mark.filterwarnings("ignore::gpan.core.errors.UnknownIdWarning")
KINDS = ["sessions", "users", "new items"]
IDS = st.integers(0, 250).map("i{}".format)
QUERIES = st.lists(st.lists(IDS, max_size=6), min_size=1, max_size=4)


@cache
def trained(kind):
    """The sessions and the users have times and types, and the sessions have visitors."""
    if kind == "new items":
        return with_table("gpan")
    events = log(600, "user", people=100)
    events["type"] = np.random.default_rng(0).choice(["view", "view", "cart"], len(events))
    if kind == "users":
        return fitted("topn/gat", None, events)
    return fitted("gpan", None, events.assign(session=events.index // 4), **{"train.epochs": 1})


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=15)
@given(QUERIES, st.integers(1, 250), st.booleans(), st.none() | st.lists(IDS, min_size=1), st.lists(IDS))
@pytest.mark.filterwarnings("ignore::gpan.items.where.UnmatchedValueWarning")
def test_a_list_is_full_and_no_score_depends_on_other_queries_k_or_a_filter(
    kind, queries, k, exclude_seen, allow, exclude
):
    model = trained(kind)[0]
    together = model.recommend(queries, k, exclude_seen=exclude_seen, allow=allow, exclude=exclude)
    for number, query in enumerate(queries):
        alone = model.recommend([query], 999, exclude_seen=False).set_index("item")["score"]
        assert set(alone.index) >= set(model.vocabularies["items"].ids)
        allowed = set(alone.index if allow is None else allow) & set(alone.index)
        allowed -= {*exclude, *(query if exclude_seen else ())}
        rows = together[together["query"] == number]
        assert len(rows) == len(set(rows["item"]) & allowed) == min(k, len(allowed))
        assert rows["score"].is_monotonic_decreasing
        np.testing.assert_allclose(rows["score"], alone[rows["item"]], atol=1e-4)


def scores_of(model, queries):
    """[queries, items]"""
    ((scores, items),) = (chunk.best(999) for chunk in model.scorer()(queries))
    return scores.gather(1, items.argsort())


@pytest.mark.parametrize("kind", ["sessions", "users"])
@settings(max_examples=15)
@given(st.lists(st.integers(0, 99), min_size=2, max_size=5, unique=True), st.data())
def test_a_query_without_times_or_types_scores_the_same_alone_and_among_those_that_have_them(
    kind, rows, draws
):
    recommender, data = trained(kind)
    model, place = recommender.model, draws.draw(st.integers(0, len(rows) - 1))
    assert {"times", "types"} <= set(model.ranker.value.groups)
    queries = model.histories if kind == "users" else data.train.prefixes
    queries = queries[-1 - torch.tensor(rows) * (1 if kind == "users" else 3) % len(queries)]
    own = torch.arange(queries.start[place], queries.end[place])
    mixed = replace(
        queries, time=queries.time.index_fill(0, own, NO_TIME), type=queries.type.index_fill(0, own, UNKNOWN)
    )
    if earlier := queries.earlier:
        ends = earlier.end.where(torch.arange(len(rows)) != place, earlier.start)
        mixed = replace(mixed, earlier=replace(earlier, end=ends))
    bare = replace(queries[place : place + 1], time=None, type=None, earlier=None)
    alone = scores_of(model, bare)[0]
    torch.testing.assert_close(scores_of(model, mixed)[place], alone, atol=1e-4, rtol=0)
    assert not torch.allclose(scores_of(model, queries)[place], alone, atol=1e-4, rtol=0)


def test_every_group_of_signals_is_fitted_on_some_log():
    rankers = [trained(kind)[0].model.ranker for kind in KINDS] + [grocer("topn/gat").model.cart_ranker]
    assert {group for ranker in rankers for group in ranker.value.groups} == set(GROUPS)


def test_an_empty_chunk_of_earlier_sessions_changes_nothing():
    model = trained("sessions")[0].model
    queries = Queries.of(np.array([3, 5, 7]), [2, 0, 1])
    no_events = Queries.of(np.zeros(0, np.int64), [0, 0, 0])
    torch.testing.assert_close(
        scores_of(model, replace(queries, earlier=no_events)), scores_of(model, queries)
    )


def test_a_new_item_takes_no_score_from_the_known_ones():
    model = trained("new items")[0]
    known = model.vocabularies["items"].ids[: model.model.sizes["items"]]
    lists = [
        own.recommend([["i1", "i9"]], 10, allow=known) for own in (model, model.with_items(table(240, 250)))
    ]
    pd.testing.assert_frame_equal(*lists, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_without_its_ranker_a_model_measures_as_its_network_did_in_training(kind):
    name = "topn/gat" if kind == "users" else "gpan"
    config, source = source_of(name, table() if kind == "new items" else None, **{"train.epochs": 1})
    data = source.split(config)
    *_, last = fit(model := new_model(config, data), data)
    metric, whole = model.task.metric.removeprefix("val/"), model.evaluate(data.val)
    model.drop_ranker()
    both = whole.beside("network_", model.evaluate(data.val)).metrics
    for key in (metric, f"network_{metric}"):
        assert both[key] == pytest.approx(last.history.best.metrics[f"val/{key}"])


def test_a_long_list_does_not_depend_on_a_long_query_beside_it():
    model = trained("sessions")[0]
    ids = model.vocabularies["items"].ids.tolist()
    alone = model.recommend([ids[:2]], 120)
    beside = model.recommend([ids[:2], ids[:200]], 120)
    assert beside["item"][:120].tolist() == alone["item"].tolist()


def test_a_list_is_full_although_the_session_has_seen_more_than_the_ranker_reads():
    model = trained("sessions")[0]
    popular = model.recommend([[]], 999)["item"].tolist()
    session = popular[:-10] + popular[:1] * 200
    assert set(model.recommend([session], 10, exclude_seen=True)["item"]) == set(popular[-10:])


def test_the_live_fallback_starts_with_a_new_item_that_everyone_clicks():
    latest = log(600, "user", people=100)["time"].max()
    clicks = pd.DataFrame({"session": [f"new {n}" for n in range(300)], "item": "hot", "time": latest})
    clicks["time"] = pd.to_datetime(clicks["time"], unit="s" if clicks["time"].dtype.kind == "i" else None)
    model = trained("sessions")[0].with_events(clicks.assign(time=clicks["time"] + pd.Timedelta("1min")))
    assert model.recommend([[]], 5)["item"][0] == "hot"


def test_a_model_whose_signals_are_missing_says_so(monkeypatch):
    model = trained("sessions")[0]
    others = {name: group for name, group in GROUPS.items() if name != "trends"}
    monkeypatch.setattr("gpan.ranking.signals.GROUPS", others)  # delitem would leave them in another order
    with pytest.raises(InputError, match="signals 'trends'"):
        model.recommend([["i1"]])
