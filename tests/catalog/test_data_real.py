"""The public data sets, each beside a reading of its own with pandas."""

import json

import numpy as np
import pandas as pd
import pytest

from gpan.catalog.data import infer_task, load
from gpan.catalog.models import configure
from gpan.events.splits import group_lengths
from tests.ingest.frames import read_events


@pytest.mark.parametrize(
    ("name", "train", "test", "items"),
    [
        ("diginetica", 719_470, 60_858, 43_097),
        ("tmall", 351_268, 25_898, 40_727),
        ("nowplaying", 825_304, 89_824, 60_416),
    ],
)
def test_the_papers_table_1(real_data, name, train, test, items):
    """The paper counts the padding id as an item on the last two."""
    config = configure("pop", {"data.validation": 0})
    report = load(name, config).split(config).report
    assert (report.examples, report.items) == ({"train": train, "val": 0, "test": test}, items)


def otto(path):
    return pd.json_normalize(list(map(json.loads, path.read_text().splitlines())), "events", "session")


def retailrocket(path):
    rows = pd.read_csv(path).sort_values("timestamp", kind="stable")
    pauses = (rows.groupby("visitorid")["timestamp"].diff() > 1_800_000).groupby(rows["visitorid"]).cumsum()
    return rows.assign(visit=rows["visitorid"] * 100 + pauses)


@pytest.mark.parametrize(
    ("file", "reader", "session", "item", "order"),
    [
        (
            "diginetica-item-views.csv",
            lambda p: pd.read_csv(p, sep=";"),
            "session_id",
            "item_id",
            ["eventdate", "timeframe"],
        ),
        ("yoochoose-clicks.dat", lambda p: pd.read_csv(p, header=None), 0, 2, [1]),
        ("session-rec-train.txt", pd.read_table, "SessionId", "ItemId", ["Time"]),
        ("session-rec-test.txt", pd.read_table, "SessionId", "ItemId", ["Time"]),
        ("otto.jsonl", otto, "session", "aid", ["ts"]),
        ("retailrocket-events.csv", retailrocket, "visit", "itemid", ["timestamp"]),
    ],
)
def test_every_session_of_a_raw_log(real_data, file, reader, session, item, order):
    path, expected = real_data / "logs" / file, {}
    rows = reader(path).sort_values(order, kind="stable")
    for key, click in zip(rows[session], rows[item], strict=True):
        expected[key] = [*expected.pop(key, []), str(click)]
    expected = [clicks for clicks in expected.values() if len(clicks) > 1]

    def read(rules):
        past = load(
            path, configure("pop", {"data.test": 0, "data.duplicates": "keep", "data.rules": rules})
        ).past
        return [
            part.tolist() for part in np.split(past.item_ids[past.items], group_lengths(past).cumsum()[:-1])
        ]

    assert infer_task(path) == "sessions"
    assert read(3) == expected  # these rules leave equal times in the file's order
    assert sorted(map(sorted, read(4))) == sorted(map(sorted, expected))


@pytest.mark.parametrize(
    ("file", "first"),
    [("logs/amazon-2018-magazines.csv", "item user"), ("amazon-music/rating.zip", "user item")],
)
def test_amazons_files(real_data, file, first):
    expected = pd.read_csv(real_data / file, names=[*first.split(), "rating", "time"], dtype={"item": str})
    expected["time"] *= 10**9
    assert infer_task(real_data / file) == "ratings"
    assert read_events(real_data / file, "ratings").table.to_dict("list") == expected.to_dict("list")
