"""A dirty log gives the clean one's data, and the report says what was dropped."""

import time
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpan.catalog.data import load
from gpan.catalog.models import configure
from gpan.core import sorting
from gpan.core.errors import InputError
from gpan.events import moments
from gpan.events.cleaning import bots, duplicates
from gpan.events.cleaning.config import CleaningConfig
from gpan.events.cleaning.rules import clean
from gpan.events.events import SECOND, Events
from tests.logs import DAY, START, day, days, visitor

CLEAN = days(3)
YEAR = 365 * DAY


def report(table, **settings):
    config = configure("pop", {f"data.{key}": value for key, value in settings.items()})
    return load(table, config).split(config).report


def plus(*rows):
    return pd.concat([CLEAN, *rows], ignore_index=True)


def shifted(seconds, sessions=200):
    rows = day(5, sessions)
    return rows.assign(time=rows["time"] + seconds)


def paced(name, pauses, items=None):
    items = np.arange(len(pauses)) % 60 if items is None else items
    return pd.DataFrame({"session": name, "item": items, "time": START + np.cumsum(pauses)})


DIRT = {
    "a crawler": ("bots", [visitor("crawler", 50_000, 2 * DAY, 1)], "'crawler' (50,000 events"),
    "a slow crawler": ("bots", [visitor("slow", 900, 2 * DAY, 40)], "'slow'"),
    "a crawler of uneven pace": ("bots", [paced("c", np.tile([0.2, 0.9, 1.3, 1.1, 9], 40))], "faster"),
    "a reloader": ("bots", [visitor("f5", 60, 2 * DAY, 30, items=1)], "reloading"),
    "many small bots": ("bots", [visitor(f"b{n}", 30 + n, DAY, 1) for n in range(200)], "and 197 more"),
    "a shared id": ("bots", [day(1, 200).assign(session="0", time=lambda t: t["time"] + 1)], "session '0'"),
    "null sessions": ("missing ids", [day(1, 20).assign(session="null")], "'null' in session is no id"),
    "null items": ("missing ids", [CLEAN[:9].assign(item="NULL")], "'NULL' in item"),
    "every row twice": ("duplicates", [CLEAN], "session '0-0'"),
    "one day three times": ("duplicates", [day(1), day(1)], "session '1-0'"),
    "one row of 2099": ("stray times", [CLEAN[-1:].assign(time=4_070_000_000)], "2098-12-21"),
    "a clock years ahead": ("stray times", [shifted(2 * YEAR)], "session '5-0'"),
    "a clock years behind": ("stray times", [shifted(-20 * YEAR, 30)], "2003-"),
    "a device whose year is wrong": (
        "stray times",
        [days(3, 30).assign(session=lambda t: "x" + t["session"], time=lambda t: t["time"] + YEAR)],
        "2024-11",
    ),
    "a few rows months ahead": ("stray times", [shifted(60 * DAY, 4)], "2024-01"),
}


@pytest.mark.parametrize("kind", DIRT)
def test_dirt_is_dropped_counted_and_named_and_a_setting_keeps_it(kind):
    rule, rows, named = DIRT[kind]
    before, dirty = report(CLEAN), report(table := plus(*rows))
    assert (dirty.fingerprint, dirty.examples) == (before.fingerprint, before.examples)
    assert dirty.dropped == {rule: len(table) - len(CLEAN)}
    assert dirty.rows == len(table)
    assert named in dirty.notes[rule]
    assert rule not in report(table, **{rule.replace(" ", "_"): "keep"}).dropped


def test_a_visitor_id_that_many_share_is_dropped_though_pauses_cut_it_into_sessions():
    guests = pd.concat([day(n, 150) for n in range(3)]).assign(session="kiosk", time=lambda t: t["time"] + 1)
    assert report(plus(guests).rename(columns={"session": "visitor"})).dropped == {"bots": len(guests)}


def test_rows_of_the_future_are_dropped_from_a_log_that_ends_today():
    today = CLEAN.assign(time=CLEAN["time"] - CLEAN["time"].max() + int(time.time()))
    ahead = today[-50:].assign(time=lambda rows: rows["time"] + 3 * DAY)
    assert report(pd.concat([today, ahead])).dropped == {"stray times": 50}


def test_a_large_late_share_is_asked_about():
    table = plus(shifted(2 * YEAR, 700))
    with pytest.raises(InputError, match=r"rows are dated 2025-11.*session '5-0'.*stray_times=drop"):
        report(table)
    assert report(table, stray_times="drop").fingerprint == report(CLEAN).fingerprint


@pytest.mark.parametrize("sessions", [160, 900])
def test_days_of_ordinary_traffic_after_a_pause_are_no_strays(sessions):
    season = pd.concat([day(n, sessions) for n in (5, 6)]).assign(time=lambda t: t["time"] + YEAR)
    assert report(plus(season)).dropped == {}
    if sessions < 500:
        assert report(plus(season), stray_times="drop").dropped == {"stray times": len(season)}


def test_neither_a_visit_in_the_pause_nor_a_stray_before_it_costs_a_season():
    season = pd.concat([day(5, 150), day(6, 150)]).assign(time=lambda t: t["time"] + YEAR)
    table = plus(shifted(150 * DAY, 1).assign(session="off"), season, shifted(-20 * YEAR, 1))
    assert report(table).dropped == {"stray times": len(shifted(0, 1))}


@pytest.mark.parametrize("delays", [[0.02], [0.5], [0.001, 0.3, 0.6]], ids=str)
@pytest.mark.parametrize("owner", ["session", "user"])
def test_echoes_are_one_click_and_real_repeats_stay(delays, owner):
    table = CLEAN.rename(columns={"session": owner})
    echoed = pd.concat([table, *(table.assign(time=table["time"] + delay) for delay in delays)])
    found = report(echoed)
    assert found.fingerprint == report(table).fingerprint
    assert found.dropped == {"echoes": len(delays) * len(table)}
    assert "0-0" in found.notes["echoes"]
    assert report(echoed, duplicates="keep").dropped == report(echoed, rules=3).dropped == {}


def test_an_echo_has_a_step_of_its_own():
    echoed = plus(CLEAN.assign(time=CLEAN["time"] + 0.02)).sort_values("time")
    steps = echoed.assign(step=echoed.groupby("session").cumcount())
    assert load(steps, configure("pop"), columns="order=step").dropped["echoes"] == len(CLEAN)


def histories(lengths, gap):
    return pd.concat(visitor(f"u{n}", int(length), n, gap, 500) for n, length in enumerate(lengths))


LEGITIMATE = {
    "long histories": histories(np.random.default_rng(0).lognormal(4.5, 1, 150) + 20, 3600),
    "histories entered in one sitting": histories(np.random.default_rng(0).lognormal(4, 1, 150) + 20, 1),
    "one keen visitor": plus(visitor("keen", 200, DAY, 25)),
    "a pause of two months": plus(shifted(60 * DAY)),
    "an earlier season": plus(shifted(-YEAR)),
    "dates that were all shifted ahead": CLEAN.assign(time=CLEAN["time"] + 60 * YEAR),
    "repeats where times are days": CLEAN.assign(time=CLEAN["time"] // DAY * DAY),
    "repeats where times are minutes": CLEAN.assign(time=CLEAN["time"] // 60 * 60),
    "repeats that have the session's time": CLEAN.assign(
        time=CLEAN.groupby("session")["time"].transform("min")
    ),
    "repeats without times": CLEAN.drop(columns="time"),
    "a view and a cart in one second": plus(CLEAN[:50].assign(event="cart")).fillna({"event": "view"}),
    "a view and a cart 20 ms apart": plus(CLEAN.assign(event="cart", time=CLEAN["time"] + 0.02)).fillna(
        {"event": "view"}
    ),
    "the ids NA and 0": CLEAN.replace({"session": {"0-0": "NA", "0-1": "0"}}),
}


@pytest.mark.parametrize("kind", LEGITIMATE)
def test_what_people_do_is_left_alone(kind):
    assert report(LEGITIMATE[kind]).dropped == {}


@pytest.mark.parametrize("side_by_side", [False, True])
@pytest.mark.parametrize("kind", ["repeats where times are days", "repeats without times"])
def test_a_doubled_export_with_coarse_times_keeps_its_real_repeats(kind, side_by_side):
    table = LEGITIMATE[kind]
    doubled = table.loc[table.index.repeat(2)] if side_by_side else pd.concat([table, table])
    assert report(doubled).fingerprint == report(table).fingerprint


def test_exports_with_coarse_times_that_overlap_by_part_of_a_day():
    table = LEGITIMATE["repeats where times are minutes"]
    again = table[table["session"].isin(table["session"].unique()[-100:])]
    assert report(pd.concat([table, again])).dropped["duplicates"] == pytest.approx(len(again), rel=0.05)


def test_a_real_log_has_no_bots(real_data):
    for part in ("train", "test"):
        assert not report(real_data / f"logs/session-rec-{part}.txt").cleaned["bots"]


def test_a_session_that_is_kept_does_not_decide_a_figure():
    table = plus(visitor("giant", 5000, 3 * DAY, 1))
    found = report(table, bots="keep")
    assert found.examples["test"] < report(CLEAN).examples["test"] + 51
    assert found.notes["not scored"].startswith("4,949 clicks")
    assert report(table, bots="keep", max_share=1).examples["test"] > 4999


def test_a_log_of_nothing_but_dirt_is_refused():
    with pytest.raises(InputError, match="row 1: 'null' in session is no id"):
        report(CLEAN.assign(session="null"))


@given(
    st.lists(st.tuples(st.integers(0, 2), st.sampled_from([0, START, -1]), st.sampled_from([0.0, -0.0, 1.5])))
)
def test_the_fast_search_for_repeats_is_pandas(rows):
    table = pd.DataFrame(rows, columns=["a", "time", "c"]).astype({"a": "int32", "time": "int64", "c": float})
    table = table.sort_values("time")
    with patch.object(moments, "CHUNK_SIZE", 2), patch.object(sorting, "CHUNK_SIZE", 2):
        found = duplicates._repeats({name: table[name].to_numpy() for name in table})
    assert found.tolist() == table.duplicated().tolist()


def table_of(rows):
    """With numbers in the order of the rows, as a file's reader gives them."""
    owners, owner_ids = pd.factorize(rows["session"])
    items, item_ids = pd.factorize(rows["item"].astype(str))
    columns = {"session": owners, "item": items, "time": (rows["time"] * SECOND).to_numpy(np.int64)}
    return Events("log", columns, owner_ids, item_ids.to_numpy(object))


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 1), st.integers(0, 12)), min_size=1))
def test_the_fast_search_for_echoes_is_a_loop_over_all_pairs(rows):
    rows = sorted(((owner, item, quarter / 4) for owner, item, quarter in rows), key=lambda row: row[2])
    expected = [any(other[:2] == row[:2] and 0 < row[2] - other[2] < 0.75 for other in rows) for row in rows]
    table = table_of(pd.DataFrame(rows, columns=["session", "item", "time"]))
    with patch.object(moments, "CHUNK_SIZE", 2), patch.object(sorting, "CHUNK_SIZE", 2):
        found = duplicates.echoes(table, CleaningConfig())
    assert (found.rows.tolist() if found else [False] * len(rows)) == expected


def test_no_rule_depends_on_the_order_of_rows_with_one_time():
    """`pairs` reloads two pages of three items each, and what is usual comes from a sample of the log."""
    pairs = paced("pairs", np.tile([20, 0, 0], 60), np.repeat(np.arange(60) % 2, 3) + np.tile([0, 2, 4], 60))
    tied = CLEAN.assign(time=CLEAN["time"] // 250 * 250 + 1)
    log = pd.concat([tied, tied[:900], tied[:500].assign(time=tied["time"][:500] + 0.25), pairs])
    results = set()
    for seed in range(4):
        table = table_of(log.sample(frac=1, random_state=seed))
        with patch.object(bots, "SAMPLE_ROWS", 500):
            sample = table.owner_texts(bots._sample(table, np.arange(len(table.owner_ids)), 4))
            dropped, _ = clean(table, CleaningConfig())
        rows = zip(table.owner_texts(table.owners), table.item_ids[table.items], table.times, strict=True)
        results.add((*sorted(sample), *sorted(rows)))
        assert all(dropped[rule] for rule in ("duplicates", "echoes"))
        assert dropped["bots"] == len(pairs)
    assert len(results) == 1


@pytest.mark.parametrize("file", ["amazon-music/rating.zip", "amazon-toys/rating.zip"])
@pytest.mark.parametrize("model", ["pop", "mean"])
def test_real_histories_are_left_alone(real_data, file, model):
    table = pd.read_csv(real_data / file, names=["user", "item", "rating", "time"], dtype={"item": str})
    config = configure(model)
    log = load(table.rename(columns={"user": "session"}) if model == "pop" else table, config)
    assert not any(log.split(config).report.cleaned.values())
