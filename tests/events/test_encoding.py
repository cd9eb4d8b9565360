import numpy as np
import pandas as pd
import pytest

from gpan.catalog.data import load
from gpan.catalog.models import configure
from gpan.core.dataset import UNKNOWN
from gpan.recommender import Recommender
from tests.logs import START
from tests.topn.toys import config_of, fitted, reviews
from tests.toys import recommender

TYPES = ["view", "cart", "buy"]


def shop(events=1500):
    """Visitors who return. No two events share a second, and some sessions overlap or have one click."""
    rng = np.random.default_rng(0)
    session = (np.arange(events) + rng.integers(40, size=events)) // 3
    columns = {"session": session, "user": rng.integers(30, size=session.max() + 1)[session]}
    columns |= {"item": rng.integers(150, size=events).astype(str), "time": START + 11 * np.arange(events)}
    return pd.DataFrame(columns).assign(type=rng.choice(TYPES, events, p=[0.7, 0.2, 0.1]))


def spelled(queries, at, known):
    """One query as (item, second, type) rows. An unknown item is None."""
    rows = slice(queries.start[at], queries.end[at])
    ids = known["items"].ids
    items = [ids[number] if number < len(ids) else None for number in queries.values[rows]]
    types = known["types"].ids[queries.type[rows].numpy()]
    return list(zip(items, (queries.time[rows] // 10**9).tolist(), types, strict=True))


def rows_of(table, known):
    ids = set(known["items"].ids)
    return [(row.item if row.item in ids else None, row.time, row.type) for row in table.itertuples()]


def check_sessions(queries, table, known):
    """Each query is its session so far, and `earlier` its visitor's events from before that began."""
    assert (queries.earlier.lengths > 0).any()
    ends = table.groupby("session")["time"].transform("max")
    table = table[ends <= ends[table["time"] * 10**9 == queries.time.max().item()].item()]  # no later split
    for at in range(0, len(queries), 7):
        own = spelled(queries, at, known)
        first = table[table["time"] == own[0][1]].iloc[0]
        assert own == rows_of(table[table["session"] == first["session"]], known)[: len(own)]
        before = table[(table["user"] == first["user"]) & (table["time"] < first["time"])]
        assert spelled(queries.earlier, at, known) == [row for row in rows_of(before, known) if row[0]]


def test_session_examples_have_times_types_and_only_their_visitors_earlier_events():
    config = configure("pop")
    log = load(shop(), config)
    data, update = log.split(config), log.update(config)
    assert data.vocabularies["types"].ids.tolist() == update.vocabularies["types"].ids.tolist() == TYPES
    for split in (data.train, data.val, data.test, update.latest(data.vocabularies)):
        check_sessions(split.prefixes, shop(), data.vocabularies)
    check_sessions(update.train.prefixes, shop(), update.vocabularies)


def test_a_given_test_part_finds_its_visitors_earlier_events_in_both_files():
    table, config = shop(), configure("pop")
    later = table["session"] > 400
    data = load(table[~later], config, test=table[later][::-1]).split(config)
    check_sessions(data.test.prefixes, table, data.vocabularies)
    check_sessions(data.train.prefixes, table[~later], data.vocabularies)


def test_a_frame_of_queries_brings_what_examples_have(tmp_path):
    config = configure("recent")
    recommender(config, load(shop(), config)).save(tmp_path)
    saved, frame = Recommender.load(tmp_path), shop()[1000:]
    queries = saved.read_queries(frame, None, print).lookup(slice(None)).queries
    assert len(queries) == frame["session"].nunique()
    check_sessions(queries, frame, saved.vocabularies)
    odd = saved.read_queries(frame.assign(type="wish"), None, print).lookup(slice(3)).queries
    assert (odd.type == UNKNOWN).all()


def test_a_visitors_latest_session_is_the_query_and_the_others_are_earlier():
    config = configure("recent")
    saved = recommender(config, load(shop(), config))
    frame = shop()[:4].drop(columns="session").assign(user="x", time=START + np.array([0, 9, 9000, 9009]))
    queries = saved.read_queries(frame, None, print).lookup(slice(None)).queries
    rows = rows_of(frame, saved.vocabularies)
    assert [spelled(own, 0, saved.vocabularies) for own in (queries.earlier, queries)] == [rows[:2], rows[2:]]


def test_users_histories_have_times_and_types_in_training_in_the_test_and_in_a_query():
    table, config = shop(), config_of("pop", data__repeats="keep")
    saved, data = fitted(config, table)
    known, user = data.vocabularies, int(data.vocabularies["users"].ids[0])
    own = table[table["user"] == user]
    trained = data.train.histories(data.sizes["users"])
    assert spelled(trained, 0, known) == rows_of(own[own.index < 1200], known)
    at = data.test.user.tolist().index(0)
    assert spelled(data.test.earlier, at, known) == [r for r in rows_of(own[own.index < 1350], known) if r[0]]
    queries = saved.read_queries(own.assign(user="new"), None, print).lookup(slice(None)).queries
    assert spelled(queries, 0, known) == [row for row in rows_of(own, known) if row[0]]


@pytest.mark.parametrize("task", ["sessions", "topn"])
def test_a_fingerprint_covers_times_types_and_visitors_but_not_under_the_older_rules(task):
    table = shop()
    changed = [table.assign(type=table["type"].replace("buy", "wish"))]
    if task == "sessions":
        changed += [table.assign(time=table["time"] + 1), table.assign(user=table["user"] // 2)]
    for rules, distinct in ((4, 1 + len(changed)), (3, 1)):
        config = configure("pop", {"task": task, "data.rules": rules})
        assert len({load(own, config).fingerprint for own in (table, *changed)}) == distinct


@pytest.mark.parametrize(("task", "name"), [("topn", "itemknn"), ("ratings", "gat")])
def test_a_new_users_low_ratings_are_dislikes(task, name):
    config = configure(name, {"task": task} | ({"train.epochs": 1} if name == "gat" else {}))
    table = reviews()
    saved = fitted(config, table.assign(rating=2 * table["rating"]))[0]
    items = saved.vocabularies["items"].ids[[0, 1, 2, 0]]
    frame = pd.DataFrame(
        {"user": "new", "item": items, "rating": [2, 7, 8, 10], "time": START + np.arange(4)}
    )
    queries = saved.read_queries(frame, None, print).lookup(slice(None)).queries
    _, item, _, liked = queries.events()
    assert (item.tolist(), liked.tolist()) == ([1, 2, 0], [False, True, True])
    reversed_ratings = frame.assign(rating=12 - frame["rating"] + [0, 5, 0, 0])
    assert saved.recommend(frame)["item"].tolist() != saved.recommend(reversed_ratings)["item"].tolist()
