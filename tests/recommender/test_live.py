"""A model that is given events after its training."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import gpan
from gpan.catalog.data import load
from gpan.catalog.models import configure
from gpan.core.errors import InputError, UnknownIdWarning
from gpan.ranking import live as limits
from gpan.ranking import recent
from gpan.ranking.counts import EVENTS
from gpan.ranking.recent import RecentEvents, Rows
from gpan.recommender import Recommender
from tests.stored import format_3
from tests.toys import SMALL, trained, walks

START = pd.Timestamp("2024-03-01", tz="UTC")
END = START + pd.Timedelta(days=3)


def shop(count=600, seed=0, start=START):
    """Sessions of 50 users, five minutes apart."""
    rows = [
        (f"s{seed}-{n}", f"u{n % 50}", item, start + pd.Timedelta(seconds=300 * n + 7 * step + 1))
        for n, session in enumerate(walks(count, seed=seed))
        for step, item in enumerate(session)
    ]
    return pd.DataFrame(rows, columns=["session", "user", "item", "time"])


@cache
def model_of(name, repeats="drop"):
    settings = {"data.repeats": repeats} if name.startswith("topn") else {}
    config = configure(name, settings | (SMALL if name.endswith("gpan") else {}))
    model, data, _ = trained(config, load(shop(), config))
    return Recommender(model, data.vocabularies, {"until": END.isoformat()})


def events(items, after=1, **columns):
    """A second apart, from so many seconds after the end of training."""
    return pd.DataFrame(
        {"item": items, "time": END + pd.to_timedelta(after + np.arange(len(items)), "s"), **columns}
    )


def rush(item, visitors=60, after=1):
    """So many visitors go from item 5 to this one."""
    return events(["5", item] * visitors, after, session=[f"{item}{n // 2}" for n in range(2 * visitors)])


def listed(model, query, k=20, **rules):
    return model.recommend([query], k, **rules)["item"].tolist()


def counted(model):
    return model.live.counts.clock[0] - model.model.counts.value.clock[0]


def history(model, query):
    encoded = model._encoded([query], in_full=True)
    return model._ids(encoded.queries.host_entries()[1], encoded.unknown_items).tolist()


def assert_same(one, other, queries):
    pd.testing.assert_frame_equal(one.recommend(queries), other.recommend(queries))


def test_a_new_item_is_recommended_and_the_old_model_stays_as_it_was():
    frozen = model_of("gpan")
    before = frozen.recommend([["5"]])
    first = frozen.with_events(rush("new"))
    answer = first.recommend([["5"], ["new"]], explain=True)
    assert "new" in answer["item"][:10].tolist()
    assert not answer["fallback"].any() and "unknown" not in answer.attrs
    assert "newer" in listed(first.with_events(rush("newer", after=200)), ["5"], 10)
    assert "newer" not in listed(first.with_events(rush("other", after=200)), ["5"], 1000)
    pd.testing.assert_frame_equal(first.recommend([["5"], ["new"]], explain=True), answer)
    pd.testing.assert_frame_equal(frozen.recommend([["5"]]), before)
    assert len(listed(first, ["5"], 1000)) == len(frozen.vocabularies["items"]) + 1


@pytest.mark.filterwarnings("error")
def test_rules_hold_for_new_items():
    model = model_of("gpan").with_events(rush("new"))
    assert listed(model, ["5"], allow=["new"]) == ["new"]
    assert listed(model, ["5"], only_seen=True, exclude=["6"]) == ["5"]
    assert "new" not in listed(model, ["5"], exclude=["new"], pin=["9"])
    similar = model.similar(["new"], 1000)
    assert not similar["fallback"].any() and "new" not in similar["item"].tolist()


def test_standing_filters_hold_for_new_items():
    stocked = model_of("gpan").filtered(allow=["5", "6", "new"])
    assert set(listed(stocked.with_events(rush("new")).with_events(rush("other")), ["5"])) == {
        "5",
        "6",
        "new",
    }


@pytest.mark.parametrize("name", ["gpan", "recent", "itemknn"])
def test_an_id_alone_is_the_query_that_its_events_make(name):
    clicks = pd.DataFrame({"session": ["a", "b", "a", "a"], "user": "u", "item": [7, 40, 8, 9]})
    model = model_of(name).with_events(clicks.drop(columns="user"))
    pd.testing.assert_frame_equal(model.recommend([{"session": "a"}]), model.recommend([["7", "8", "9"]]))
    assert history(model, {"session": "a", "items": ["8", "9", "10"]}) == ["7", "8", "9", "10"]
    with pytest.warns(UnknownIdWarning):
        answer = model.recommend([{"session": "nobody"}, {"user": "a"}])
    assert answer["fallback"].all() and answer.attrs["unknown"]["queries"] == ["nobody", "a"]


def test_a_users_other_sessions_are_earlier_ones():
    model = model_of("gpan").with_events(events(["1", "2", "30", "31"], user="u", session=list("aabb")))

    def parts(query):
        encoded = model._encoded([query], in_full=True).queries
        earlier = [] if encoded.earlier is None else encoded.earlier.host_entries()[1]
        return history(model, query), model.vocabularies["items"].ids[earlier].tolist()

    for query in ({"user": "u"}, {"session": "b"}, {"user": "u", "items": [30, 31]}):
        assert parts(query) == (["30", "31"], ["1", "2"])
    assert parts({"session": "a", "user": "u"}) == (["1", "2"], [])
    assert parts({"user": "u", "items": [50]}) == (["50"], ["1", "2", "30", "31"])
    model = model.with_events(events(["1", "2"], user="v")).with_events(events(["3"], 3000, user="v"))
    assert parts({"user": "v"}) == (["3"], ["1", "2"])


@pytest.mark.parametrize("name", ["topn/gpan", "topn/itemknn"])
def test_what_a_user_has_just_bought_is_no_longer_recommended(name):
    frozen = model_of(name)
    stored, (best, second, *_) = history(frozen, "u3"), listed(frozen, "u3")
    model = frozen.with_events(events([best, stored[0], "1"], user=["u3", "u3", "stranger"]))
    for own in (model, model.idle()):
        assert history(own, "u3") == [*stored, best]
        assert best not in listed(own, {"user": "u3"})
    assert history(model, "stranger") == ["1"]
    assert history(frozen, {"user": "u3", "items": [second]}) == [*stored, second]
    assert not {best, second} & set(model.recommend(pd.DataFrame({"user": ["u3"], "item": [second]}))["item"])


@pytest.mark.parametrize("repeats", ["drop", "keep"])
@pytest.mark.parametrize("columns", [["user", "item"], ["user", "item", "time"]])
def test_a_known_users_rows_in_a_frame_count_once(repeats, columns):
    frozen = model_of("topn/gpan", repeats)
    stored = history(frozen, "u3")
    new = next(item for item in listed(frozen, "u3", 300) if item not in stored)
    rows = pd.concat([events(stored, -1000, user="u3"), events([new], user="u3")])[columns]
    for model in (frozen, frozen.with_events(events([new], user="u3"))):
        numbers = model.read_queries(rows, None, print).lookup(slice(None)).queries.host_entries()[1]
        assert model.vocabularies["items"].ids[numbers].tolist() == [*stored, new]


def test_a_users_own_frame_is_read_as_a_log():
    frame, frozen = rush("new"), model_of("gpan")
    theirs = pd.DataFrame(
        {"visit_id": frame["session"], "product_id": frame["item"], "timestamp": frame["time"].astype(str)}
    )
    in_seconds = frame.assign(time=frame["time"].map(pd.Timestamp.timestamp))
    for other in (theirs, in_seconds, frame.sample(frac=1, random_state=0)):
        assert_same(frozen.with_events(frame), frozen.with_events(other), [["5"], {"session": "new3"}])
    asked = frozen.with_events(frame).recommend(theirs[:1])
    assert asked["item"].tolist() == listed(frozen.with_events(frame), {"session": "new0"})


@pytest.mark.parametrize("name", ["gpan", "topn/gpan"])
def test_events_that_must_do_no_harm(name):
    good = rush("new").assign(id=np.arange(120))
    model = model_of(name).with_events(good)
    harmless = [
        good,
        good.drop(columns="id"),
        good.drop(columns="time"),
        good.assign(time=good["time"] + pd.Timedelta(minutes=1)),
        shop(),
        rush("shown").assign(type="Impression"),
        good[:0],
    ]
    for frame in harmless:
        assert counted(model.with_events(frame)) == 120
        assert history(model.with_events(frame), {"session": "new1"}) == ["5", "new"]
    assert counted(model_of(name).with_events(pd.concat([good, good]))) == 120
    later = model.with_events(rush("later", 100, after=20_000))
    late = later.with_events(rush("late", after=500))
    assert counted(late) == counted(later)
    assert history(late, {"session": "late0"})[0] == "5"


@pytest.mark.parametrize("year", [2025, 2200])
def test_a_wrong_clock_does_not_move_the_present(year):
    model = model_of("topn/gpan").with_events(rush("new"))
    ahead = model.with_events(events(["7"], user="u1").assign(time=pd.Timestamp(year, 1, 1)))
    assert ahead.live.counts.latest_time == model.live.counts.latest_time == END.timestamp() + 120
    assert counted(ahead.with_events(rush("newer", after=200))) == 241
    first = model_of("topn/gpan").with_events(events(["7"], user="v").assign(time=pd.Timestamp(year, 1, 1)))
    assert counted(first.with_events(rush("new"))) == 121


def test_any_text_is_an_id_and_no_queries_get_no_rows():
    model = model_of("gpan").with_events(events(["1.2E+15", "\ufffd", " 7 "], session="s"))
    assert history(model, {"session": "s"}) == ["1.2E+15", "\ufffd", "7"]
    assert model.recommend([]).empty


def test_a_rating_model_that_ranks_takes_events():
    config = configure("gat", {"task": "ratings", "train.epochs": 1})
    log = shop(200).drop(columns="session")
    model, data, _ = trained(config, load(log.assign(rating=1 + np.arange(len(log)) % 5), config))
    frozen = Recommender(model, data.vocabularies, {})
    best = listed(frozen, "u3")[0]
    answer = frozen.with_events(events([best, "new"], user=["u3", "u4"])).recommend(["u3"], 1000)
    assert "new" in answer["item"].tolist() and best not in answer["item"].tolist()
    assert answer["rating"].between(1, 5).all()


@pytest.mark.parametrize("ids", [{"session": "bot"}, {"user": "bot", "session": np.arange(3000)}])
def test_one_id_adds_little_to_the_counts(ids):
    frame = events(["spam", "5", "spam"] * 1000, **ids)
    model = model_of("gpan")
    for first in (2000, 1000, 0):
        model = model.with_events(frame[first : first + 1000])
    assert counted(model) == 2 * limits.COUNTED_PER_ITEM
    assert counted(model_of("gpan").with_events(frame.assign(item=np.arange(3000)))) == limits.COUNTED_PER_ID


def test_guests_share_no_history():
    model = model_of("gpan").with_events(rush("new", 200).assign(user="Guest"))
    assert counted(model) == 400
    assert history(model, {"user": "Guest"}) == []


def test_the_counts_are_those_of_the_longer_log():
    frozen, later = model_of("gpan"), shop(100, seed=1, start=END).drop(columns="user")
    later = later[later.groupby(["session", "item"]).cumcount() < limits.COUNTED_PER_ITEM]
    later = later[later["item"].isin(frozen.vocabularies["items"].ids)]
    model = frozen
    for first in range(0, len(later), 97):
        model = model.with_events(later[first : first + 97])
    expected = later["item"].value_counts().reindex(frozen.vocabularies["items"].ids, fill_value=0)
    before, after = frozen.model.counts.value, model.live.counts
    items = np.arange(len(before))
    assert (after.items[items] - before.items[items])[:, EVENTS].tolist() == expected.tolist()
    assert counted(model) == len(later)
    at_once = frozen.with_events(later).live.counts.arrays()
    np.testing.assert_allclose(after.arrays()["items"], at_once["items"], rtol=1e-3, atol=1e-5)
    np.testing.assert_allclose(after.arrays()["row_totals"][:, 0], at_once["row_totals"][:, 0], rtol=1e-3)


def test_an_idle_model_ranks_as_the_frozen_one_and_resumes():
    frozen = model_of("gpan")
    idle = frozen.with_events(rush("new")).idle()
    assert_same(idle, frozen, [["5"], ["7", "8"]])
    assert history(idle, {"session": "new0"}) == ["5", "new"]
    assert "new" in listed(idle.with_events(events(["9"], 500, session="s")), ["5"], 10)


def test_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(recent, "MAX_EVENTS", 500)
    monkeypatch.setattr(limits, "MAX_NEW_ITEMS", 400)
    model = model_of("gpan")
    for step in range(20):
        junk = [f"junk{step}-{n}" for n in range(200)]
        model = model.with_events(events(junk, 300 * step + 1, session=junk))
        model = model.with_events(
            rush("new", 20, 300 * step + 220).assign(session=step * 20 + np.arange(40) // 2)
        )
    assert len(model.live.new_items) <= 400
    assert sum(map(len, model.live.recent.runs)) < 2000
    assert history(model, {"session": "junk0-0"}) == []
    assert "new" in listed(model, ["5"], 10)


def test_the_store_equals_a_list_of_all_rows(monkeypatch):
    monkeypatch.setattr(recent, "MAX_EVENTS", 6000)
    rng, keys = np.random.default_rng(0), np.arange(60, dtype=np.uint64)
    all_keys = (rng.zipf(1.5, 9000) % 59).astype(np.uint64)
    rows = Rows({"key": all_keys, "item": np.arange(9000), "number": np.arange(9000)})
    store, stores = RecentEvents((rows.take(slice(0)),)), {}
    for part in np.split(np.arange(9000), np.sort(rng.choice(9000, 40))):
        store = store.add(rows.take(part).sorted_by("key"), len(part))
        stores[store.arrived] = store
    for end, store in stores.items():
        found = store.find(keys)
        for key in keys:
            expected = np.flatnonzero(all_keys[:end] == key)[-recent.KEPT :]
            assert found["item"][found["row"] == key].tolist() == expected[expected >= end - 6000].tolist()
        assert store.holds(keys).tolist() == np.isin(keys, found["key"]).tolist()


def test_an_item_table_can_take_in_an_item_that_came_with_events():
    frozen = gpan.load(format_3("sessions-gpan-items"))
    first = frozen.vocabularies["items"].ids[0]
    frame = pd.concat([rush("a"), rush("b")]).drop(columns="time").replace("5", first)
    table = pd.DataFrame({"item": ["c", "b"], "brand": "acme"})
    before = frozen.with_events(frame).with_items(table)
    after = frozen.with_items(table).with_events(frame)
    assert {"a", "b"} <= set(listed(before, [first], 1000))
    assert_same(before, after, [[first], {"session": "a0"}, ["b"]])


def test_refusals(tmp_path):
    frozen = model_of("gpan")
    with pytest.raises(InputError, match="holds no live events"):
        frozen.with_events(rush("new")).save(tmp_path)
    with pytest.raises(InputError, match="session or user"):
        frozen.with_events(pd.DataFrame({"item": ["1"]}))
    with pytest.raises(InputError, match="'soon' of event 1 is no time"):
        frozen.with_events(pd.DataFrame({"item": "1", "user": "u", "time": ["2024-05-01 10:00", "soon"]}))
    with pytest.warns(UserWarning, match="Dropped 1 events"):
        frozen.with_events(pd.DataFrame({"item": ["1", None], "user": "u"}))
    with pytest.raises(InputError, match="Did you mean 'session'"):
        frozen.recommend([{"sesion": "a"}])
    with pytest.raises(InputError, match="takes no events"):
        gpan.load(format_3("ratings-bias")).with_events(rush("new"))
