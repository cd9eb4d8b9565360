"""A server of two workers under steady load, behind which things change and die."""

import http.client
import json
import os
import signal
import threading
import time
from contextlib import ExitStack, contextmanager

import pytest
import requests

import gpan
from gpan.recommender import Recommender
from tests.commands import BIN, background, free_port, listens, until
from tests.servers import register, rows_of, serving, set_champion, workers_of
from tests.toys import new_model, small, toy_log, walks

pytestmark = pytest.mark.faults
REF, ITEMS, CLIENTS, SWAPS = "models:/shop@champion", 20_000, 8, 20
SESSIONS = walks(50, ITEMS)


@contextmanager
def mlflow_server(folder, port):
    store = [
        f"--backend-store-uri=sqlite:///{folder}/mlflow.db",
        f"--artifacts-destination={folder}/artifacts",
    ]
    command = [BIN / "mlflow", "server", *store, f"--port={port}", "--workers=1"]
    variables = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""}
    with background(command, folder / "mlflow.log", env=os.environ | variables, cwd=folder) as server:
        until(lambda: listens(port) or server.poll() is not None)
        assert requests.get(f"http://127.0.0.1:{port}/health", timeout=120).ok
        yield server


def untrained(seed):
    """A model of random weights, which is large enough for a leak of it to show."""
    config = small(seed=seed, model__dim=128, model__blend=False)
    data = toy_log(ITEMS, ITEMS).split(config)
    (model := new_model(config, data)).fit_statistics(data.train)
    return Recommender(model, data.vocabularies, {})


class Load:
    """Clients that check each answer against the model of the version that it names."""

    def __init__(self, port, models):
        self.port, self.stop = port, threading.Event()
        self.expected = {n: [rows_of(m, [s], k=5) for s in SESSIONS] for n, m in models.items()}
        self.versions, self.wrong, self.failed_ports = [], [], []

    @contextmanager
    def running(self):
        clients = [threading.Thread(target=self.client) for _ in range(CLIENTS)]
        for client in clients:
            client.start()
        try:
            yield self
        finally:
            self.stop.set()
            for client in clients:
                client.join()

    def client(self):
        while not self.stop.is_set():
            connection, own_port = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300), None
            try:
                connection.connect()
                own_port = connection.sock.getsockname()[1]
                for number, session in enumerate(SESSIONS):
                    connection.request("POST", "/recommend", json.dumps({"queries": [session], "k": 5}))
                    answer = json.load(connection.getresponse())
                    self.versions.append(version := answer.get("version"))
                    if version not in self.expected or answer["rows"] != self.expected[version][number]:
                        self.wrong.append(answer)
                    if self.stop.wait(0.1):
                        break
            except (OSError, http.client.HTTPException):
                self.failed_ports.append(own_port)
                self.stop.wait(0.1)
            finally:
                connection.close()

    def await_only(self, version):
        """Wait until each client has had a few answers, all of this version."""
        since, enough = len(self.versions), 3 * CLIENTS
        until(lambda: self.versions[since:][-enough:] == [version] * enough)


def client_ports(worker, port):
    return {link.raddr.port for link in worker.net_connections() if link.raddr and link.laddr.port == port}


def test_swaps_an_outage_a_damaged_version_and_a_killed_worker(folder, monkeypatch):
    mlflow_port, log = free_port(), folder / "server.log"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{mlflow_port}")
    models = {version: untrained(version) for version in (1, 2)}
    model_bytes = sum(tensor.nbytes for tensor in models[1].model.state_dict().values())
    with ExitStack() as mlflow:
        mlflow.enter_context(mlflow_server(folder, mlflow_port))
        *_, damaged = [register("shop", model) for model in (*models.values(), models[1])]
        next((folder / "artifacts").glob(f"*/{damaged.run_id}/**/weights-*")).write_bytes(b"damaged")
        gpan.promote("shop", 1)
        with serving(log, REF, "--workers=2") as server, Load(server.port, models).running() as load:
            assert load.expected[1] != load.expected[2]
            until(lambda: all(client_ports(worker, server.port) for worker in workers_of(server)))

            memory, waits = [], []
            for swap in range(SWAPS):
                version = (gpan.rollback("shop") if swap % 2 else gpan.promote("shop", 2)).version
                moved = time.monotonic()
                load.await_only(version)
                waits.append(time.monotonic() - moved)
                memory.append(max(worker.memory_info().rss for worker in workers_of(server)))
            print(f"The slowest swap took {max(waits):.1f} s. MB after each: {[m >> 20 for m in memory]}")
            assert min(memory[-4:]) - max(memory[:4]) < 3 * model_bytes

            set_champion("shop", 3)
            until(lambda: "Version 3" in server.health()["problems"].get("model", ""))
            load.await_only(1)
            set_champion("shop", 2)
            load.await_only(2)
            until(lambda: server.health()["status"] == "ok")

            mlflow.close()
            until(lambda: server.metric("gpan_problem", kind="registry"))
            load.await_only(2)
            assert (load.wrong, load.failed_ports) == ([], [])

            # The worker that replaces it has no MLflow to load from.
            victim = until(lambda: [w for w in workers_of(server) if client_ports(w, server.port)])[0]
            victim.suspend()
            its_clients = client_ports(victim, server.port)
            victim.kill()
            until(
                lambda: (
                    sum(bool(client_ports(w, server.port)) for w in workers_of(server) if w != victim) == 2
                )
            )
            assert load.failed_ports
            assert set(load.failed_ports) <= its_clients
            answered = len(load.versions)
            assert server.metric("gpan_requests_total", status="200") >= answered

            with serving(folder / "second.log", REF) as second:
                assert second.recommend(SESSIONS[:1], k=5) == {"version": 2, "rows": load.expected[2][0]}
                assert list(second.health()["problems"]) == ["registry"]

            process = mlflow.enter_context(mlflow_server(folder, mlflow_port))
            gpan.promote("shop", 1)
            load.await_only(1)
            os.killpg(process.pid, signal.SIGSTOP)  # it accepts connections, and never answers
            until(lambda: "no answer in" in server.health()["problems"].get("registry", ""))
            os.killpg(process.pid, signal.SIGCONT)
            until(lambda: server.health()["status"] == "ok")
            load.stop.set()
            workers = workers_of(server)
        assert (load.wrong, set(load.failed_ports) - its_clients) == ([], set())
        assert (server.process.returncode, [w for w in workers if w.is_running()]) == (0, [])
        print(f"{len(load.versions):,} answers, and {len(load.failed_ports)} requests failed.")
    assert "Traceback" not in log.read_text()
