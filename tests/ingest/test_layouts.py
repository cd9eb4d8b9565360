"""Sequences, partitions, nested trackers, and folders that hold more than the events."""

import json
import zipfile

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from gpan.core.errors import InputError
from gpan.ingest.events import guess_task
from tests.ingest.frames import read_events

SESSIONS = {"1": ["a", "b"], "2": ["b", "c", "d"], "10": ["c", "d", "e", "a"]}
CLICKS = "session,item\n1,a\n1,b\n"


def sessions(data, columns=None):
    table = read_events(data, "sessions", columns).table
    return table.groupby(table.columns[0], sort=False)["item"].agg(list).to_dict()


def rows(header, spell):
    return header + "".join(spell(name, items) + "\n" for name, items in SESSIONS.items())


def prefixes(step, longest=9):
    cuts = ((n, s[:at][-longest:], s[at]) for n, s in SESSIONS.items() for at in range(1, len(s))[::step])
    header = "session_id:token\titem_id_list:token_seq\titem_id:token\n"
    return header + "".join(f"{name}\t{' '.join(prefix)}\t{item}\n" for name, prefix, item in cuts)


SEQUENCES = {
    "a line each": (rows("", lambda n, s: " ".join([n, *s])), None),
    "a line each, with commas": (rows("", lambda n, s: ",".join([n, *s])), None),
    "a line each, on the user's word": (rows("", lambda n, s: " ".join([n, *s])), "session,items"),
    "a cell after a tab": (rows("", lambda n, s: f"{n}\t{' '.join(s)}"), "session,items"),
    "a cell with spaces": (rows("session,items\n", lambda n, s: f"{n},{' '.join(s)}"), None),
    "a cell with bars": (rows("user_id,item_ids\n", lambda n, s: f"{n},{'|'.join(s)}"), None),
    "a Python list": (rows("session,item_list\n", lambda n, s: f'{n},"{s}"'), None),
    "a cell of unknown name": (rows("session,path\n", lambda n, s: f"{n},{';'.join(s)}"), "items=path"),
    "prefixes": (prefixes(1), None),
    "prefixes, longest first": (prefixes(-1), None),
    "prefixes that are cut": (prefixes(1, 2), None),
}


@pytest.mark.parametrize("form", SEQUENCES)
def test_sequences(tmp_path, form):
    content, columns = SEQUENCES[form]
    (path := tmp_path / "log").write_text(content)
    assert sessions(path, columns) == SESSIONS
    assert (read_events(path, "sessions", columns).rows, guess_task(path, columns)) == (9, "sessions")


@pytest.mark.parametrize("mark", " ,\t")
def test_lines_of_items_alone_are_asked_about(tmp_path, mark):
    (path := tmp_path / "log").write_text("9 1 4\n3 4\n3 1 8 7\n".replace(" ", mark))
    with pytest.raises(InputError, match="or just items"):
        sessions(path)
    assert list(sessions(path, "items").values()) == [["9", "1", "4"], ["3", "4"], ["3", "1", "8", "7"]]


def test_a_column_called_items_may_hold_one_item_with_spaces(tmp_path):
    (path := tmp_path / "log").write_text("session,items\n1,red shoe\n1,hat\n")
    assert sessions(path) == {"1": ["red shoe", "hat"]}


def test_a_list_column(tmp_path):
    parquet.write_table(
        pa.table({"session": list(SESSIONS), "item_id-list": list(SESSIONS.values())}), tmp_path / "a"
    )
    assert sessions(tmp_path / "a") == SESSIONS
    parquet.write_table(pa.table({"session": ["1"], "path": [["a", "b"]]}), tmp_path / "a")
    with pytest.raises(InputError, match="Its columns are: session, path"):
        sessions(tmp_path / "a")
    assert sessions(tmp_path / "a", "item=path") == {"1": ["a", "b"]}


GA4 = [
    {"event_name": name, "event_timestamp": 1_700_000_000_000_000 + n, "user_pseudo_id": "v", "items": items}
    | {"event_params": [{"key": "page", "value": {"string_value": "/"}}], "device": {"category": "phone"}}
    for n, (name, items) in enumerate(
        [
            ("page_view", []),
            ("view_item", [{"item_id": "a"}]),
            ("purchase", [{"item_id": "b"}, {"item_id": "c"}]),
        ]
    )
]
SEGMENT = [
    {"anonymousId": "v", "event": name, "properties": inner, "timestamp": f"2024-03-01T10:00:0{n}Z"}
    for n, (name, inner) in enumerate(
        [("Searched", {"query": "x"}), *(("Viewed", {"product_id": i}) for i in "abc")]
    )
]


@pytest.mark.parametrize("records", [GA4, SEGMENT], ids=["GA4", "Segment"])
def test_nested_trackers(tmp_path, records):
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, records)))
    parquet.write_table(pa.Table.from_pylist(records), tmp_path / "log.parquet")
    for file in ("log.jsonl", "log.parquet"):
        assert sessions(tmp_path / file) == {"v": list("abc")}
        assert read_events(tmp_path / file, "sessions").dropped == {"event types without items": 1}


@pytest.mark.parametrize("keys", [["date"], ["year", "month", "day"]])
def test_the_keys_of_hive_partitions_are_columns(tmp_path, keys):
    table = pd.DataFrame(
        {"customer": list("uvu"), "item": list("abc"), "date": ["2024-03-09", "2024-03-09", "2024-03-10"]}
    )
    parts = table.assign(year=2024, month=3, day=[9, 9, 10])[["customer", "item", *keys]]
    parts.to_parquet(tmp_path / "log", partition_cols=keys)
    for data in (tmp_path / "log", f"{tmp_path}/log/**/*.parquet"):
        assert read_events(data, "sessions").table.equals(read_events(table, "sessions").table)


@pytest.mark.parametrize(
    ("marker", "name"), [("_delta_log/0.json", "Delta"), ("metadata/v1.metadata.json", "Iceberg")]
)
def test_a_table_whose_files_hold_deleted_rows_is_refused(tmp_path, marker, name):
    (tmp_path / "part.csv").write_text(CLICKS)
    (tmp_path / marker).parent.mkdir()
    (tmp_path / marker).write_text("{}")
    with pytest.raises(InputError, match=name):
        sessions(tmp_path)


@pytest.mark.parametrize("part", ["date=1", "*/*.csv", "date=1/*.csv"])
def test_a_part_of_such_a_table_is_refused_too(tmp_path, part):
    for folder in ("_delta_log", "date=1"):
        (tmp_path / folder).mkdir()
    (tmp_path / "date=1" / "part.csv").write_text(CLICKS)
    with pytest.raises(InputError, match="Delta"):
        sessions(tmp_path / part)


def test_files_are_named_from_the_folder_that_they_share(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for day in ("a", "b"):
        (tmp_path / "log" / day).mkdir(parents=True)
        (tmp_path / "log" / day / "part.csv").write_text(CLICKS)
    (tmp_path / "log" / "manifest.json").write_text('{\n"entries": []\n}')
    notes = read_events("log", "sessions").notes
    assert (notes["files"], notes["files passed over"]) == (
        "2, from a/part.csv to b/part.csv",
        "manifest.json",
    )


def test_files_that_fill_different_columns_for_one_role_are_asked_about(tmp_path):
    (tmp_path / "1.csv").write_text("user_id,client_id,item\nNULL,c,a\n")
    (tmp_path / "2.csv").write_text("user_id,client_id,item\nu,c,b\n")
    with pytest.raises(InputError, match="client_id or user_id could be the user"):
        sessions(tmp_path)
    assert sessions(tmp_path, "user=client_id") == {"c": ["a", "b"]}


def test_every_file_that_is_passed_over_is_named(tmp_path):
    ratings = "userId,movieId,rating,timestamp\n1,2,3,1700000000\n"
    files = {"licenses.csv": ratings, "ratings.csv": ratings, "movies.csv": "movieId,title\n2,Up\n"}
    for name, content in (files | {"LICENSE": "Free", ".hidden.csv": ratings, "empty.csv": ""}).items():
        (tmp_path / name).write_text(content)
    found = read_events(tmp_path, guess_task(tmp_path))
    assert (found.rows, "rating" in found.table) == (2, True)
    assert set(found.notes["files passed over"].split(", ")) == {
        "LICENSE",
        ".hidden.csv",
        "empty.csv",
        "movies.csv",
    }
    (tmp_path / "tags.csv").write_text(ratings.replace("rating", "tag"))
    with pytest.raises(InputError, match=r"tags\.csv has no rating column.*files=licenses\.csv"):
        read_events(tmp_path, "ratings")
    assert read_events(tmp_path, "ratings", "files=ratings.csv").rows == 1


def test_files_without_a_header_are_joined_only_if_their_names_or_the_user_say_so(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "two.zip", "w") as archive:
        for name in ("ratings-1.txt", "ratings-2.txt", "friends.txt"):
            archive.writestr(name, "1 2 1\n")
    with pytest.raises(InputError, match="may be tables of different things"):
        read_events(path, "ratings", "user,item,rating")
    assert [read_events(path, "ratings", f"user,item,rating,files={f}").rows for f in ("ratings*", "*")] == [
        2,
        3,
    ]
