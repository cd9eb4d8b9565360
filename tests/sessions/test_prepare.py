from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpan.catalog.models import configure
from gpan.core.errors import InputError
from gpan.events.events import MINUTE, Events
from gpan.tasks.sessions.config import SessionDataConfig
from gpan.tasks.sessions.log import prepare, sessionize

EVENT = st.fixed_dictionaries(
    {
        "who": st.integers(0, 4),
        "item": st.sampled_from("abcdef"),
        "time": st.integers(0, 12).map(lambda n: n * 15 * MINUTE),
        "order": st.integers(0, 3).map(float),
    }
)


def table(rows, owner="session"):
    return pd.DataFrame(rows).rename(columns={"who": owner})


def events(rows):
    item, ids = pd.factorize(rows["item"].to_numpy(object))
    columns = {
        name: rows[name].to_numpy() for name in sorted(rows, key=lambda name: name not in ("session", "user"))
    } | {"item": item}
    found = Events("shop", columns, pd.Index(np.arange(1000)), ids)
    found.sort_by_time()
    return found


def prepared(rows, config, test=None, dropped=None):
    log = prepare([events(own) for own in (rows, test) if own is not None], config)
    return replace(log, dropped={**(dropped or {}), **log.dropped}, raw=True)


def spelled(sessions):
    return pd.Series(sessions.item_ids[sessions.items]).groupby(sessions.owners).agg("".join).tolist()


def visits(rows, idle_minutes):
    return spelled(sessionize(events(rows), idle_minutes))


def shop(sessions, days, seed=0):
    rng = np.random.default_rng(seed)
    who = rng.integers(sessions, size=3 * sessions)
    time = rng.integers(days * 1440 * MINUTE, size=sessions)[who] + rng.integers(20 * MINUTE, size=len(who))
    return table(
        {"who": who, "item": [chr(0x4E00 + int(n)) for n in 150 * rng.random(len(who)) ** 3], "time": time}
    )


def slow_visits(rows, owner):
    rows = [row | {"line": line} for line, row in enumerate(rows)]
    rows.sort(key=lambda row: (row.get("time", 0), row.get("order", 0)))
    sessions, current = [], {}
    for place, row in enumerate(rows):
        last = current.get(row["who"])
        if not last or (owner == "user" and row.get("time", 0) - last[-1].get("time", 0) > 30 * MINUTE):
            current[row["who"]] = []
            sessions.append(current[row["who"]])
        current[row["who"]].append(row | {"place": place if "time" in row else row["line"]})
    sessions.sort(key=lambda session: max(row["place"] for row in session))
    return ["".join(row["item"] for row in session) for session in sessions]


@settings(max_examples=150)
@given(
    st.lists(EVENT, min_size=1, max_size=25),
    st.sampled_from(["session", "user"]),
    st.sets(st.sampled_from(["time", "order"])),
)
def test_sessions_match_a_plain_loop(rows, owner, absent):
    rows = [{key: value for key, value in row.items() if key not in absent} for row in rows]
    assert visits(table(rows, owner), 30) == slow_visits(rows, owner)


def test_the_pause_that_cuts_is_a_setting():
    rows = table({"who": 0, "item": list("abc"), "time": [0, 30 * MINUTE, 60 * MINUTE + 1]}, "user")
    assert [visits(rows, idle) for idle in (29, 30, 31)] == [
        list("abc"),
        ["ab", "c"],
        ["abc"],
    ]


@pytest.mark.parametrize("days", [2, 730])
def test_the_latest_tenth_of_whole_sessions_is_the_test_part(days):
    rows = shop(500, days)
    by_end = rows.sort_values("time").groupby("session").agg(end=("time", "max"), items=("item", "".join))
    longer = [items for items in by_end.sort_values("end")["items"] if len(items) > 1]
    log = prepared(rows, SessionDataConfig())
    assert spelled(log.past) + spelled(log.test) == longer
    assert len(spelled(log.test)) == round(len(longer) / 10)


def test_a_test_period_in_days():
    rows = table({"who": np.repeat(range(4), 2), "item": list("abcdefgh")})
    rows["time"] = np.array([0, 0, 0, 2, 2, 3, 3, 3]) * 1440 * MINUTE
    assert spelled(prepared(rows, SessionDataConfig(test_days=1)).test) == ["ef", "gh"]
    with pytest.raises(InputError, match=r"Lower data\.test_days"):
        prepared(rows, SessionDataConfig(test_days=4))
    with pytest.raises(InputError, match="needs times"):
        prepared(rows.drop(columns="time"), SessionDataConfig(test_days=1))


@pytest.mark.parametrize("validation", [0, 0.1, 0.4])
@pytest.mark.parametrize("given_test", [None, shop(40, 1, seed=1)], ids=["split", "ready-made"])
def test_every_row_is_kept_or_counted(validation, given_test):
    rows, config = shop(300, 9), configure("pop", {"data.validation": validation, "data.min_item_count": 5})
    log = prepared(rows, config.data, given_test, {"other event types": 7})
    data = log.split(config)
    parts = [part for part in (data.train, data.val, data.test) if part]
    kept = sum(len(part) + len(part.session.unique()) for part in parts)
    assert len(data.report.dropped) == 3
    assert kept + sum(data.report.dropped.values()) == data.report.rows
    assert data.report.rows == len(rows) + 7 + (0 if given_test is None else len(given_test))
    assert len(data.test) == sum(len(session) - 1 for session in spelled(log.test))

    past = spelled(log.past)
    train = past[: len(past) - round(validation * len(past))]
    counts = Counter("".join(train))
    frequent = [[item for item in session if counts[item] >= 5] for session in train]
    assert set(data.vocabularies["items"].ids) == {item for s in frequent if len(s) > 1 for item in s}


def test_the_fingerprint_follows_the_events_alone():
    rows = shop(200, 5)

    def digest(rows, **settings):
        config = configure("pop", {f"data.{key}": value for key, value in settings.items()})
        return prepared(rows, config.data).split(config).report.fingerprint

    renumbered = rows.assign(session=999 - rows["session"]).sample(frac=1, random_state=0)
    assert digest(rows) == digest(renumbered) == digest(rows, validation=0, test=0.3, min_item_count=2)
    assert digest(rows) != digest(rows[1:])


@pytest.mark.parametrize(("owner", "remedy"), [("session", "--columns"), ("user", "data.idle_minutes")])
def test_only_one_click_sessions(owner, remedy):
    with pytest.raises(InputError, match=f"one-click sessions leaves nothing.*{remedy}"):
        prepared(table({"who": [0, 1], "item": ["a", "b"]}, owner), SessionDataConfig())


def test_a_test_part_from_before_training_is_pointed_out():
    assert "too good" in prepared(shop(50, 9), SessionDataConfig(), shop(9, 1)).notes["test"]
