"""The split of visitors, what is counted for each arm, and the verdict."""

from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest

import gpan
from gpan.catalog.data import load
from gpan.catalog.models import configure, in_task
from gpan.recommender import Recommender
from gpan.serving.server import ab_test
from gpan.serving.server.ab_test import ARMS, CHALLENGER, CHAMPION, Tally, arm_of
from gpan.stream import parse
from tests.commands import until
from tests.servers import Client, rows_of, serving_here
from tests.streams import lines
from tests.toys import trained

USERS = [f"u{number}" for number in range(300)]


def taste(user):
    """Ten items, of which the log has some."""
    return [f"p{int(user[1:]) % 15}-{number}" for number in range(10)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("models")
    rows = [(user, item) for user in USERS for item in rng.choice(taste(user), 6, replace=False)]
    for name in ("ease", "pop"):
        config = configure(in_task(name, "topn"), {})
        model, data, _ = trained(config, load(pd.DataFrame(rows, columns=["user", "item"]), config))
        Recommender(model, data.vocabularies, {"run_id": name}).save(folder / name)
    return folder / "ease", folder / "pop"


def visit(workers, rng):
    """Each user gets a list from one worker, and another hears what they clicked on it."""
    rows = workers[0].recommend(USERS, k=4)["rows"]
    liked = [row for row in rows if row["item"] in taste(USERS[row["query"]]) and rng.random() < 0.5]
    clicks = [{"user": USERS[row["query"]], "item": row["item"], "type": "Click"} for row in liked]
    workers[-1].send(*clicks, *({"user": user, "item": "never shown"} for user in USERS))
    return clicks


def test_a_crippled_challenger_loses_and_every_worker_and_a_restart_say_so(models, tmp_path):
    options = {"events": str(tmp_path), "challenger": str(models[1]), "share": 0.3}
    arms = {user: arm_of({"user": user}, 0.3) for user in USERS}
    with ExitStack() as stack:
        workers = [stack.enter_context(serving_here(models[0], **options)) for _ in range(2)]
        clicks = visit(workers, np.random.default_rng(0))
        report = workers[0].get("/ab-test").json()
        assert workers[1].get("/ab-test").json() == report
        for arm in ARMS:
            visitors, count = [*arms.values()].count(arm), sum(arms[c["user"]] == arm for c in clicks)
            expected = {"visitors": visitors, "lists": visitors, "events": {"click": count}}
            assert expected.items() <= report[arm].items()
            labels = {"arm": arm, "version": report[arm]["version"]}
            assert workers[1].metric("gpan_test_lists_total", **labels) == visitors
            assert workers[0].metric("gpan_test_events_total", **labels, type="click") == count
        clicked = report["events_a_visitor"]["click"]
        assert clicked["winner"] == CHAMPION
        assert clicked["low"] < clicked["difference"] < clicked["high"] < 0
    with serving_here(models[0], **options) as restarted:
        until(lambda: restarted.metric("gpan_test_visitors_total") == len(USERS))
        assert restarted.get("/ab-test").json() == report
    with serving_here(models[0], **options | {"challenger": str(models[0])}) as equal:
        assert equal.get("/ab-test").json()[CHAMPION]["lists"] == 0
        visit([equal], np.random.default_rng(1))
        clicked = equal.get("/ab-test").json()["events_a_visitor"]["click"]
        assert (clicked["winner"], clicked["low"] < 0 < clicked["high"]) == (None, True)


def test_each_query_gets_its_arms_own_answer_also_while_the_stream_is_down(models, tmp_path):
    loaded = dict(zip(ARMS, map(gpan.load, models), strict=True))
    versions = {arm: model.trained_on["run_id"] for arm, model in loaded.items()}
    (tmp_path / "file").touch()
    options = {"events": str(tmp_path / "file"), "challenger": str(models[1]), "share": 0.5}
    queries = [*USERS[:8], ["p1-1"]]
    arms = [*(arm_of({"user": user}, 0.5) for user in USERS[:8]), CHAMPION]
    assert set(arms) == set(ARMS)
    with serving_here(models[0], **options) as client:
        together = client.recommend(queries, k=3)["rows"]
        for place, (query, arm) in enumerate(zip(queries, arms, strict=True)):
            rows = rows_of(loaded[arm], [query], k=3)
            assert client.recommend([query], k=3) == {"version": versions[arm], "rows": rows}
            placed = [row | {"query": place, "version": versions[arm]} for row in rows]
            assert together[3 * place : 3 * place + 3] == placed
        strangers = [f"new{number}" for number in range(8)]
        assert sorted(client.recommend(strangers)["unknown"]["queries"]) == strangers
        assert client.recommend([])["rows"] == []
        assert Client(client.port, Origin="null").post(json={"queries": USERS[:1]}).status_code == 403


def test_the_split_keeps_the_share_and_a_visitors_arm():
    chosen = [{n for n in range(20_000) if arm_of({"user": str(n)}, s) == CHALLENGER} for s in (0.1, 0.3)]
    assert [len(own) / 20_000 for own in chosen] == pytest.approx([0.1, 0.3], abs=0.01)
    assert chosen[0] < chosen[1]
    assert {arm_of({"user": str(min(chosen[0])), "session": str(n)}, 0.1) for n in range(50)} == {CHALLENGER}


def tallied(*given):
    tally = Tally("test", {})
    for line in parse([(0, lines(*given))]).to_pylist():
        tally.add(line)
    return tally


def shown(items, arm=CHAMPION, **fields):
    return {"test": "test", "arm": arm, "shown": list(items)} | fields


def test_only_later_events_of_the_visitor_on_shown_items_count_and_each_once():
    tally = tallied(
        {"user": "u", "item": "a", "type": "before the list"},
        shown("ab", user="u", session="s"),
        shown("c", CHALLENGER, session="t"),
        shown("z", user="u", test="an earlier test"),
        {"user": "u", "item": "a", "type": "late", "time": 1},
        {"user": "u", "item": "c", "type": "not shown"},
        {"user": "u", "item": "z", "type": "not shown"},
        {"user": "s", "item": "a", "type": "another visitor"},
        *[{"session": "s", "item": "a", "type": "view"}] * 2,
        *({"user": "u", "item": "b", "type": "buy", "id": "1", "time": 2 * 10**15 + n} for n in range(2)),
        {"user": "signed in since", "session": "t", "item": "c"},
    )
    assert tally.events == {(CHAMPION, "view"): 1, (CHAMPION, "buy"): 1, (CHALLENGER, "event"): 1}
    assert tally.difference("view").low is None


def test_memory_and_one_visitors_weight_are_bounded(monkeypatch):
    monkeypatch.setattr(ab_test, "MAX_VISITORS", 50)
    visitors = [shown("a", user=str(number)) for number in range(200)]
    robot = [{"user": "199", "item": "a", "type": str(number)} for number in range(500)]
    tally = tallied(*visitors, *[visitors[-1]] * 30, *robot)
    assert (tally.visitors[CHAMPION], tally.events.total()) == (200, ab_test.EVENTS_A_VISITOR)
    assert (len(tally._recent), len(tally.types)) == (50, ab_test.MAX_TYPES + 1)
    assert len(tally._recent["user", "199"].lists) == ab_test.LISTS_A_VISITOR


@pytest.mark.parametrize("rate", [0.01, 1])
def test_equal_arms_rarely_have_a_winner_however_often_one_looks(rate):
    rng, wrong = np.random.default_rng(0), 0
    for _ in range(40):
        tally, winners = Tally("test", {}), set()
        counts = rng.poisson(rng.exponential(rate, 1000))  # a visitor's events are not independent
        for user, count in enumerate(counts.tolist(), 1):
            line = {"user": user, "session": None, "time": 0, "type": "buy"}
            tally.add(line | shown("a", ARMS[user % 10 == 0], item=None))
            for number in range(count):
                tally.add(line | {"item": "a", "id": number + 1})
            if tally.types and user % 50 == 0:
                winners.add(tally.difference("buy").winner)
        wrong += bool(winners - {None})
        assert tally.difference("buy").challenger == pytest.approx(counts[9::10].mean())
    assert wrong <= 2
