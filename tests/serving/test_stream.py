"""The stream in a folder, and `POST /events`."""

import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pandas as pd
import pytest

import gpan
from gpan.core.errors import InputError
from gpan.core.files import home
from gpan.ingest.events import read_events
from gpan.serving.server.settings import MAX_EVENTS, TOKEN_VARIABLE, ServerSettings
from gpan.stream import DATABASE, open_stream
from tests.commands import free_port, until
from tests.servers import Client, serving_here
from tests.streams import CONTRACT, lines, stored
from tests.toys import recommender, small

VIEW = {"session": "s", "item": "3"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    recommender(small()).save(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture(scope="module")
def server(saved):
    with serving_here(saved) as client:
        client.folder = home() / "events" / ServerSettings(str(saved)).name
        assert not client.folder.exists()
        yield client


@pytest.fixture
def client(server):
    shutil.rmtree(server.folder, ignore_errors=True)  # a running server starts a new stream
    return server


@pytest.mark.parametrize("check", CONTRACT)
def test_a_folder_keeps_the_contract(check, tmp_path):
    check(str(tmp_path / "stream"))


def test_no_byte_of_an_erased_user_stays_on_the_disk(tmp_path):
    rng = random.Random(0)
    with closing(open_stream(tmp_path)) as stream, closing(open_stream(tmp_path)) as worker:
        for _ in range(150):
            users = rng.choices(["erase-me", "other", "me-too"], k=rng.choice([1, 1, 3, 10, 200]))
            worker.append(lines(*({"user": user, "item": "1"} for user in users)))
        others = (stored(tmp_path)["user"] == "other").sum()
        for user in ("me-too", "erase-me"):
            stream.erase([user])
            assert not [path for path in tmp_path.iterdir() if user.encode() in path.read_bytes()]
    assert stored(tmp_path)["user"].tolist() == ["other"] * others
    assert not (tmp_path / DATABASE).stat().st_mode & 0o007


def test_where_there_are_no_users_an_erased_id_is_a_sessions(tmp_path):
    with closing(open_stream(tmp_path)) as stream:
        stream.append(lines(VIEW, {"session": "t", "item": "4"}))
        assert stream.erase(["s"]) == (1, {"s"})
    assert stored(tmp_path)["session"].tolist() == ["t"]


def test_an_export_beside_the_stream_is_part_of_the_log(tmp_path):
    (tmp_path / "history.csv").write_text("session_id,item_id,timestamp\nold,1,2023-01-01T10:00:00Z\n")
    with closing(open_stream(tmp_path)) as stream:
        stream.append(lines(VIEW))
        assert set(read_events(tmp_path, "sessions").columns["session"].values.to_pylist()) == {"old", "s"}


def test_each_model_name_has_its_own_folder(saved, monkeypatch):
    monkeypatch.chdir(saved.parent)
    refs = "models:/shop@champion", "models:/shop/3", "models:/news@champion", saved.name, f"{saved}/"
    folders = [ServerSettings(ref).stream().address for ref in refs]
    assert folders[:3] == [str(home() / "events" / name) for name in ("shop", "shop", "news")]
    assert folders[3] == folders[4] not in folders[:3]


def test_events_are_stored_in_their_order_with_ids_as_text_and_times_in_utc(client):
    times = ["2024-05-01T12:00:00+02:00", "2024-05-01 10:00:00", 1714557600, 1714557600_000, 1714557600.0]
    started = pd.Timestamp.now("UTC")
    assert client.send(*({"user": 7.0, "item": " 007 ", "time": own} for own in times))["accepted"] == 5
    client.send(*({"session": "s", "user": None, "item": number, "type": ""} for number in range(50)))
    client.send(VIEW)
    assert client.send() == {"accepted": 0, "clamped": 0}
    events = stored(client.folder)
    dated, stamped = events[:5], events[5:]
    assert set(zip(dated["user"], dated["item"], dated["time"], strict=True)) == {
        ("7", "007", pd.Timestamp("2024-05-01T10:00:00Z"))
    }
    assert stamped["item"].tolist() == [*map(str, range(50)), "3"]
    assert stamped["time"].is_monotonic_increasing and stamped["time"].is_unique
    assert started <= stamped["time"].min() <= pd.Timestamp.now("UTC")
    assert stamped[["user", "type", "id"]].isna().all(axis=None)


def test_a_future_date_is_clamped_and_still_counts_once(client):
    future = [VIEW | {"item": item, "time": "2999-01-01T00:00:00Z"} for item in "12"]
    assert [client.send(*future, VIEW | {"time": time.time()})["clamped"] for _ in range(2)] == [2, 2]
    with closing(open_stream(client.folder)) as stream:
        log = stream.log()
    assert log["item"].tolist() == ["1", "2", "3", "3"]
    assert log["time"].max() <= pd.Timestamp.now("UTC")


def test_requests_at_once_are_each_stored_once(client):
    before = client.metric("gpan_events_total")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: client.send(VIEW | {"id": number}), range(80)))
    assert sorted(stored(client.folder)["id"].astype(int)) == list(range(80))
    assert client.metric("gpan_events_total") == before + 80


@pytest.mark.parametrize(
    ("event", "message"),
    [
        ({"session": "s"}, "events[1].item: Field required"),
        ({"item": "3", "user": " "}, "events[1] needs an item, and a session or a user"),
        (VIEW | {"item": ""}, "events[1] needs an item"),
        (VIEW | {"item": True}, "events[1].item: An id is text or a number"),
        (VIEW | {"item": "x" * 257}, "events[1].item is over 256 characters"),
        (VIEW | {"tyep": "view"}, "Did you mean 'type'"),
        (VIEW | {"time": "yesterday"}, "events[1].time: "),
        (VIEW | {"time": "0001-01-01T00:00:00+05:00"}, "before 1970"),
        (VIEW | {"time": 1e30}, "events[1].time: "),
        ("3", "events[1]: "),
    ],
)
def test_one_bad_event_refuses_its_request_and_is_named(client, event, message):
    reply = client.post("/events", json={"events": [VIEW, event]})
    assert (reply.status_code, message in reply.json()["detail"]) == (400, True), reply.text
    assert stored(client.folder).empty


def test_the_limits_on_size(client):
    assert client.post("/events", json={"events": [VIEW] * (MAX_EVENTS + 1)}).status_code == 400
    assert client.post("/events", data=b" " * (2**20 + 1)).status_code == 413
    assert "$defs" not in client.get("/openapi.json").text
    assert client.get("/ab-test").status_code == 404


def test_only_the_servers_own_page_or_the_token_may_post(client, saved, tmp_path, monkeypatch):
    def status(port, **headers):
        return Client(port, **headers).post("/events", json={"events": [VIEW]}).status_code

    origins = "https://shop.example", "null", "http://127.0.0.1:1"
    assert [status(client.port, Origin=origin) for origin in origins] == [403] * 3
    assert status(client.port, Host="shop.example", Origin="http://shop.example") == 403
    assert stored(client.folder).empty
    assert status(client.port, Origin=client.url) == 200
    monkeypatch.setenv(TOKEN_VARIABLE, "secret")
    with serving_here(saved, events=str(tmp_path)) as locked:
        assert [status(locked.port), status(locked.port, Authorization="Bearer secret")] == [401, 200]
        assert locked.get("/ab-test").status_code == 401


def test_while_the_stream_is_down_events_get_503_and_recommendations_go_on(client):
    client.folder.parent.mkdir(exist_ok=True)
    client.folder.write_text("in the way")
    reply = client.post("/events", json={"events": [VIEW]})
    assert (reply.status_code, reply.headers["Retry-After"]) == (503, "1")
    assert client.recommend([["3"]])["rows"]
    assert "events" in client.health()["problems"]
    client.folder.unlink()
    client.send(VIEW)
    until(lambda: client.health()["status"] == "ok")
    assert len(stored(client.folder)) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"events": "kafka://user:secret@localhost/topic"}, "a local folder or a redis:// URL"),
        ({"events": "redis://:secret@127.0.0.1?db=2"}, "redis://HOST:PORT/DB"),
        ({"events": "redis://:secret@127.0.0.1/shop"}, "redis://HOST:PORT/DB"),
        ({"events": "redis://:1#secret@127.0.0.1/0"}, "redis://HOST:PORT/DB"),
        ({"events": ""}, "a local folder or a redis:// URL"),
        ({"events": __file__}, "Cannot save events"),
        ({"share": 0.5}, "Add --challenger"),
        ({"challenger": "model", "share": 10}, "above 0 and below 1"),
        ({"challenger": "missing"}, "No model at 'missing'"),
    ],
)
def test_bad_options_are_refused_at_the_start(saved, options, message):
    with pytest.raises(InputError, match=message) as raised:
        gpan.serve(saved, port=free_port(), **options)
    assert "secret" not in str(raised.value)
