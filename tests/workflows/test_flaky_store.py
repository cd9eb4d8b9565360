"""A real MLflow server behind a proxy that answers some requests with an error."""

import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
import requests

import gpan
from tests.commands import BIN, background, free_port, listens, until
from tests.logs import days


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("server"), free_port()

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if status := server.error_for(self.command, self.path):
                return self.send_error(status)
            kind = {"Content-Type": self.headers.get("Content-Type")}
            reply = requests.request(
                self.command, f"http://127.0.0.1:{port}{self.path}", data=body, headers=kind
            )
            self.send_response(reply.status_code)
            self.send_header("Content-Length", str(len(reply.content)))
            self.end_headers()
            self.wfile.write(reply.content)

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = relay

        def log_message(self, *_): ...

    command = [BIN / "mlflow", "server", "--workers=1", f"--port={port}", f"--artifacts-destination={folder}"]
    command += [f"--backend-store-uri=sqlite:///{folder}/mlflow.db"]
    quiet = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with (
        background(command, folder / "log", env=quiet, cwd=folder),
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
    ):
        until(lambda: listens(port))
        Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def retrain(proxy, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{proxy.server_port}")

    def run(name, count):
        days(count).to_csv(tmp_path / "log.csv", index=False)
        return cli.run("retrain", name, "--model=itemknn", "--data", tmp_path / "log.csv")

    return run


def test_every_read_may_fail_once(proxy, retrain):
    failed = set()

    def once(method, path):
        if method == "GET" and "server-info" not in path and path not in failed:
            failed.add(path)
            return 503

    proxy.error_for = once
    for night in (1, 2):
        failed.clear()
        status, out, err = retrain("flaky", night)
        assert (status, f"promoted version {night}" in out) == (0, True), err
    assert any("weights-" in path for path in failed)
    proxy.error_for = lambda *_: None
    assert len(gpan.load("models:/flaky@champion").recommend([["3"]])) == 20


@pytest.mark.parametrize("status", [403, 413])
def test_an_upload_that_is_refused_is_not_tried_again(proxy, retrain, status):
    refused = []

    def refuse(method, path):
        if method == "PUT" and "weights-" in path:
            refused.append(path)
            return status

    proxy.error_for = refuse
    code, _, err = retrain(f"refused{status}", 1)
    assert (code, len(refused), str(status) in err) == (1, 1, True), err
