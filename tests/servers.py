"""A running `gpan serve`, and versions in the registry for it to follow."""

import os
import threading
from contextlib import closing, contextmanager, suppress

import psutil
import pytest
import requests
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from gpan.serving.server.ab_test import running_test
from gpan.serving.server.app import create_app
from gpan.serving.server.settings import ServerSettings
from gpan.serving.server.state import running_state
from gpan.tracking.connection import open_client
from gpan.tracking.models import log_model
from gpan.tracking.registry import Registry
from gpan.tracking.store import TrackingStore
from tests.commands import BIN, background, free_port, until


class Client:
    def __init__(self, port, **headers):
        self.port, self.url, self.headers = port, f"http://127.0.0.1:{port}", headers

    def get(self, path):
        return requests.get(self.url + path, headers=self.headers, timeout=60)

    def post(self, path="/recommend", **options):
        return requests.post(self.url + path, headers=self.headers, timeout=60, **options)

    def recommend(self, queries, **keywords):
        reply = self.post(json={"queries": queries, **keywords})
        assert reply.status_code == 200, reply.text
        return reply.json()

    def send(self, *events):
        reply = self.post("/events", json={"events": events})
        assert reply.status_code == 200, reply.text
        return reply.json()

    def health(self):
        with suppress(requests.ConnectionError, requests.Timeout):
            return self.get("/health").json()

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@contextmanager
def serving(log, *arguments, **variables):
    """`gpan serve` in a process of its own, once it answers."""
    client = Client(free_port())
    command = [BIN / "gpan", "serve", *arguments, f"--port={client.port}"]
    with background(command, log, env=os.environ | variables) as client.process:
        until(lambda: client.health() or client.process.poll() is not None)
        assert client.process.poll() is None, log.read_text()
        yield client


@contextmanager
def serving_here(ref, **options):
    """As `gpan serve` with one worker, on a thread of this process."""
    settings, client = ServerSettings(str(ref), **options), Client(free_port())
    with running_state(settings) as client.state, running_test(client.state, settings) as test:
        app = create_app(client.state, test)
        server = uvicorn.Server(uvicorn.Config(app, port=client.port, log_config=None))
        (thread := threading.Thread(target=server.run)).start()
        try:
            until(lambda: server.started)
            yield client
        finally:
            server.should_exit = True
            thread.join()


def workers_of(server):
    children = psutil.Process(server.process.pid).children()
    return [
        c for c in children if c.status() != psutil.STATUS_ZOMBIE and "spawn_main" in " ".join(c.cmdline())
    ]


def register(name, recommender):
    """Register a model as a retraining does, without promoting it. Returns the version."""
    with closing(TrackingStore()) as store:
        address, _ = log_model(store.start(name, "train", {}), recommender)
        return Registry(store, name).register(address, {})


def set_champion(name, version):
    """Move the alias as MLflow's UI does. `gpan promote` would refuse a damaged version."""
    open_client().set_registered_model_alias(name, "champion", str(version))


def rows_of(recommender, queries, **keywords):
    """What `recommend` gives, to compare with an answer's rows. Scores differ a little with the batch."""
    frame = recommender.recommend(queries, **keywords)
    return [row | {"score": pytest.approx(row["score"], abs=1e-4)} for row in frame.to_dict("records")]
