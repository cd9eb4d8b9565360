"""One log, saved in every way that people save it, is one table."""

import bz2
import gzip
import json
import lzma
import tarfile
import zipfile
from io import BytesIO

import fsspec
import pandas as pd
import pyarrow as pa
import pytest
from openpyxl import Workbook
from pyarrow import parquet

from gpan.ingest.events import guess_task
from tests.ingest.frames import read_events

IDS = ["007", "7", "0", "NA", "0439893577", "12345678901234567890", "café", "a,b;c"]
TIMES = pd.date_range("2024-03-12 22:00:05", periods=8, freq="97min").as_unit("ns")
CLICKS = pd.DataFrame({"session": list("11122333"), "item": IDS, "time": TIMES})
RATINGS = pd.DataFrame(
    {"user": list("aabbccdd"), "item": IDS, "rating": [4.5, 1, 2, 3, 5, 0.5, 4, 3], "time": TIMES}
)


def text(frame, **options):
    return frame.to_csv(**{"index": False, **options})


def lines(frame, change):
    return "\n".join(change(text(frame).splitlines())) + "\n"


def records(frame):
    return frame.astype({"time": str}).to_dict("records")


def zipped(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def tarred(members):
    with tarfile.open(fileobj=(out := BytesIO()), mode="w:gz") as archive:
        for name, content in members.items():
            content, entry = (
                content if isinstance(content, bytes) else content.encode(),
                tarfile.TarInfo(name),
            )
            entry.size = len(content)
            archive.addfile(entry, BytesIO(content))
    return out.getvalue()


def assert_same(events, frame):
    assert events.rows == len(frame)
    expected = frame.assign(time=frame["time"].astype("int64")).to_dict("list")
    assert events.table.to_dict("list") == expected


CONTENTS = {
    "clean": text,
    "tabs": lambda f: text(f, sep="\t"),
    "pipes": lambda f: text(f, sep="|"),
    "spaces": lambda f: text(f, sep=" ", date_format="%Y-%m-%dT%H:%M:%S"),
    "semicolons and decimal commas": lambda f: text(f, sep=";", decimal=","),
    "tabs and decimal commas": lambda f: text(f, sep="\t", decimal=","),
    "quoted decimal commas": lambda f: text(f, decimal=","),
    "byte-order mark": lambda f: text(f).encode("utf-8-sig"),
    "utf-16": lambda f: text(f, sep="\t", lineterminator="\r\n").encode("utf-16"),
    "windows": lambda f: text(f, lineterminator="\r\n").encode("cp1252"),
    "old mac": lambda f: text(f, lineterminator="\r"),
    "all quoted": lambda f: text(f, quoting=1),
    "no last newline": lambda f: text(f).strip(),
    "index column": lambda f: text(f, index=True),
    "columns reversed": lambda f: text(f.iloc[:, ::-1]),
    "capitals": lambda f: text(f.rename(columns=lambda c: f" {c.upper()} ")),
    "recbole": lambda f: text(f.rename(columns=lambda c: f"{c}:token"), sep="\t"),
    "titles": lambda f: "Export of items, March\nDate,2024-04-01\nUser,admin\n\n" + text(f),
    "sep line": lambda f: "sep=;\n" + text(f, sep=";"),
    "empty rows": lambda f: lines(f, lambda ls: ["", *ls[:3], "", ",,", "  ", *ls[3:], ",,,", ""]),
    "comment": lambda f: lines(f, lambda ls: [*ls[:3], "# restarted", *ls[3:]]),
    "header again": lambda f: lines(f, lambda ls: [*ls[:3], "\ufeff" + ls[0], *ls[3:]]),
    "trailing separators": lambda f: lines(f, lambda ls: [ls[0], *(f"{line}," for line in ls[1:])]),
    "separator after the header": lambda f: lines(f, lambda ls: [f"{ls[0]},", *ls[1:]]),
    "space after separators": lambda f: text(f, quoting=1).replace('","', '", "'),
    "padded": lambda f: text(f, sep="|").replace("|", "  | "),
    "prose of two lines": lambda f: text(f.assign(review='Fine, "really".\nYes, I would, gladly, buy it')),
    "date and clock apart": lambda f: text(f.assign(date=f.time.dt.date, time=f.time.dt.time)),
    "json with half an emoji": lambda f: "\n".join(json.dumps(r | {"text": "\ud83d"}) for r in records(f)),
    "date beside the time": lambda f: text(f.assign(date=f.time.dt.date)),
    "gzip": lambda f: gzip.compress(text(f).encode()),
    "bzip2": lambda f: bz2.compress(text(f).encode()),
    "bzip2 -1": lambda f: bz2.compress(text(f).encode(), 1),
    "zstd": lambda f: pa.compress(text(f).encode(), "zstd", asbytes=True),
    "tar.gz": lambda f: tarred({"./README": "", "./2.csv": text(f[4:]), "./1.csv": text(f[:4])}),
    "tar of parquet": lambda f: tarred({"a.parquet": f.to_parquet()}),
    "newest first": lambda f: text(f[::-1]),
    "parquet with halves and raw bytes": lambda f: (
        f.assign(raw=b"\xff\x00").astype({c: "float16" for c in f if c == "rating"}).to_parquet()
    ),
    "xz": lambda f: lzma.compress(text(f).encode()),
    "json lines": lambda f: "\n\n".join(map(json.dumps, records(f))),
    "json lines, bare number": lambda f: "\r".join(map(json.dumps, records(f))).replace(
        f'"{IDS[5]}"', IDS[5]
    ),
    "json array": lambda f: json.dumps(records(f), indent=2),
    "parquet": lambda f: f.to_parquet(),
    "parquet with categories and a zone": lambda f: f.assign(
        item=f["item"].astype("category"), time=f.time.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    ).to_parquet(),
}


@pytest.mark.parametrize(
    ("task", "frame"), [("sessions", CLICKS), ("ratings", RATINGS)], ids=["clicks", "ratings"]
)
@pytest.mark.parametrize("form", CONTENTS)
def test_form(tmp_path, form, task, frame):
    content, path = CONTENTS[form](frame), tmp_path / "données [1].dat"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    assert guess_task(path) == task
    assert_same(read_events(path, task), frame)


def test_workbook_with_a_title_and_another_sheet(tmp_path):
    book = Workbook()
    book.active.append(["Notes", "none"])
    sheet = book.create_sheet("clicks")
    for row in (["March"], [], ["Session ID", "Item ID", "Time"]):
        sheet.append(row)
    for session, item, time in CLICKS.itertuples(index=False):
        sheet.append([int(session), 7 if item == "7" else item, time])
    book.save(tmp_path / "log.xlsx")
    assert_same(read_events(tmp_path / "log.xlsx", "sessions"), CLICKS)


def test_daily_files_join_in_natural_order(tmp_path):
    days = {
        "day2.csv": text(CLICKS[:3]).encode(),
        "day3.csv": text(CLICKS[:0]).encode(),
        "day10.csv.gz": gzip.compress(text(CLICKS[3:5].iloc[:, ::-1], sep=";").encode()),
        "day11": CLICKS[5:].to_parquet(index=False),
        "README.md": b"# Exports",
        "_SUCCESS": b"",
    }
    (folder := tmp_path / ".logs").mkdir()
    for name, content in days.items():
        (folder / name).write_bytes(content)
        fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/{name}", content)
    zipped(tmp_path / "all.zip", {f"logs/{n}": c for n, c in days.items()} | {"__MACOSX/._day2.csv": b"\0"})
    places = folder, f"{folder}/day*", tmp_path / "all.zip", f"memory://{tmp_path.name}"
    for place in places:
        assert_same(read_events(place, "sessions"), CLICKS)


def test_frames_give_numbers_as_their_text():
    frame = pd.DataFrame(
        {"session": [1.0, 1.0, 2.0, None], "item": [7, "007", 12345678901234567890123, None]}
    ).set_index("session")
    assert read_events(frame, "sessions").table.to_dict("list") == {
        "session": ["1", "1", "2"],
        "item": ["7", "007", "12345678901234567890123"],
    }


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (["7.0", "12.0", "7.0"], ["7", "12", "7"]),
        (["7.0", "7", "1.5"], ["7.0", "7", "1.5"]),
        (["7", "-0", "0x7", "0"], ["7", "-0", "0x7", "0"]),
        (["1", "9223372036854775807", "1"], ["1", "9223372036854775807", "1"]),
        (["1", "9223372036854775808"], ["1", "9223372036854775808"]),
    ],
)
def test_ids_that_look_like_numbers(tmp_path, written, read):
    (path := tmp_path / "log.csv").write_text("session,item\n" + "".join(f"s,{item}\n" for item in written))
    assert read_events(path, "sessions").table["item"].tolist() == read


@pytest.mark.parametrize(
    "nested",
    [
        [{"session": 5, "events": [{"aid": 1, "ts": 1700000000001}, {"aid": 2, "ts": 1700000000002}]}],
        [{"session": 5, "items": [1, 2], "ts": [1700000000001, 1700000000002]}],
        [{"session": 5, "item": {"id": n}, "ts": 1700000000000 + n} for n in (1, 2)],
    ],
)
def test_nested_events(tmp_path, nested):
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, nested)))
    parquet.write_table(pa.Table.from_pylist(nested), tmp_path / "log.parquet")
    for data in (tmp_path / "log.jsonl", tmp_path / "log.parquet", pd.DataFrame(nested)):
        assert read_events(data, "sessions").table.to_dict("list") == {
            "session": ["5", "5"],
            "item": ["1", "2"],
            "time": [1700000000001_000000, 1700000000002_000000],
        }
