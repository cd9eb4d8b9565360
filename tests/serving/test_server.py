"""The HTTP server's routes, limits and guards, on a real uvicorn."""

import json
import resource
import shutil
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPResponse

import pytest
import uvicorn

import gpan
from gpan.catalog import names
from gpan.catalog.models import configure, model_class
from gpan.recommender.stock import IdSource
from gpan.serving.server import connections, scoring
from gpan.serving.server.app import create_app
from gpan.serving.server.served_model import ServedModel, warmed
from gpan.serving.server.settings import MAX_BODY_BYTES, TOKEN_VARIABLE, ServerSettings
from gpan.serving.server.state import ServerState
from tests.commands import background, free_port, listens, until
from tests.items.shop import with_table
from tests.servers import Client, rows_of, serving, workers_of
from tests.stored import FORMAT_2
from tests.toys import recommender, small, walks

CONNECTIONS = 100


@contextmanager
def application(model, **stock):
    """The application on a thread of this process, so that a test can hold up its model."""
    settings = ServerSettings("toy", *(IdSource.of(stock.get(name), name) for name in ("allow", "exclude")))
    client = Client(free_port())
    client.state = ServerState(ServedModel(warmed(model), 7, None), settings)
    options = {"http": connections.TimedProtocol, "limit_concurrency": CONNECTIONS, "log_config": None}
    server = uvicorn.Server(uvicorn.Config(create_app(client.state), port=client.port, **options))
    (thread := threading.Thread(target=server.run)).start()
    try:
        until(lambda: server.started)
        yield client
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def held(client):
    """Holds up every call of the model during the block. Yields the queries of each call so far."""
    model, calls, go_on = client.state.current.recommender, [], threading.Event()
    recommend = model.recommend_rows

    def waiting(queries, **keywords):
        calls.append(queries)
        go_on.wait()
        return recommend(queries, **keywords)

    model.recommend_rows = waiting
    try:
        yield calls
    finally:
        go_on.set()


@contextmanager
def request_in_flight(port):
    """A request whose body the server is waiting for. Yields a function from its queries to the answer."""
    with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
        head = "POST /recommend HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n"
        connection.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
        assert b"100 Continue" in connection.recv(100)

        def finish(queries):
            connection.sendall(json.dumps({"queries": queries}).ljust(100).encode())
            return json.loads(connection.makefile("rb").read().partition(b"\r\n\r\n")[2])

        yield finish


@pytest.fixture(scope="module")
def model():
    return recommender(small())


@pytest.fixture(scope="module")
def client(model):
    with application(model) as client:
        yield client


@pytest.fixture
def accepted(monkeypatch):
    """The requests that have reached the batcher."""
    requests, submit = [], scoring.Batcher.submit
    monkeypatch.setattr(scoring.Batcher, "submit", lambda *given: requests.append(given) or submit(*given))
    return requests


@pytest.mark.parametrize("task", names.TASKS)
def test_every_task_answers_as_recommend_does(task):
    task = model_class(names.MAIN_MODEL[task]).task
    model = recommender(configure(task.baselines[-1], {"task": task.name}), task.demo())
    queries = task.example_queries(model.vocabularies, 3)
    best = model.recommend(queries)["item"].tolist()
    with application(model) as client:
        for keywords in ({}, {"k": 3, "exclude_seen": True}, {"allow": best[:5], "exclude": best[:1]}):
            expected = {"version": 7, "rows": rows_of(model, queries, **keywords)}
            assert client.recommend(queries, **keywords) == expected
        assert client.recommend([])["rows"] == client.recommend(queries, allow=[])["rows"] == []


def test_numbers_are_ids_in_every_field(client, model):
    expected = rows_of(model, [["3", "4"]], allow=["5", "6", "7"], exclude=["5"])
    assert len(expected) == 2
    assert client.recommend([[3, 4.0]], allow=[5, 6.0, "7"], exclude=[5.0])["rows"] == expected


def test_ratings_are_predicted_and_only_by_a_rating_model(client):
    model = gpan.load(FORMAT_2 / "mf")
    users, item = [model.vocabularies["users"].ids[0], "7654321"], model.vocabularies["items"].ids[0]
    body = {"users": [users[0], 7654321], "items": [item, item]}
    with application(model) as ratings:
        rows = ratings.post("/predict", json=body).json()["rows"]
        assert "one item for each" in ratings.post("/predict", json=body | {"items": []}).json()["detail"]
    assert [row.pop("rating") for row in rows] == pytest.approx(model.predict(users, [item, item]))
    assert rows == [{"user": user, "item": item, "fallback": user == "7654321"} for user in users]
    assert "predicts no ratings" in client.post("/predict", json=body).json()["detail"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('{"queries": [["3"]], "exlude": ["4"]}', "Unknown field 'exlude'. Did you mean 'exclude'?"),
        ('{"query": [["3"]]}', "Did you mean 'queries'?"),
        ("{}", "queries: Field required"),
        ('{"queries": [["3"]], "k": 1001}', "k: Input should be less than or equal to 1000"),
        ('{"queries": [["3"]], "k": 0}', "k: Input should be greater"),
        ('{"queries": [["3"]], "k": true}', "k: Input should be a valid integer"),
        ('{"queries": [["3"]], "exclude": "34"}', "exclude: Input should be a valid array"),
        ('{"queries": [["3"]], "allow": ["4", null]}', "allow[1]: An id is text or a number"),
        ('{"queries": [["3"], [true]]}', "queries[1]: A query is"),
        ('{"queries": [[NaN]]}', "queries[0]: A query is"),
        ('{"queries": ["3", "4"]}', "must be a list, not str"),
        ('{"queries": [["\\ud800"]]}', "Invalid JSON"),
        ("[" * 5000, "Invalid JSON"),
        ("", "Invalid JSON"),
        (json.dumps({"queries": [[]] * 1001}), "at most 1000 items"),
        (json.dumps({"queries": [[]] * 101, "k": 1000}), "queries times k must be at most 100,000"),
    ],
    ids=lambda text: text[:40],
)
def test_a_bad_request_gets_400_and_the_cause(client, body, cause):
    reply = client.post(data=body)
    assert (reply.status_code, cause in reply.json()["detail"]) == (400, True), reply.text


def test_a_body_over_the_limit_gets_413_whether_or_not_it_states_its_length(client):
    body = b'{"queries": [["3"]]}'.ljust(MAX_BODY_BYTES)
    assert client.post(data=body).status_code == 200
    for data in (body + b" ", iter([body, b" "])):
        reply = client.post(data=data)
        assert (reply.status_code, "1,048,576 bytes" in reply.json()["detail"]) == (413, True)


def test_waiting_requests_are_scored_together_and_each_gets_its_own_answer(model, accepted):
    sessions = walks(40)
    bodies = [{"queries": sessions[n : n + n % 3], "k": 3 + n % 2} for n in range(20)]
    bodies += [{"queries": [["nope"], [], ["3", "new"]], "k": 3}, {"queries": [["3"]], "allow": []}]
    with application(model) as client, ThreadPoolExecutor(30) as pool:
        with held(client) as calls:
            pool.submit(client.recommend, [["3"]])
            until(lambda: calls)
            replies = [pool.submit(client.post, json=body) for body in bodies]
            until(lambda: len(accepted) == 1 + len(bodies))
        answers = [reply.result().json()["rows"] for reply in replies]
        assert len(calls) == 1 + 3
        assert client.metric("gpan_queries_total") == 1 + sum(len(body["queries"]) for body in bodies)
        assert client.metric("gpan_fallback_queries_total") == 2
    assert answers == [rows_of(model, **body) for body in bodies]


def test_a_bad_request_does_not_fail_its_batch(model, accepted):
    with application(model) as client, ThreadPoolExecutor(4) as pool:
        with held(client) as calls:
            pool.submit(client.recommend, [["3"]])
            until(lambda: calls)
            replies = [pool.submit(client.post, json={"queries": [q]}) for q in (["4"], "5", ["6"])]
            until(lambda: len(accepted) == 4)
        assert [reply.result().status_code for reply in replies] == [200, 400, 200]
    assert len(calls[1]) == 3


@pytest.mark.parametrize(
    "limit", [("MAX_PENDING_REQUESTS", 1), ("MAX_PENDING_QUERIES", 2), ("MAX_DELAY_SECONDS", 0)]
)
def test_overload_gets_503_while_the_model_is_busy_and_health_still_answers(model, monkeypatch, limit):
    monkeypatch.setattr(scoring, *limit)
    with application(model) as client, ThreadPoolExecutor(1) as pool:
        with held(client) as calls:
            first = pool.submit(client.recommend, [["3"], ["4"]])
            until(lambda: calls)
            reply = client.post(json={"queries": [["3"]]})
            assert (reply.status_code, reply.headers["Retry-After"]) == (503, "1")
            assert client.health()["status"] == "ok"
        assert first.result() == client.recommend([["3"], ["4"]])
        counts = [client.metric("gpan_requests_total", status=status) for status in ("200", "503")]
        assert counts == [client.metric("gpan_request_duration_seconds_count"), 1] == [2, 1]


def test_a_failure_in_the_model_gets_500_without_its_details(model, monkeypatch, capsys):
    with application(model) as client:
        with monkeypatch.context() as patch:
            patch.setattr(scoring, "Answer", lambda *_, **__: 1 / 0)
            reply = client.post(json={"queries": [["3"]]})
        assert (reply.status_code, "ZeroDivision" in reply.text) == (500, False)
        assert client.recommend([["3"]])["rows"]
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_a_token_guards_all_but_the_status_and_the_description(model, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, "s3cret\n")
    with application(model) as client:
        for header in ("", "Bearer", "Bearer s3cre", "Basic s3cret", "Bearer é"):
            client.headers = {"Authorization": header}
            statuses = [client.post(path, json={}).status_code for path in ("/recommend", "/predict")]
            assert [*statuses, client.get("/metrics").status_code] == [401] * 3
            assert client.health() == {"status": "ok"}
        assert "token" in client.get("/openapi.json").json()["components"]["securitySchemes"]
        client.headers = {"Authorization": "Bearer s3cret", "Host": "shop.example"}
        assert client.recommend([["3"]])["version"] == client.health()["version"] == 7
        assert client.metric("gpan_requests_total", status="401") == 10


def test_without_a_token_only_a_local_host_name_is_answered(client):
    hosts = ("localhost:80", "[::1]:80", "shop.example", "127.0.0.1.example")
    statuses = [Client(client.port, Host=host).post(json={"queries": []}).status_code for host in hosts]
    assert statuses == [200, 200, 403, 403]


def test_the_openapi_page_describes_the_requests_and_loads_nothing_from_elsewhere(client):
    route = client.get("/openapi.json").json()["paths"]["/recommend"]["post"]
    schema = route["requestBody"]["content"]["application/json"]["schema"]
    assert (schema["properties"]["k"]["maximum"], schema["additionalProperties"]) == (1000, False)
    assert "$ref" not in json.dumps(schema)
    page = client.get("/docs").text
    assert "://" not in page
    assert client.get(page.split('<script src="')[1].split('"')[0]).ok


def test_the_stock_list_applies_as_well_as_a_requests_own_filters(model):
    stock, queries = [*map(str, range(0, 300, 2)), "new"], [["3", "4", "new", "other"], ["10"]]
    with application(model, allow=stock, exclude=[4]) as client:
        expected = rows_of(model, queries, allow=stock, exclude=["4"])
        assert client.recommend(queries)["rows"] == expected
        assert "new" in [row["item"] for row in expected]
        narrowed = client.recommend(queries, allow=["4", "5", "6", "8", "other"], exclude=["8"])["rows"]
        assert [row["item"] for row in narrowed] == ["6", "6"]
        assert client.health()["stock"] == {"allow": 151, "exclude": 1}


def test_a_server_that_cannot_start_says_why(cli, tmp_path, monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    folder, port = FORMAT_2 / "pop", f"--port={free_port()}"
    assert TOKEN_VARIABLE in cli.refusal("serve", tmp_path, "--host=0.0.0.0", port)
    assert "not a saved model" in cli.refusal("serve", tmp_path, port)
    assert "Cannot look up models:/nothing@champion" in cli.refusal("serve", "models:/nothing@champion", port)
    assert "No such file" in cli.refusal("serve", folder, f"--exclude=@{tmp_path}/none", port)
    assert "write @sold-out.txt" in cli.refusal("serve", folder, "--exclude=sold-out.txt", port)
    assert "--workers must be" in cli.refusal("serve", folder, "--workers=0", port)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in cli.refusal("serve", folder, f"--port={taken.getsockname()[1]}")
    with pytest.raises(gpan.InputError, match="Path or '@FILE'"):
        gpan.serve(folder, exclude="sold-out.txt")


def test_python_serves_a_folder_without_ray_or_mlflow_and_sigterm_finishes_a_request(tmp_path):
    client, folder = Client(free_port()), FORMAT_2 / "gpan"
    script = "import sys; sys.modules.update(ray=None, mlflow=None); import gpan; "
    script += f"gpan.serve(sys.argv[1], port={client.port})"
    with background([sys.executable, "-c", script, folder], tmp_path / "log") as server:
        until(lambda: client.health() or server.poll() is not None)
        with request_in_flight(client.port) as finish:
            server.terminate()
            until(lambda: not listens(client.port))
            answer = finish([["3", "4"]])
        server.wait(30)
    assert answer["rows"] == rows_of(gpan.load(folder), [["3", "4"]])
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_an_answer_names_what_the_model_does_not_know(client):
    answer = client.recommend([["3", "x"], ["x", 9999], ["4"]], allow=["5", "y"], exclude=["z"])
    assert answer["unknown"] == {"queries": ["x", "9999"], "allow": ["y"], "exclude": ["z"]}
    assert client.post("/similar", json={"items": ["3", "x"]}).json()["unknown"] == {"items": ["x"]}
    assert "unknown" not in client.recommend([["3"]], exclude=["4"])


def test_a_user_among_items_and_a_value_that_no_item_has_are_named():
    model = with_table("topn/gat")[0]
    user = model.vocabularies["users"].ids[0]
    queries = [[user, "i4"], user, "nobody"]
    with application(model) as client:
        answer = client.recommend(queries, where={"category": "nothing"})
    assert answer["rows"] == []
    assert answer["unknown"] == {"queries": ["nobody", user], "where": {"category": ["nothing"]}}
    with pytest.warns(UserWarning, match="does not know some ids in queries"):
        assert model.recommend(queries).attrs == {"unknown": {"queries": ["nobody", user]}}


def is_closed(connection):
    with suppress(ConnectionResetError):
        return connection.recv(1) == b""
    return True


@pytest.mark.parametrize(
    "sent", [b"", b"POST /recommend HT", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"]
)
def test_a_connection_that_keeps_the_server_waiting_is_closed(client, monkeypatch, sent):
    monkeypatch.setattr(connections, "HEADER_SECONDS", 0.3)
    with socket.create_connection(("127.0.0.1", client.port), timeout=10) as connection:
        connection.sendall(sent)
        if sent.startswith(b"GET"):  # uvicorn's own timer ends with the next byte after an answer
            reply = HTTPResponse(connection)
            reply.begin()
            reply.read()
            connection.sendall(b"\r\n")
        assert is_closed(connection)


def test_a_slow_answer_is_not_taken_for_a_silent_client(model, monkeypatch):
    monkeypatch.setattr(connections, "HEADER_SECONDS", 0.5)
    with application(model) as client, ThreadPoolExecutor(1) as pool:
        with held(client) as calls:
            reply = pool.submit(client.recommend, [["3"]])
            until(lambda: calls)
            with socket.create_connection(("127.0.0.1", client.port), timeout=10) as silent:
                assert is_closed(silent)
        assert reply.result()["rows"]


def test_silent_connections_make_way_for_a_request(model, monkeypatch):
    monkeypatch.setattr(connections, "HEADER_SECONDS", 600)
    with application(model) as client, ExitStack() as stack:
        address = "127.0.0.1", client.port
        silent = [stack.enter_context(socket.create_connection(address, 10)) for _ in range(CONNECTIONS + 20)]
        assert is_closed(silent[20])
        assert client.health()["status"] == "ok"


def test_the_limit_on_open_files_is_raised():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, before[1]))
        fitting = connections.raise_file_limit()
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    assert files == min(8192, before[1])
    assert fitting == min(4096, files - 256)


def test_workers_are_replaced_without_their_files_and_sigterm_closes_the_port(tmp_path):
    folder = shutil.copytree(FORMAT_2 / "pop", tmp_path / "model")
    expected = rows_of(gpan.load(folder), [["3"]], allow=["4", "5"])
    (stock := tmp_path / "stock").write_text("4\n5\n")
    with serving(tmp_path / "log", folder, "--workers=2", f"--allow=@{stock}") as server:
        stock.unlink()
        shutil.rmtree(folder)
        for worker in workers_of(server):
            worker.kill()
        assert "No such file" in until(server.health)["problems"]["stock"]
        assert server.recommend([["3"]])["rows"] == expected
        with request_in_flight(server.port) as finish:
            server.process.terminate()
            until(lambda: not listens(server.port))
            assert finish([["3"]])["rows"] == expected
        assert server.process.wait(30) == 0
