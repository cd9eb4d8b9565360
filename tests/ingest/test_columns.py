import json
import re

import pandas as pd
import pytest

from gpan.core.errors import InputError
from gpan.ingest.events import guess_task
from tests.ingest.frames import read_events

USER, ITEM, TIME = "A1MADEUPUSER00", "B0MADEUP01", 1400000000


@pytest.fixture
def read(tmp_path):
    def read(content, columns=None, task=None, **options):
        (path := tmp_path / "log.txt").write_text(content)
        return read_events(path, task or guess_task(path, columns), columns, **options)

    return read


@pytest.mark.parametrize(
    "content",
    [
        f"{USER},{ITEM},4.0,{TIME}\n",
        f"{ITEM},{USER},4.0,{TIME}\n",
        f"{ITEM};{USER};4,0;{TIME}\n",
        f"user_id,parent_asin,rating,timestamp\n{USER},{ITEM},4.0,{TIME}000\n",
        json.dumps(
            {"reviewerID": USER, "asin": ITEM, "helpful": [0, 0], "overall": 4.0, "style": {"Size": "L"}}
            | {"reviewerName": "Ann", "reviewTime": "05 13, 2014", "unixReviewTime": TIME}
        ),
        json.dumps(
            {"rating": 4.0, "images": [{"url": "a"}, {"url": "b"}], "asin": "B0VARIANT1", "parent_asin": ITEM}
            | {"user_id": USER, "timestamp": TIME * 1000, "verified_purchase": True}
        ),
    ],
)
def test_amazon_layouts_need_no_flag(read, content):
    assert read(content).table.to_numpy().tolist() == [[USER, ITEM, 4.0, TIME * 10**9]]


def test_yoochoose_layout_needs_no_flag(read):
    table = read("9,2020-01-01T00:00:00.001Z,214000001,0\n9,2020-01-01T00:00:01.000Z,214000002,S\n").table
    assert table[["session", "item"]].to_numpy().tolist() == [["9", "214000001"], ["9", "214000002"]]


@pytest.mark.parametrize("mark", [",", "\t", "::", " "])
def test_a_headerless_file_that_reads_two_ways_is_asked_about(read, mark):
    content = f"1,20,5,{TIME}\n2,30,3,{TIME}\n".replace(",", mark)
    with pytest.raises(InputError, match="user,item,rating,time or --columns item,user,rating,time"):
        read(content)
    assert read(content, "item,user,rating,time").table["user"].tolist() == ["20", "30"]


@pytest.mark.parametrize(
    "columns", ["session,_,item,time", "session=1, item=3, time=4", "Session_ID,,sku,ts"]
)
@pytest.mark.parametrize("header", ["", "Besuch,Seite,Artikel,Zeit\n"])
def test_columns_by_place(read, header, columns):
    table = read(f"{header}s,x,shoe,2024-01-01\ns,y,7,2024-01-02\n", columns).table
    assert (table["item"].tolist(), list(table)) == (["shoe", "7"], ["session", "item", "time"])


def test_a_first_row_of_words_is_an_event_when_the_roles_are_given(read):
    assert read("s,NA\ns,7\n", "session,item").table["item"].tolist() == ["NA", "7"]


def test_columns_by_name_are_reported(read):
    events = read("Report\nBesuch;Artikel Nr;item\n1;a;x\n", "session=besuch,item=Artikel Nr")
    assert events.table["item"].tolist() == ["a"]
    assert events.notes["columns"] == "session = Besuch, item = Artikel Nr"
    assert "order of the rows" in events.notes["period"]


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        ("session,colour\n1,red\n", None, "no item column. Its columns are: session, colour."),
        ("item,time\n1,2\n", None, "no session or user column"),
        ("a,b\n1,2\n", None, "Its columns are: a, b."),
        ("1,2\n3,4\n", None, "no header that says what its columns are. Its first row is: 1, 2."),
        ("session,item_id,product_id\n1,2,3\n", None, "item_id or product_id could be the item"),
        (f"session,item,ref\n1,2,{TIME}\n", None, "ref could be the time"),
        ("session,item,release_date\n1,2,2020-01-01\n", None, "release_date could be the time"),
        (
            '{"session": 1, "product": {"id": 2, "created_at": "2020-01-01"}}',
            None,
            "product.created_at could be the time",
        ),
        (
            f"session,session_start,item,click_at\n1,{TIME},2,{TIME}\n1,{TIME},3,{TIME + 9}\n",
            None,
            "--columns time=click_at",
        ),
        ("session,item,date,Uhr\n1,2,2020-01-01,10:00\n", None, "--columns clock=Uhr"),
        (
            "session,item,time\n1,2,40000\n1,3,40070\n",
            None,
            "line 2: '40000' in time could be a spreadsheet's day",
        ),
        ("1:\n9,2,2024-03-01\n2:\n9,3,2024-03-01\n", None, "a block of rows for each item"),
        ("session,item\n1,2\n", "item=sku", "no column 'sku' for --columns item"),
        ("session,item\n1,2\n", "iten=item", "Did you mean 'item'?"),
        ("session,item\n1,2\n", "item=1,item=2", "gives item twice"),
        ("session,item\n1,2\n", "item=1,session=1", "two roles"),
        ("session,item\n1,2\n", "dates=daily", "Known: day-first, month-first"),
    ],
)
def test_unclear_columns(read, content, columns, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(content, columns)


def test_none_turns_a_column_off(read):
    content = f"session,user,item,rating,time\n1,u,a,5,{TIME}\n"
    assert list(read(content, "rating=none,session=none,time=none").table) == ["user", "item"]


def test_clicks_belong_to_the_visitor_and_ratings_to_the_user(read):
    content = "user_id,visitor_id,item,stars\nu,v,a,5\n"
    assert [read(content, task=task).table["user"][0] for task in ("sessions", "ratings")] == ["v", "u"]


def test_sessions_that_each_user_numbers_stay_apart(read):
    rows = "".join(f"{user},{n},a\n" for user in "uvw" for n in (1, 2))
    assert read("user,session,item\n" + rows).table["session"].tolist()[:3] == ["u/1", "u/2", "v/1"]
    signing_in = "user,session,item\n,1,a\nu,1,b\nNA,2,a\nv,2,b\n"
    assert read(signing_in).table["session"].tolist() == ["1", "1", "2", "2"]


def test_a_time_that_restarts_in_each_session_only_orders_its_clicks(read):
    assert list(read("session,item,time\n1,a,0\n1,b,90\n2,a,0\n2,b,5\n").table) == [
        "session",
        "item",
        "order",
    ]


def test_event_types(read):
    content = "session,item,event\n1,a,View\n1,,search\n1,b,cart\n1,c,view\n"
    events = read(content, types=["view", "cart", "order"])
    assert (events.table["item"].tolist(), events.rows) == (["a", "b", "c"], 4)
    assert events.dropped == {"other event types": 1}
    assert read(content).dropped == {"event types without items": 1}
    with pytest.raises(InputError, match=r"Did you mean 'view'\? It has: view 2, cart 1, search 1"):
        read(content, types=["views", "cart"])
    with pytest.raises(InputError, match="--columns type=NAME"):
        read("session,item\n1,a\n", types=["view"])


def test_a_frame_without_names_takes_roles_in_order():
    assert read_events(pd.DataFrame([[1, 2]]), "sessions", "item,session").table["item"].tolist() == ["1"]


@pytest.mark.parametrize(
    ("header", "used"),
    [
        (
            "user_pseudo_id,item_id,event_timestamp,event_date",
            "user = user_pseudo_id, item = item_id, time = event_timestamp",
        ),
        (
            "domain_sessionid,ti_sku,derived_tstamp,collector_tstamp",
            "session = domain_sessionid, item = ti_sku, time = derived_tstamp",
        ),
        (
            "anonymous_id,product_id,timestamp,received_at",
            "user = anonymous_id, item = product_id, time = timestamp",
        ),
        ("Name,Lineitem sku,Created at,Paid at", "session = Name, item = Lineitem sku, time = Created at"),
        ("InvoiceNo,StockCode,InvoiceDate,x", "session = InvoiceNo, item = StockCode, time = InvoiceDate"),
        (
            "customer_id,sku,order_date,order_id",
            "user = customer_id, item = sku, time = order_date, session = order_id",
        ),
    ],
)
def test_the_names_of_trackers_and_shops(read, header, used):
    assert read(f"{header}\na,b,2024-03-01 10:00:01,2024-03-01 10:00:02\n").notes["columns"] == used


@pytest.mark.parametrize("owner", ["session_id,user_id", "visitor_id,x"])
def test_a_products_stars_beside_clicks_are_no_ratings(read, owner):
    content = f"{owner},item,event,rating\n1,u,a,view,4.2\n1,u,b,view,3.5\n2,v,a,view,4.2\n"
    assert "rating" not in read(content).table
