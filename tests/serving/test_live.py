"""A server counts the stream's events as Python's `with_events` does."""

import time
from contextlib import closing

import pandas as pd
import pytest

from gpan.recommender import Recommender
from gpan.recommender.stock import IdSource
from gpan.serving.server import served_model
from gpan.serving.server.served_model import ServedModel
from gpan.serving.server.settings import ServerSettings
from gpan.serving.server.state import ServerState
from gpan.stream import open_stream
from tests.commands import until
from tests.servers import rows_of, serving_here
from tests.streams import lines, stored
from tests.toys import recommender, small, walks

START = pd.Timestamp("2024-05-01", tz="UTC")
EVENTS = pd.DataFrame(
    {"session": f"s{number}", "item": item, "time": START + pd.Timedelta(seconds=20 * number + place)}
    for number, items in enumerate(walks(60, seed=3))
    for place, item in enumerate([*items, f"new{number % 2}"])
)
QUERIES = [{"session": "s1"}, {"session": "s59", "items": ["7"]}, ["3", "4"], ["new0"], {"user": "stranger"}]


@pytest.fixture(scope="module")
def model():
    return recommender(small())


@pytest.fixture
def saved(model, tmp_path):
    model.save(tmp_path / "model")
    return tmp_path / "model"


def as_json(events):
    return events.assign(time=events["time"].map(pd.Timestamp.isoformat)).to_dict("records")


def answers(client, expected):
    rows = rows_of(expected, QUERIES)
    until(lambda: client.recommend(QUERIES)["rows"] == rows, 30)
    return rows


@pytest.mark.filterwarnings("ignore::gpan.core.errors.UnknownIdWarning")
def test_a_replay_over_http_gives_pythons_answers_and_so_do_repeats_and_a_restart(model, saved, tmp_path):
    (stock := tmp_path / "sold-out").write_text("4\n")
    options = {"exclude": IdSource.of(stock, "exclude")}
    expected = model
    with serving_here(saved, **options) as client:
        frozen = answers(client, model.filtered(exclude=["4"]))
        for _, part in EVENTS.groupby(EVENTS["time"].dt.floor("5min")):
            expected = expected.with_events(part)
            client.send(*as_json(part))
            rows = answers(client, expected.filtered(exclude=["4"]))
        assert rows != frozen
        assert "new1" in {row["item"] for row in rows}
        position = client.state.current.position
        client.send(*as_json(EVENTS))
        until(lambda: client.state.current.position > position)
        assert client.recommend(QUERIES)["rows"] == rows
        stock.write_text("5\nnew1\n")
        answers(client, expected.filtered(exclude=["5", "new1"]))
    with serving_here(saved) as restarted:
        assert restarted.recommend(QUERIES)["rows"] == rows_of(model.with_events(EVENTS), QUERIES)


@pytest.mark.filterwarnings("ignore::gpan.core.errors.UnknownIdWarning")
def test_when_events_stop_it_ranks_as_before_them_until_the_next(model, saved, monkeypatch):
    live = model.with_events(EVENTS)
    with serving_here(saved) as client:
        client.send(*as_json(EVENTS))
        rows = answers(client, live)
        with monkeypatch.context() as patch:
            patch.setattr(served_model, "IDLE_SECONDS", 0)
            assert answers(client, live.idle()) != rows
        client.send(*as_json(later := EVENTS[-1:].assign(session="later")))
        answers(client, live.with_events(later))


def test_a_new_champion_reads_on_from_the_end_of_its_log(model, tmp_path, monkeypatch):
    hour, now, given = 3600 * 10**9, time.time_ns(), []
    with closing(open_stream(tmp_path)) as stream, monkeypatch.context() as patch:
        for hours in (4, 1):
            patch.setattr(time, "time_ns", lambda at=now - hours * hour: at)
            stream.append(lines({"session": "s", "item": str(hours), "time": time.time_ns() // 1000}))
    with_events = Recommender.with_events
    monkeypatch.setattr(Recommender, "with_events", lambda *own: given.append(own[1]) or with_events(*own))
    state = ServerState(ServedModel(model, 1, None), ServerSettings("toy", events=str(tmp_path)))
    for hours in (2, 6):  # a promotion, and a rollback
        trained_on = {"until": pd.Timestamp(now - hours * hour, tz="UTC").isoformat()}
        state.change_model(ServedModel(Recommender(model.model, model.vocabularies, trained_on), 2, None))
        with closing(state.open_stream()) as stream:
            state.refresh_events(stream)
    assert [events["item"].tolist() for events in given] == [["1"], ["4", "1"]]


def test_odd_events_hold_up_no_others(model, saved, capsys):
    odd = [{"time": 0}, {"time": 5}, {"item": "null"}, {"item": "\0\n"}, {"item": 1e300}, {"user": "guest"}]
    with serving_here(saved) as client:
        client.send(
            *({"session": "odd", "item": "3"} | fields for fields in odd), {"session": "s", "item": 7}
        )
        until(lambda: client.state.current.position)
        assert "unknown" not in client.recommend([{"session": "s"}])
        assert len(stored(client.state.open_stream().address)) == len(odd) + 1
        for query in ({"sesion": "s"}, {"user": ["u"]}, {}):
            assert client.post(json={"queries": [query]}).status_code == 400
    assert "could not be counted" not in capsys.readouterr().err
