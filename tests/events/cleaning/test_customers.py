"""The bot rule takes no customer, however loyal, and still takes the ids that are no one person."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

from gpan.catalog.data import load
from gpan.catalog.models import configure, in_task
from tests.logs import DAY, START

ITEMS, WEEK = 400, 7 * DAY


@cache
def shop():
    """300 customers who come twice in two months, and look at three items each time."""
    rng = np.random.default_rng(0)
    visit = np.arange(600).repeat(3)
    time = START + rng.integers(60 * DAY, size=600)[visit] + np.tile([0, 45, 110], 600)
    return pd.DataFrame(
        {"user": (visit // 2).astype(str), "item": rng.integers(ITEMS, size=1800), "time": time}
    )


def one(items, times, **columns):
    return pd.DataFrame({"user": "one", "item": np.asarray(items) % ITEMS, "time": START + times, **columns})


def bots(table, task="topn", **settings):
    config = configure(in_task("pop", task), {f"data.{key}": value for key, value in settings.items()})
    return load(table, config).dropped["bots"]


def with_shop(rows):
    table = pd.concat([shop(), rows], ignore_index=True)
    return table.fillna({"event": "click", "order_id": table["time"], "rating": 3})


def lines(orders, size, seconds_apart=0):
    """Weekly orders, whose lines are written at once or one by one."""
    line = np.arange(orders * size)
    return one(line, line // size * WEEK + line % size * seconds_apart)


COUNT = np.arange(2000)
SITTING = np.cumsum(np.random.default_rng(0).choice([0, 1, 1, 2, 3, 5, 12], 100))
CUSTOMERS = {
    "eight orders of four lines": lines(8, 4),
    "a wholesaler's two orders": lines(2, 320),
    "a wholesaler's eight orders": lines(8, 390),
    "lines that are written 5 ms apart": lines(2, 320, 0.005),
    "lines that a till scans": lines(2, 320, 1).assign(order_id=COUNT[:640] // 320),
    "a click and a watch at one time": one(
        COUNT[:64] // 2, COUNT[:64] // 2 * 900, event=["click", "watch"] * 32
    ),
    "a weekly subscriber": one([7] * 52, COUNT[:52] * WEEK),
    "a subscriber to two items": one(COUNT[:104] % 2, COUNT[:104] // 2 * WEEK),
    "a song on repeat, all day": one([7] * 400, COUNT[:400] * 200),
    "an album on repeat, for weeks": one(COUNT % 12, COUNT // 40 * DAY + COUNT % 40 * 200),
    "a hundred films in a sitting": one(COUNT[:100], SITTING),
    "two hundred ratings in a sitting": one(COUNT[:200], COUNT[:200] * 4, rating=COUNT[:200] % 5 + 1),
    "a daily customer": one(COUNT[:365], COUNT[:365] * DAY),
}


@pytest.mark.parametrize("kind", CUSTOMERS)
def test_a_customer_whom_the_earlier_rules_dropped_is_kept(kind):
    table = with_shop(CUSTOMERS[kind])
    assert bots(table) == bots(table, "sessions") == 0
    assert bots(table, rules=3) == len(CUSTOMERS[kind])


@pytest.mark.parametrize("times", ["dates", "none"])
@pytest.mark.parametrize(
    "kind", ["a wholesaler's two orders", "a weekly subscriber", "an album on repeat, for weeks"]
)
def test_a_customer_is_kept_without_exact_times(kind, times):
    table = with_shop(CUSTOMERS[kind])
    if times == "dates":
        assert bots(table.assign(time=table["time"] // DAY * DAY)) == 0
    else:
        assert bots(table.assign(order_id=pd.factorize(table.pop("time"))[0])) == 0


GUESTS = np.random.default_rng(1).integers(ITEMS, size=900)
BOTS = {
    "a crawler": one(COUNT[:80], COUNT[:80] * 0.7),
    "a crawler with a session id": one(COUNT[:80], COUNT[:80], session_id=1),
    "a crawler that rests": one(COUNT[:120], COUNT[:120] // 20 * WEEK + COUNT[:120] % 20),
    "a slow crawler": one(COUNT[:700], COUNT[:700] * 8),
    "a page that reloads": one([7] * 60, COUNT[:60] * 60),
    "two pages that reload": one(COUNT[:60] % 2, COUNT[:60] * 10),
    "an id that guests share": one(GUESTS, COUNT[:900] * 5000),
    "a flood at one time": one(np.arange(2400), np.arange(2400) // ITEMS),
}


@pytest.mark.parametrize("kind", BOTS)
def test_an_id_that_is_no_one_person_is_dropped(kind):
    table = with_shop(BOTS[kind])
    if "session_id" in table:
        table["session_id"] = table["session_id"].fillna(table["time"])
    assert bots(table) == len(BOTS[kind])


def test_an_id_that_guests_share_is_told_by_its_orders_where_times_are_dates():
    table = with_shop(BOTS["an id that guests share"])
    assert bots(table.assign(order_id=table["time"], time=table["time"] // DAY * DAY)) == len(GUESTS)


@pytest.mark.parametrize("task", ["sessions", "topn"])
@pytest.mark.parametrize("file", ["store-events.csv.xz", "ta-feng.csv.xz"])
def test_a_real_shop_loses_no_customer(real_data, file, task):
    assert bots(real_data / "logs" / file, task) == 0
