"""The roles that a task could do without are handed on, and change nothing else."""

import pandas as pd
import pytest

from gpan.catalog.tables import event_table
from gpan.events.cleaning.config import CleaningConfig
from gpan.events.cleaning.rules import clean
from gpan.events.moments import sort_moments, ties_are_sets
from gpan.ingest.events import read_events


def table_of(columns, task, choice=None):
    table = event_table("log", read_events(pd.DataFrame(columns), task, choice))
    clean(table, CleaningConfig())
    if ties_are_sets(table):
        sort_moments(table)
    return table


def others(table, role):
    return [None if n < 0 else str(table.other_ids[n]) for n in table.columns[role]]


def test_a_session_keeps_its_user_and_the_names_of_its_types():
    log = {
        "session": [1, 1, 2],
        "user": ["u", "u", None],
        "item": [*"abc"],
        "event": ["View", "cart", "view"],
    }
    table = table_of(log, "sessions")
    assert (table.owner_role, table.is_basket, others(table, "user")) == ("session", False, ["u", "u", None])
    assert table.type_names == ("view", "cart")
    assert table.columns["type"].tolist() == [0, 1, 0]


@pytest.mark.parametrize("task", ["sessions", "topn", "ratings"])
def test_a_user_keeps_the_order_of_each_line(task):
    log = {"order_id": [7, 7, 8, None], "user": [*"uuvv"], "item": [*"abcd"], "rating": 4, "type": "buy"}
    table = table_of(log, task)
    assert (table.owner_role, table.is_basket, table.type_names) == ("user", True, ("buy",))
    assert others(table, "session") == ["7", "7", "8", None]
    assert "session" not in table_of(log, task, "session=none").columns


def test_visits_and_orders_are_told_apart():
    assert table_of({"InvoiceNo": [1, 1], "item": [*"ab"]}, "sessions").is_basket
    table = table_of({"order_id": [5, 6], "session_id": [1, 1], "user": "u", "item": [*"ab"]}, "topn")
    assert (table.is_basket, others(table, "session")) == (False, ["1", "1"])


@pytest.mark.parametrize(
    "more",
    [
        {"order_id": [1, 2, 3], "order_number": [4, 5, 6]},
        {"order_id": ["5.50107E+12"] * 3},
        {"order_id": [None, None, 3]},
        {"session_id": [1, 2, 3], "visit_id": [4, 5, 6]},
    ],
)
def test_an_extra_role_asks_nothing_and_changes_no_row(more):
    log = {"user": [*"uuv"], "item": [*"aab"], "timestamp": [1700000001, 1700000001, 1700000009]}
    plain, table = table_of(log, "topn"), table_of(log | more, "topn")
    assert pd.DataFrame(table.key_columns).equals(pd.DataFrame(plain.columns))
