import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from gpan.catalog.benchmarks import Pinned
from gpan.core.errors import InputError

BODY = b"made-up benchmark\n" * 100


class Source(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked += 1
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(BODY)))
        self.end_headers()
        self.wfile.write(self.server.body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("GPAN_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Source) as server:
        server.asked, server.status, server.body = 0, 200, BODY
        checksums = {"a.txt": hashlib.sha256(BODY).hexdigest()}
        server.pinned = Pinned("tiny", f"http://127.0.0.1:{server.server_port}/tiny", checksums)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_downloaded_once(server, tmp_path):
    assert server.pinned.fetch() == server.pinned.fetch() == tmp_path / "home" / "data" / "tiny"
    assert (server.pinned.fetch() / "a.txt").read_bytes() == BODY
    assert server.asked == 1


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [(200, BODY.upper(), "wrong SHA-256"), (200, BODY[:50], "cut off"), (404, BODY, "Cannot download.*404")],
    ids=["changed", "cut off", "gone"],
)
def test_a_bad_reply_leaves_nothing_behind(server, tmp_path, status, body, message):
    server.status, server.body = status, body
    with pytest.raises(InputError, match=message):
        server.pinned.fetch()
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
    server.status, server.body = 200, BODY
    assert (server.pinned.fetch() / "a.txt").read_bytes() == BODY


def test_the_data_folder_is_checked_and_never_downloaded_to(server, tmp_path, monkeypatch):
    monkeypatch.setenv("GPAN_DATA_DIR", str(tmp_path))
    (tmp_path / "tiny").mkdir()
    with pytest.raises(InputError, match="is missing"):
        server.pinned.fetch()
    (tmp_path / "tiny" / "a.txt").write_bytes(BODY[:-1])
    with pytest.raises(InputError, match="wrong SHA-256"):
        server.pinned.fetch()
    (tmp_path / "tiny" / "a.txt").write_bytes(BODY)
    assert (server.pinned.fetch(), server.asked) == (tmp_path / "tiny", 0)
