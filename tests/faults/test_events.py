"""Live events on Valkey, with the settings of the Kubernetes manifest."""

import itertools
import secrets
import signal
import threading
from contextlib import ExitStack, closing, contextmanager, suppress

import pytest
import requests

import gpan
from gpan.core.files import home
from gpan.serving.server.ab_test import ARMS
from gpan.stream import PASSWORD_VARIABLE, StreamError, open_stream
from tests.commands import free_port, until
from tests.faults.services import valkey
from tests.servers import register, rows_of, serving, workers_of
from tests.streams import CONTRACT, stored
from tests.toys import recommender, small, walks

pytestmark = pytest.mark.faults
PASSWORD = secrets.token_hex()


@pytest.mark.parametrize("check", CONTRACT)
def test_valkey_keeps_the_contract(check, tmp_path):
    with valkey(tmp_path, free_port(), PASSWORD) as server:
        check(server.url)
        with closing(open_stream(server.url.replace(PASSWORD, "misspelt"))) as stream:
            with pytest.raises(StreamError, match="password") as raised:
                stream.append(b"{}\n")
            assert "misspelt" not in str(raised.value)


class Shop:
    """Sends sessions to the servers in turn, again after any failure, and every fifth twice anyway."""

    def __init__(self, servers):
        self.servers, self.stop = itertools.cycle(servers), threading.Event()
        self.accepted, self.statuses = [], set()

    @contextmanager
    def running(self):
        (sender := threading.Thread(target=self.send)).start()
        try:
            yield self
        finally:
            self.stop.set()
            sender.join()

    def send(self):
        for number, items in enumerate(walks(10_000, seed=2)):
            events = [
                {"session": f"s{number}", "item": item, "id": f"{number}-{place}"}
                for place, item in enumerate([*items, f"new{number % 5}"])
            ]
            for _ in range(1 + (number % 5 == 0)):
                while not self.is_accepted(events):
                    if self.stop.wait(0.1):
                        return
            self.accepted += events
            if self.stop.wait(0.1):
                return

    def is_accepted(self, events):
        with suppress(requests.RequestException):
            self.statuses.add(
                status := next(self.servers).post("/events", json={"events": events}).status_code
            )
            return status == 200
        return False

    def goes_on(self):
        before = len(self.accepted)
        until(lambda: len(self.accepted) > before + 50)


def test_a_killed_worker_a_swap_and_outages_lose_no_accepted_event_and_double_none(folder):
    models = {version: recommender(small(seed=version)) for version in (1, 2)}
    for model in models.values():
        register("shop", model)
    gpan.promote("shop", 1)
    port, logs = free_port(), [folder / "first.log", folder / "second.log"]
    with ExitStack() as stack:
        store = stack.enter_context(valkey(folder, port, PASSWORD))
        arguments = "models:/shop@champion", f"--events={store.url}"
        servers = [
            stack.enter_context(serving(log, *arguments, f"--workers={workers}"))
            for log, workers in zip(logs, (2, 1), strict=True)
        ]
        with Shop(servers).running() as shop:
            shop.goes_on()
            workers_of(servers[0])[0].kill()
            shop.goes_on()
            gpan.promote("shop", 2)
            until(lambda: all(server.health()["version"] == 2 for server in servers))
            shop.goes_on()

            for outage in (signal.SIGSTOP, signal.SIGKILL):
                shop.statuses.clear()
                store.send_signal(outage)
                until(lambda: 503 in shop.statuses and "stream" in servers[1].health()["problems"])
                assert all(server.recommend([["3"]])["rows"] for server in servers)
                store.send_signal(signal.SIGCONT)
                if outage == signal.SIGKILL:
                    store = stack.enter_context(valkey(folder, port, PASSWORD))
                shop.goes_on()
                assert shop.statuses == {200, 503}

        events = stored(store.url)
        once = events.drop_duplicates("id")
        assert len(events) > len(once)
        assert once["id"].tolist() == [event["id"] for event in shop.accepted]
        assert gpan.data(store.url).rows == len(once)

        queries = [{"session": session} for session in once["session"].unique()]
        expected = {"version": 2, "rows": rows_of(models[2].with_events(once), queries, k=5)}
        assert any(row["item"].startswith("new") for row in expected["rows"])
        until(lambda: all(servers[0].recommend(queries, k=5) == expected for _ in range(10)))
        assert servers[1].recommend(queries, k=5) == expected
    assert not [log for log in logs if "Traceback" in log.read_text() or PASSWORD in log.read_text()]


def test_a_password_from_the_environment_serves_reads_erases_and_prunes(folder, tmp_path, monkeypatch, cli):
    register("guarded", recommender(small()))
    with valkey(tmp_path, free_port(), PASSWORD) as store:
        url, log = store.url.replace(f":{PASSWORD}@", ""), folder / "guarded.log"
        monkeypatch.setenv(PASSWORD_VARIABLE, PASSWORD)
        with serving(log, "models:/guarded/1", f"--events={url}", "--workers=2") as server:
            for number, items in enumerate(walks(100)):
                server.send(*({"session": number, "user": f"u{number}", "item": item} for item in items))
            assert not [worker for worker in workers_of(server) if PASSWORD in " ".join(worker.cmdline())]
        assert PASSWORD not in log.read_text() + cli.text("data", store.url)
        rows = gpan.data(url).rows
        erased = gpan.forget("guarded", "u0").events
        assert erased > 0
        assert gpan.prune("guarded", 1, events_older_than="1ms").events == rows - erased
    files = [path for path in home().rglob("*") if path.is_file()]
    assert not [path for path in files if PASSWORD.encode() in path.read_bytes()]


def test_workers_of_an_ab_test_all_report_the_whole(folder):
    for name in ARMS:
        recommender(small()).save(folder / name)
    options = f"--challenger={folder / 'challenger'}", "--share=0.5", "--workers=2"
    with serving(folder / "test.log", folder / "champion", *options) as server:
        for number, items in enumerate(walks(100)):
            (row,) = server.recommend([{"session": number, "items": items}], k=1)["rows"]
            server.send({"session": number, "item": row["item"], "type": "click"})
        for _ in range(10):
            report = server.get("/ab-test").json()
            assert sum(report[arm]["events"]["click"] for arm in ARMS) == 100
            assert report["events_a_visitor"]["click"]["winner"] is None
        until(lambda: all(server.metric("gpan_test_lists_total") == 100 for _ in range(10)))
        assert server.metric("gpan_events_total") == 100
