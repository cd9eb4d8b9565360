import gzip
import re
import threading
import traceback
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO, StringIO

import pandas as pd
import psutil
import pytest

from gpan.core.errors import InputError
from gpan.core.memory import memory_limit
from gpan.ingest import delimited, events, formats
from gpan.ingest.names import Choice
from tests.ingest.frames import read_events

HEAD = "user,item,rating,time\n"
ROW = "u,a,5,1700000000\n"
FRAME = pd.DataFrame({"user": ["u"] * 50, "item": range(50), "rating": 5})


def zipped(content):
    with zipfile.ZipFile(out := BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("inner.csv", content)
    return out.getvalue()


def workbook(**sheets):
    with pd.ExcelWriter(out := BytesIO()) as writer:
        for name, frame in sheets.items():
            frame.to_excel(writer, sheet_name=name, index=False)
    return out.getvalue()


CASES = {
    "is empty": "",
    "log is empty": "\n \n,,\n",
    "has a header but no rows": HEAD + "\n,,,\n",
    "line 5: 'soon' in time is not a time": f"Title\n{HEAD}{ROW}\nu,a,5,soon\n",
    "line 3: '0' in time is not a time": HEAD + ROW + "u,a,5,0\n",
    "line 3: no time in time": HEAD + ROW + "u,a,5,\n",
    "line 3: no item in item": HEAD + ROW + "u, ,5,1700000000\n",
    "line 4: no user in user": HEAD + 'u,"two\nlines",5,1700000000\n,a,5,1700000000\n',
    "line 3: 'good' in rating is not a number": HEAD + ROW + "u,a,good,1700000000\n",
    "line 2: 'inf' in rating is not a number": HEAD + "u,a,inf,1700000000\n",
    "line 2: '1,250' in rating has a comma": HEAD + 'u,a,"1,250",1700000000\n',
    "line 3: the row is cut off": HEAD + ROW + "u,a",
    "line 3: the row is cut off, is no event, or has a separator": HEAD + ROW + "u,a,b,5,1700000000\n" + ROW,
    "line 2: a quote is opened": 'user,rating,item\nu,5,"a\nu,5,b\nu,5,c\n',
    "line 3: a quote is opened": 'user,rating,item\nu,5,a\nu,5,"b\nu,5,c\nu,5,12"\n',
    "line 2: '1.23457E+19' in item is an id that was stored as a decimal": HEAD
    + "u,1.23457E+19,5,1700000000\n",
    "line 2: '1.7E+12' in time was rounded": HEAD + "u,a,5,1.7E+12\n",
    "line 2: the row is cut off": '{"user": 1, "item": 2, "rating": 3}\n{"user": 1, "it',
    "line 2: no item": '{"user": 1, "item": 2, "rating": 3}\n{"user": 1, "rating": 3, "images": []}',
    "line 2: the row is cut off, is no event": '{"user": 1, "item": 2, "rating": 3}\n[1]',
    "no header that says": ROW.replace("5", "x") * 3 + HEAD + ROW,
    "is not text, Parquet": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
    "log/inner.csv, line 3: no item": zipped(HEAD + ROW + "u,,5,1700000000\n"),
    "row 2: '1.2345678901234": workbook(one=FRAME.assign(item=12345678901234567890.0)),
    "several sheets that could be the one to read: may, june": workbook(may=FRAME, june=FRAME),
}


@pytest.mark.parametrize("message", CASES)
def test_the_message_names_the_place_and_the_cause(tmp_path, message):
    content = CASES[message]
    (path := tmp_path / "log").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=re.escape(message)) as caught:
        read_events(path, "ratings")
    assert str(path) in str(caught.value)


@pytest.mark.parametrize(
    "whole",
    [
        gzip.compress((HEAD + ROW * 99).encode()),
        zipped(HEAD + ROW * 99),
        FRAME.to_parquet(),
        workbook(one=FRAME),
    ],
    ids=["gzip", "zip", "parquet", "xlsx"],
)
@pytest.mark.parametrize("share", [0.1, 0.5, 0.97])
def test_cut_off_files(tmp_path, whole, share):
    (tmp_path / "log").write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(InputError, match="cut off"):
        read_events(tmp_path / "log", "ratings")


def test_a_bad_row_in_a_later_file(tmp_path):
    (tmp_path / "1.csv").write_text(HEAD + "\n" + ROW * 3)
    (tmp_path / "2.csv").write_text(HEAD + ROW + "u,a,x,1700000000\n")
    assert "2.csv, line 3: 'x'" in read_events(tmp_path, "ratings").notes["unusable numbers"]
    (tmp_path / "2.csv").write_text("user,item,rating\nu,a,5\n")
    with pytest.raises(InputError, match=r"Only one of .*1\.csv and .*2\.csv has a time column"):
        read_events(tmp_path, "ratings")


def test_frames_name_the_row():
    with pytest.raises(InputError, match="the DataFrame, row 2: no item"):
        read_events(pd.DataFrame({"session": [1, 1], "item": [5, None]}), "sessions")
    with pytest.raises(InputError, match=r"row 1: .* lost digits"):
        read_events(pd.DataFrame({"session": [1], "item": [2.0**60]}), "sessions")


@pytest.mark.parametrize(
    ("name", "message"), [("no.csv", "is missing"), ("*.csv", "no data"), (".", "no data")]
)
def test_nothing_there(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        read_events(tmp_path / name, "ratings")


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zipped])
def test_the_size_limit_counts_what_is_unpacked(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(events, "memory_limit", lambda: 50_000)
    (tmp_path / "log").write_bytes(pack((HEAD + ROW * 1000).encode()))
    with pytest.raises(InputError, match="past the limit"):
        read_events(tmp_path / "log", "ratings")


def test_long_lists_are_unpacked_a_few_rows_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "ARROW_VALUES", 1000)
    pd.DataFrame({"session": range(100), "item_ids": [[1] * 500] * 100}).to_parquet(tmp_path / "log")
    with (tmp_path / "log").open("rb") as stream:
        batches = list(formats.read_table("log", stream, Choice()).read([1]))
    assert (max(len(b.columns[0].flatten()) for b in batches), batches[-1].lines[-1]) == (1500, 100)


def test_blocks_of_text_shrink_with_the_memory(monkeypatch):
    monkeypatch.setattr(delimited, "memory_limit", lambda: 2**28)
    assert len(delimited.block("log", StringIO("1,2\n" * 2**20))) == 2**20 + 4


def test_the_memory_limit_is_the_containers(tmp_path):
    (tmp_path / "own").write_text("4:memory:/pod/app\n0::/pod/app\n")
    for file, limit in (
        ("pod/app/memory.max", "max"),
        ("pod/memory.max", 3000),
        ("memory/memory.limit_in_bytes", 2000),
    ):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text(f"{limit}\n")
        assert memory_limit(tmp_path, tmp_path / "own") == (
            psutil.virtual_memory().total if limit == "max" else limit
        )


@pytest.mark.parametrize("start", ["", HEAD + ROW, '{"user": 1}\n'])
def test_an_endless_line_is_refused_unread(tmp_path, start):
    (tmp_path / "log").write_bytes(gzip.compress(start.encode() + b"," * 30_000_000, 1))
    with pytest.raises(InputError, match="has a line of over"):
        read_events(tmp_path / "log", "ratings")


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        *(
            (f"{mark},a,5,1700000000", "missing ids")
            for mark in ("", "NULL", "\\N", "None", "(not set)", "nan", "-", "<nil>", "[NULL]")
        ),
        *((f"u,a,5,{time}", "unusable times") for time in ("", "null", "0", "soon", "9999-12-31")),
        ("u,a,n/a,1700000000", "unusable numbers"),
        ("Total,40", "broken rows"),
    ],
)
def test_a_few_bad_rows_are_dropped_and_pointed_to_and_many_need_a_setting(tmp_path, row, reason):
    (path := tmp_path / "log").write_text(HEAD + ROW * 40 + f"{row}\n" + ROW)
    found = read_events(path, "ratings")
    assert (found.rows, found.dropped, len(found.table)) == (42, {reason: 1}, 41)
    assert "line 42" in found.notes[reason]
    with pytest.raises(InputError, match="line 42"):
        read_events(path, "ratings", most_bad=0)
    path.write_text(HEAD + ROW * 40 + f"{row}\n" * 13)
    with pytest.raises(InputError, match=r"13 of 53 rows .* line 42.* data\.max_bad_rows=0\.3 "):
        read_events(path, "ratings")
    assert read_events(path, "ratings", most_bad=0.3).dropped == {reason: 13}


class Store(BaseHTTPRequestHandler):
    def do_GET(self):
        body = {"/good.csv": HEAD + ROW, "/bad.csv": HEAD + "u,a,x,1\n"}.get(self.path.partition("?")[0], "")
        self.send_response(200 if body else 403)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def test_credentials_in_a_url_reach_no_message():
    with ThreadingHTTPServer(("127.0.0.1", 0), Store) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        host, word = f"127.0.0.1:{server.server_port}", "hunter2"
        url = f"http://ann:{word}@{host}/{{}}?signature={word}"
        try:
            events = read_events(url.format("good.csv"), "ratings")
            assert events.rows == 1 and word not in str(events.notes)
            for name in ("bad.csv", "locked.csv"):
                with pytest.raises(InputError, match=f"http://{host}/{name}") as caught:
                    read_events(url.format(name), "ratings")
                assert word not in "".join(traceback.format_exception(caught.value))
        finally:
            server.shutdown()
