"""Shops' and trackers' exports, each made from the same orders."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from gpan.catalog.data import load
from gpan.catalog.models import configure
from gpan.core.errors import InputError
from gpan.ingest.names import is_interest
from gpan.workflows.console import progress_display
from tests.ingest.frames import read_events

NO_INTEREST = "impressions, removals and refunds"


def order_lines():
    random = np.random.default_rng(0)
    rows = [
        (1001 + order, 500 + customer, f"A{item:02}", line + 1, f"2024-03-01 {order // 3:02}:{order % 3}7:19")
        for order, customer in enumerate(random.integers(0, 25, 70))
        for line, item in enumerate(random.choice(36, random.integers(1, 5), replace=False))
    ]
    lines = pd.DataFrame(rows, columns=["order_id", "customer_id", "sku", "line", "created_at"]).astype(str)
    return lines.pop("line"), lines


LINE, LINES = order_lines()
EMAILS = "c" + LINES["customer_id"] + "@example.com"


def pairs(events):
    return events.table[["user", "item"]].to_numpy().tolist()


def expected(users=LINES["customer_id"], rows=slice(None)):
    return pd.concat([users, LINES["sku"]], axis=1)[rows].to_numpy().tolist()


def report(data, model="topn/pop", columns=None, **settings):
    config = configure(model, {f"data.{key}": value for key, value in settings.items()})
    return load(data, config, columns=columns).split(config).report


@pytest.mark.parametrize("till", ["", "3"])
def test_shopifys_customer_is_the_email_and_not_the_till(till):
    export = LINES.set_axis(["Name", "Email", "Lineitem sku", "Created at"], axis=1).assign(Email=EMAILS)
    export["Device ID"] = till
    assert pairs(read_events(export, "topn")) == expected(EMAILS)
    assert read_events(export, "sessions").table["session"].tolist() == LINES["order_id"].tolist()
    with pytest.raises(InputError, match="no user column"):
        read_events(export.drop(columns="Email"), "topn")


def test_a_device_is_the_user_of_a_tracker():
    assert pairs(read_events(LINES.set_axis(["x", "device_id", "sku", "ts"], axis=1), "topn")) == expected()


@pytest.mark.parametrize("rows", [LINES.index, LINES.index[::-1], LINES.sample(frac=1, random_state=0).index])
@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("Item #", LINE),
        ("Item", LINE + "0.0"),
        ("item_id", LINES.index + 700),
        ("item_id", LINES["order_id"] + "-" + LINE),
    ],
)
def test_a_lines_number_or_a_rows_key_is_not_taken_for_the_item(name, cells, rows):
    export = LINES.assign(**{name: cells}).loc[rows]
    with pytest.raises(InputError, match=f"sku or {name} could be the item. Choose with --columns item=sku"):
        read_events(export, "topn")
    assert sorted(pairs(read_events(export, "topn", "item=sku"))) == sorted(expected())
    assert f"item = {name}" in read_events(export, "topn", rules=3).notes["columns"]


def test_of_two_equally_good_names_the_rows_key_is_not_suggested():
    export = LINES.assign(item_id=LINES.index, product_id=LINES["sku"])
    with pytest.raises(InputError, match="--columns item=product_id"):
        read_events(export, "topn")


@pytest.mark.parametrize("first", [1, 9000])
def test_a_products_number_beside_its_variants_is_the_item(first):
    export = LINES.assign(product_id=first + LINES["sku"].str[1:].astype(int) // 3)
    assert read_events(export, "topn").table["item"].nunique() == 12


@pytest.mark.parametrize("form", ["one line", "indented", "pages", "parquet"])
def test_an_apis_orders_have_a_row_for_each_line(tmp_path, form):
    orders = [
        {"id": order, "created_at": time, "customer": {"id": customer}}
        | {"line_items": [{"sku": sku, "quantity": 1} for sku in lines["sku"]]}
        for (order, customer, time), lines in LINES.groupby(["order_id", "customer_id", "created_at"])
    ]
    orders[-1]["line_items"].append({"sku": "returned", "quantity": -1})
    pages, path = [{"orders": orders[:30]}, {"orders": orders[30:]}], tmp_path / "orders"
    if form == "parquet":
        parquet.write_table(pa.Table.from_pylist(pages), path)
    elif form == "pages":
        path.write_text("\n".join(map(json.dumps, pages)))
    else:
        path.write_text(json.dumps({"orders": orders}, indent=2 if form == "indented" else None))
    for columns in (None, "item=orders.line_items.sku"):
        events = read_events(path, "topn", columns)
        assert pairs(events) == expected()
        assert events.notes["columns"].endswith("session = orders.id")


@pytest.mark.parametrize("guest", ["0", "-1", "Guest", "anonymous", "00000", "Gast", "Walk-in"])
def test_the_id_of_all_guests_is_no_person(guest):
    is_guest = LINES["order_id"].astype(int) % 4 == 0
    export = LINES.assign(customer_id=LINES["customer_id"].mask(is_guest, guest))
    events = read_events(export, "topn")
    assert (pairs(events), events.dropped) == (expected(rows=~is_guest), {"guests": is_guest.sum()})
    assert f"user '{guest}' stands for all" in events.notes["guests"]
    assert pairs(read_events(export.assign(email=EMAILS), "topn")) == expected(EMAILS)
    assert read_events(export, "sessions").table["session"].tolist() == LINES["order_id"].tolist()
    for options in ({"marks_are_ids": True}, {"rules": 3}):
        assert pairs(read_events(export, "topn", **options)) == expected(export["customer_id"])


def test_the_first_of_users_numbered_from_0_may_be_the_busiest():
    users = np.repeat(np.arange(30), [40, 30, *[3] * 28])
    for ids in (users, [f"{user:03}" for user in users]):
        assert not read_events(pd.DataFrame({"user": ids, "item": "a"}), "topn").dropped


def test_a_mostly_empty_user_gives_way_to_a_filled_one():
    signed_in = ("u" + LINES["customer_id"]).where(LINES.index < 30)
    export = LINES.set_axis(["x", "user_pseudo_id", "sku", "ts"], axis=1).assign(user_id=signed_in)
    assert pairs(read_events(export, "topn")) == expected()
    assert read_events(export, "users").table["user"].tolist() == LINES["customer_id"].tolist()
    for options in ({"columns": "user=user_id"}, {"rules": 3}):
        assert len(read_events(export, "topn", most_bad=1, **options).table) == 30
    with pytest.raises(InputError, match="missing ids"):
        read_events(export.assign(user_pseudo_id="one shop"), "topn")


def test_the_names_of_a_grocers_columns():
    export = LINES.set_axis(["basket_id", "household_id", "product_id", "transaction_timestamp"], axis=1)
    assert read_events(export, "topn").table.equals(read_events(LINES, "topn").table)
    assert list(read_events(export, "sessions", "time=none", rules=3).table) == ["session", "item"]


@pytest.fixture
def segment(tmp_path):
    events = []
    for (order, customer, time), lines in LINES.groupby(["order_id", "customer_id", "created_at"]):
        products = [{"product_id": sku} for sku in lines["sku"]]
        for name, properties in [
            ("Product List Viewed", {"products": [{"product_id": "listed"}]}),
            ("Product Viewed", {"product_id": "viewed"}),
            ("Product Removed", {"product_id": "removed"}),
            ("Order Completed", {"order_id": order, "products": products}),
            ("Signed Up", {}),
        ]:
            events.append({"userId": customer, "event": name, "properties": properties, "timestamp": time})
    (tmp_path / "segment.jsonl").write_text("\n".join(map(json.dumps, events)))
    return tmp_path / "segment.jsonl"


@pytest.mark.parametrize("columns", [None, "item=properties.product_id"])
def test_segments_views_and_orders_are_both_read(segment, columns):
    events = read_events(segment, "topn", columns)
    assert events.table["type"].value_counts().to_dict() == {
        "Order Completed": len(LINES),
        "Product Viewed": 70,
    }
    assert [pair for pair in pairs(events) if pair[1] != "viewed"] == expected()
    assert events.dropped == {"event types without items": 70, NO_INTEREST: 140}
    assert events.notes["event types without items"] == "signed up"
    assert events.notes[NO_INTEREST].startswith("product list viewed, product removed (")


def test_a_type_of_no_interest_counts_if_the_user_names_it(segment):
    assert set(read_events(segment, "topn", types=["Product Removed"]).table["item"]) == {"removed"}
    assert report(segment, event_weights="Product Removed=0.1").dropped[NO_INTEREST] == 70
    old = read_events(segment, "topn", "item=properties.product_id", rules=3)
    assert set(old.table["item"]) == {"viewed", "removed"}


def test_a_log_of_impressions_alone_is_refused_with_the_way_out():
    with pytest.raises(InputError, match=r"no usable row.*impression.*data\.event_types"):
        read_events(LINES.assign(event="impression"), "topn")


def test_the_finer_of_two_columns_of_types_is_taken():
    export = LINES.assign(
        event_type="shop", event_name=np.where(LINES.index % 2, "view_item_list", "view_item")
    )
    assert pairs(read_events(export, "topn")) == expected(rows=LINES.index % 2 == 0)


def test_which_types_show_interest():
    no = """view_item_list,view_promotion,remove_from_cart,refund,Product List Viewed,Product Removed,
        Product Removed from Wishlist,Order Refunded,Order Cancelled,productImpression,rec_impression,
        product_removed_from_cart,RETURN,wc-cancelled,canceled,list_view,voided,Retoure,return_requested"""
    yes = """view_item,select_item,add_to_cart,purchase,Product Clicked,Product Added to Wishlist,list_click,
        impression_click,returning_visit,Hair removal,Noise cancelling,Impressionism,"""
    assert list(filter(is_interest, f"{no},{yes}".split(","))) == yes.split(",")


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({"event_weights": "Signed Up=5"}, "signed up"),
        ({"event_weights": "Order Completed=5", "event_types": "Product Viewed"}, "order completed"),
    ],
)
def test_a_weight_for_rows_that_are_all_dropped_is_refused(segment, settings, kind):
    with pytest.raises(InputError, match=f"has no event of type '{kind}'"):
        report(segment, **settings)


def test_a_type_that_the_log_lacks_today_is_named_in_training(segment, capsys):
    settings = {"event_types": "Order Completed,gift", "event_weights": "Order Completed=2,wish=3"}
    with progress_display(True) as progress:
        progress.data(report(segment, **settings))
    said = "".join(capsys.readouterr())
    assert "no event has the type 'gift' (data.event_types)" in said
    assert "no event has the type 'wish' (data.event_weights)" in said


@pytest.mark.parametrize("returned", [-1, -0.5, "-1", "\u22122", "(3)", "1-", "-1,000"])
@pytest.mark.parametrize("name", ["Quantity", "qty", "Lineitem quantity", "Anzahl", "Net items sold"])
def test_a_negative_quantity_is_no_purchase(name, returned):
    others = [1, 0, None] if not isinstance(returned, str) else ["1,000", "-", ""]
    export = LINES.assign(**{name: np.resize(np.array([returned, *others], object), len(LINES))})
    events = read_events(export, "topn")
    assert pairs(events) == expected(rows=LINES.index % 4 > 0)
    assert list(events.dropped) == ["negative quantities"]
    assert not read_events(export, "topn", "quantity=none").dropped
    assert not read_events(export, "topn", rules=3).dropped


def test_sales_that_are_written_as_negative_are_asked_about():
    with pytest.raises(InputError, match="--columns quantity=none"):
        read_events(LINES.assign(qty=np.where(LINES.index % 9, -1, 50)), "topn")


def test_a_query_skips_what_training_skips_and_still_gets_an_answer():
    query = pd.DataFrame(
        {"session": [1, 1, 1, 2], "item": [*"abcd"], "event": ["view", "refund", "buy", "impression"]}
    )
    table = read_events(query.assign(quantity=[1, 1, -1, 1]), "queries").table
    assert table[["session", "item"]].to_numpy().tolist() == [["1", "a"], ["1", ""], ["1", ""], ["2", ""]]


@pytest.mark.parametrize("model", ["gat", "topn/pop"])
@pytest.mark.parametrize("kind", ["hours", "plays"])
def test_amounts_are_no_ratings(model, kind):
    hours = np.random.default_rng(0).lognormal(1.5, 1.7, len(LINES))
    export = LINES.assign(rating=hours.round(1) if kind == "hours" else np.ceil(hours / 3))
    with pytest.raises(InputError, match="add --task topn --columns rating=none"):
        report(export, model)
    assert report(export, "topn/pop", "rating=none").rows == len(LINES)
    assert report(export, model, scale="any", liked=2).rows == len(LINES)


@pytest.mark.parametrize("grades", [np.arange(101), np.arange(-100, 101) / 10, [1, 2, 3, 4, 5] * 9 + [999]])
def test_a_fine_scale_or_a_typo_is_no_amount(grades):
    ratings = np.random.default_rng(0).choice(grades, len(LINES))
    assert report(LINES.assign(rating=ratings), "gat").rows == len(LINES)
