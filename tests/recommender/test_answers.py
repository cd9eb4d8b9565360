from itertools import chain

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpan.catalog.models import configure
from gpan.core.errors import InputError
from gpan.core.scores import Shortlist
from gpan.ranking.ranker import Ranker
from gpan.recommender import Recommender
from gpan.tasks.sessions.data import sessions_of
from gpan.tasks.sessions.log import SessionLog
from tests.toys import recommender, small

IDS = st.integers(0, 320).map(str)


@pytest.fixture(scope="module")
def model():
    return recommender(small())


def thirty_items(popularity, size):
    return Shortlist.of(popularity, 30)


@given(st.lists(IDS, max_size=5), st.integers(1, 30), st.booleans(), st.none() | st.lists(IDS), st.lists(IDS))
def test_filters_apply_before_the_top_k(model, session, k, exclude_seen, allow, exclude):
    everything = model.recommend([session], k=1000)["item"]
    excluded = {*exclude, *(session if exclude_seen else ())}
    expected = [item for item in everything if item not in excluded and (allow is None or item in allow)][:k]
    answer = model.recommend([session], k, exclude_seen=exclude_seen, allow=allow, exclude=exclude)
    assert answer["item"].tolist() == expected
    assert answer["rank"].tolist() == list(range(1, len(expected) + 1))


@pytest.mark.parametrize("name", ["gpan", "recent"])
def test_an_unknown_item_of_the_query_comes_back_as_a_repeat_unless_it_is_filtered(model, name):
    model = model if name == "gpan" else recommender(configure(name))
    queries, popular = [["5", "nope"], ["other", "nope", " "], ["5"], []], recommender(configure("pop"))
    answer = model.recommend(queries, k=10)
    assert list(answer.columns) == ["query", "rank", "item", "score", "fallback"]
    lists = answer.groupby("query")["item"].agg(list)
    assert "nope" in lists[0]
    assert not {"nope", "other"} & {*lists[2], *lists[3]}
    assert lists[1] == ["nope", "other", *lists[3][:8]]
    assert lists[3] == popular.recommend([["5"]], k=10)["item"].tolist()
    assert answer.groupby("query")["fallback"].all().tolist() == [False, True, False, True]
    for filters in ({"exclude": ["nope"]}, {"allow": ["5", "other"]}, {"exclude_seen": True}):
        assert "nope" not in set(model.recommend(queries, **filters)["item"])
    assert model.recommend(queries, allow=["nope"])["query"].tolist() == [0, 1]


@pytest.mark.parametrize("unknown_at_the_end", [0, 200, 201, 500])
def test_a_long_session_is_answered_from_its_last_known_clicks(unknown_at_the_end):
    model = recommender(small(model__repeat_unknown=False))
    known = list(model.vocabularies["items"].ids[:250]) * 2
    session = known + ["nope"] * unknown_at_the_end
    assert model.recommend([session]).equals(model.recommend([known[-200:]]))
    assert not set(model.recommend([session], exclude_seen=True)["item"]) & set(known)


def test_a_shortlist_changes_no_logit_and_keeps_every_item_that_the_session_is_linked_to(model, monkeypatch):
    def answer(k):
        return Recommender(model.model, model.vocabularies, {}).recommend(queries, k).groupby("query")

    queries = [["5", "6"], ["100", "nope", "101", "100"]]
    sizes, linear = answer(1000).size(), Ranker.of_prior(model.model.prior)
    with monkeypatch.context() as patch:
        patch.setattr(model.model.ranker, "value", linear)
        whole = answer(30)
    monkeypatch.setattr(model.model, "_shortlist", thirty_items)
    assert answer(1000).size().equals(sizes)
    monkeypatch.setattr(model.model.ranker, "value", linear)
    for query, rows in answer(30):
        assert {str(int(queries[query][0]) + n) for n in range(3)} <= set(rows["item"])
    for (_, short), (_, long) in zip(answer(30), whole, strict=True):
        # A probability is a share of the shortlist's best, so all of a query's scores move by as much.
        both = short[short["item"] != "nope"].merge(long, on="item")
        assert len(both) > 3 and np.ptp(both["score_x"] - both["score_y"]) < 1e-4


def test_ids_are_text_and_numbers_are_taken_as_their_text():
    sessions = sessions_of([["007", "7"], ["NA", "0"]])
    recent = recommender(
        configure("recent", {"data.validation": 0}), SessionLog.of("ids", sessions, sessions)
    )
    queries = [["007"], [7], np.array([7.0]), ["NA"], [0]]
    assert recent.recommend(queries, k=1)["item"].tolist() == ["007", "7", "7", "NA", "0"]


def test_no_queries_give_an_empty_table(model):
    assert model.recommend([]).shape == (0, 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"queries": ["12", "13"]}, "Each query.* must be a list"),
        ({"queries": [[None]]}, "An id must be text or a number"),
        ({"queries": [["1"]], "k": 0}, "k must be"),
        ({"queries": [["1"]], "exclude": "12"}, "exclude must be a list"),
    ],
)
def test_bad_calls_are_named(model, arguments, message):
    with pytest.raises(InputError, match=message):
        model.recommend(**arguments)


def test_a_session_model_predicts_no_ratings(model):
    with pytest.raises(InputError, match="predicts no ratings"):
        model.predict(["u"], ["1"])


@pytest.fixture(scope="module")
def long_tailed():
    """A model that scores only 30 items for every query."""
    model = recommender(small())
    model.model._shortlist = thirty_items
    return model


@given(st.lists(st.lists(IDS, max_size=5), max_size=3), st.integers(1, 60), st.booleans(), st.data())
def test_prepared_filters_give_what_a_calls_own_do(model, long_tailed, sessions, k, exclude_seen, data):
    ids = st.lists(IDS | st.sampled_from(["0", *chain(*sessions)]), max_size=80)
    allow, exclude, more = data.draw(st.none() | ids), data.draw(ids), data.draw(ids)
    for each in (model, long_tailed):
        plain = each.recommend(sessions, k, exclude_seen=exclude_seen)
        expected = each.recommend(sessions, k, exclude_seen=exclude_seen, allow=allow, exclude=exclude + more)
        stocked = each.filtered(allow=allow, exclude=exclude)
        assert stocked.recommend(sessions, k, exclude_seen=exclude_seen, exclude=more).equals(expected)
        assert (
            stocked.filtered(exclude=more).recommend(sessions, k, exclude_seen=exclude_seen).equals(expected)
        )
        assert each.recommend(sessions, k, exclude_seen=exclude_seen).equals(plain)
