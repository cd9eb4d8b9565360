"""Files that could pass for something else: each is read rightly, or refused with the cause."""

import json
import re
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from gpan.core.errors import InputError
from tests.ingest.frames import read_events

MOMENT = pd.Timestamp("2024-03-31 14:05:09").value


@pytest.fixture
def read(tmp_path):
    def read(content, columns=None, task="sessions", **options):
        (path := tmp_path / "log").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_events(path, task, columns, **options)

    return read


@pytest.mark.parametrize(
    ("encoding", "item"),
    [
        *(("cp1251", "чай"), ("koi8-r", "Книга-7"), ("cp1253", "βιβλίο"), ("cp1250", "Łódź")),
        *(
            ("shift_jis", "商品1"),
            ("shift_jis", "ノート"),
            ("gbk", "茶"),
            ("big5", "商品"),
            ("euc-kr", "상품"),
        ),
    ],
)
def test_other_code_pages_are_read_when_they_are_named(read, encoding, item):
    content = f"session,item\n1,a\n1,{item}\n".encode(encoding)
    assert read(content).notes["encoding"] in ("cp1252", "latin-1")
    assert read(content, f"encoding={encoding}").table["item"].tolist() == ["a", item]


def test_western_ids_need_no_flag(read):
    items = ["café", "Größe", "AÇÃO", "à", "São João", "£5 voucher", "d\u2019été", "œuf \u2013 5 €", "m²"]
    events = read(("session,item\n" + "".join(f"1,{item}\n" for item in items)).encode("cp1252"))
    assert events.table["item"].tolist() == items
    assert "cp1252" in events.notes["encoding"]


def test_bytes_that_do_not_fit_the_encoding_matter_only_in_ids(read):
    stray = "session,item,note\n1,café,x\n".encode() + "1,b,thé\n".encode("cp1252")
    assert read(stray, "encoding=utf-8").table["item"].tolist() == ["café", "b"]
    late = b"session,item\n" + b"1,a\n" * 300_000 + "1,thé\n".encode("cp1252")
    with pytest.raises(InputError, match=r"line 300002: .* encoding=cp1252"):
        read(late)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("shift", range(3))
def test_the_encoding_of_a_large_file_is_told_from_its_start(read, encoding, shift):
    content = "\ufeff" * (encoding == "utf-16-be") + "session,item" + " " * shift + "\n" + "1,éé€\n" * 200_000
    assert set(read(content.encode(encoding)).table["item"]) == {"éé€"}


@pytest.mark.parametrize("name", ["klingon", "hex", ""])
def test_an_unknown_encoding(read, name):
    with pytest.raises(InputError, match="is no encoding"):
        read("session,item\n1,a\n", f"encoding={name}")


@pytest.mark.parametrize(
    ("content", "columns", "items"),
    [
        ("1,10,book,action\n2,11,movie,drama\n", "user,item", ["10", "11"]),
        ("1,10,book,drama\n2,11,movie,action\n", "user,item", ["10", "11"]),
        ("s,a,view\ns,c,view\nt,book,event\nt,b,cart\n", "session,item,type", ["a", "c", "book", "b"]),
        ("s,a,product\ns,b,category\n", "session,item", ["a", "b"]),
        ("Besuch,Artikel\n1,5\n1,6\n", "session,item", ["5", "6"]),
        ("session,item\ns,a\nsession,item\ns,b\n", "session,item", ["a", "b"]),
    ],
)
def test_the_first_event_is_told_from_a_header(read, content, columns, items):
    assert read(content, columns).table["item"].tolist() == items


@pytest.mark.parametrize("time", ["", "NULL", "\\N"])
def test_a_bad_first_row_is_no_header(read, time):
    with pytest.raises(InputError, match="line 1"):
        read(f"s1,a,{time}\ns2,b,1700000000\n", "session,item,time")


def test_visitors_who_start_in_one_second_have_a_session_each(read):
    content = "user_pseudo_id,ga_session_id,item_id\nu,17,a\nv,17,b\nw,18,c\n"
    assert read(content).table["session"].tolist() == ["u/17", "v/17", "w/18"]
    assert read(content.replace("v,", ",")).table["session"].tolist() == ["17", "17", "18"]


@pytest.mark.parametrize(
    ("names", "cells", "time"),
    [
        ("date", "45382", "2024-03-31"),
        ("time", "45382.5869097222", MOMENT),
        ("date,signed_up", "2024-03-31,1611893909", "2024-03-31"),
        ("date,time", "20240331,14:05:09", MOMENT),
        ("dt", "20240331", "2024-03-31"),
        ("time", "20240331.0", "2024-03-31"),
        ("time", "2024033114", "2024-03-31 14:00"),
        ("time", "20240331_140509", MOMENT),
    ],
)
def test_the_finest_time_is_found(read, names, cells, time):
    assert read(f"session,item,{names}\n1,a,{cells}\n").table["time"][0] == pd.Timestamp(time).value


def test_a_finer_time_of_unknown_name_is_asked_about(read):
    with pytest.raises(InputError, match="time=server_ts"):
        read("session,item,date,server_ts\n1,a,2024-03-31,1711893909\n")


def test_small_numbers_are_days_or_seconds_on_the_users_word(read):
    found = [
        read("session,item,time\n1,a,45382\n", f"dates={way}").table["time"][0]
        for way in ("spreadsheet", "seconds")
    ]
    assert found == [pd.Timestamp("2024-03-31").value, 45382 * 10**9]


def test_one_files_dates_settle_the_order_in_the_others(tmp_path):
    for name, day in (("a", "01/02/2024"), ("b", "01/03/2024")):
        (tmp_path / f"{name}.csv").write_text(f"session,item,date\n1,a,{day}\n")
    with pytest.raises(InputError, match=r"a\.csv, line 2: '01/02/2024' .* day-first or month-first"):
        read_events(tmp_path, "sessions")
    (tmp_path / "c.csv").write_text("session,item,date\n1,a,01/13/2024\n")
    assert pd.to_datetime(read_events(tmp_path, "sessions").table["time"]).dt.day.tolist() == [2, 3, 13]


def test_rows_of_one_day_that_come_newest_first_are_put_in_order(read):
    found = read("session,item,date\n2,d,2024-03-02\n2,c,2024-03-02\n1,b,2024-03-01\n1,a,2024-03-01\n")
    assert (found.table["item"].tolist(), "newest row is first" in found.notes["order"]) == (
        list("abcd"),
        True,
    )


def test_small_numbers_do_not_displace_dates(read):
    content = "session,item,created_at,time\n1,a,2024-03-31 14:05:09,12\n"
    with pytest.raises(InputError, match="created_at or time could be the time"):
        read(content)
    assert read(content, "time=created_at").table["time"][0] == MOMENT


@pytest.mark.parametrize("mark", "/.")
def test_short_years_that_come_first(read, mark):
    content = "session,item,time\n1,a,24/03/31 14:05:09\n1,b,24/04/01 10:00\n".replace("/", mark)
    with pytest.raises(InputError, match="year first or last"):
        read(content)
    assert read(content, "dates=year-first").table["time"][0] == MOMENT


def test_rounded_times(read):
    with pytest.raises(InputError, match="was rounded"):
        read("session,item,time\n1,a,1.711894e+09\n")


def test_times_of_a_frame():
    frame, days = pd.DataFrame({"session": [1], "item": [2]}), pd.DatetimeIndex(["2024-03-31"])
    for timed in (frame.set_axis(days), frame.assign(date=days.to_period("D"))):
        assert read_events(timed, "sessions").table["time"][0] == days[0].value


def test_ids_in_typed_columns(tmp_path):
    def items(values, kind):
        parquet.write_table(pa.table({"session": [1, 1], "item": pa.array(values, kind)}), tmp_path / "log")
        return read_events(tmp_path / "log", "sessions").table["item"].tolist()

    assert items([Decimal(0), Decimal(7)], pa.decimal128(38, 9)) == ["0", "7"]
    assert items([Decimal("1.5"), Decimal("2.5")], pa.decimal128(9, 1)) == ["1.5", "2.5"]
    with pytest.raises(InputError, match=r"row 2: .* lost digits"):
        items([7.0, 214536502.0], pa.float32())


def test_no_nested_event_is_lost(read):
    session = {"session": 1, "events": [{"type": "start"}, {"type": "view", "item": 3}]}
    events = read(json.dumps(session), types=["view"])
    assert (events.rows, events.table["item"].tolist()) == (2, ["3"])
    with pytest.raises(InputError, match=re.escape("events.item or carts.item could be the item")):
        read(json.dumps(session | {"carts": [{"item": 4}]}))
