import pickle

import fsspec
import numpy as np
import pandas as pd
import pytest

from gpan.catalog.data import infer_task, load
from gpan.catalog.models import configure
from gpan.core.errors import InputError

POP, MEAN = configure("pop"), configure("mean")


@pytest.fixture
def clicks():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "visitor": rng.integers(20, size=900),
            "item": rng.choice(["007", "7", "0", "NA", "0439893577", "12345678901234567890"], 900),
            "event": rng.choice(["view", "cart", "buy"], 900),
            "time": 1_700_000_040 + 60 * np.arange(900),
        }
    )


def report(data, config=POP, **options):
    return load(data, config, **options).split(config).report


@pytest.mark.parametrize("config", [POP, MEAN], ids=["sessions", "ratings"])
def test_every_form_has_one_fingerprint(tmp_path, clicks, config):
    frame = clicks.assign(rating=1 + clicks["visitor"] % 8 / 2) if config is MEAN else clicks
    dated = frame.assign(time=pd.to_datetime(frame["time"], unit="s")).sample(frac=1, random_state=0)
    frame.to_csv(tmp_path / "a.csv.gz")
    dated.to_parquet(tmp_path / "b.parquet")
    dated.to_csv(tmp_path / "c.txt", sep=";", decimal=",", encoding="utf-16", date_format="%d/%m/%Y %H:%M")
    reports = [report(data, config) for data in (frame, *tmp_path.iterdir())]
    assert {(r.fingerprint, r.rows, r.items) for r in reports} == {(reports[0].fingerprint, 900, 6)}
    assert {infer_task(path) for path in tmp_path.iterdir()} == {reports[0].task}


@pytest.mark.parametrize("kinds", ["view, Cart", ["view", "cart"]])
def test_settings_reach_the_reader(clicks, kinds):
    found = report(clicks, configure("pop", {"data.event_types": kinds, "data.idle_minutes": 10_000}))
    assert found.dropped == {"other event types": (clicks["event"] == "buy").sum()}
    assert found.notes["sessions"].startswith("20,")


def test_a_ready_made_test_part(clicks):
    later = pd.DataFrame({"session": [1, 1, 1, 2], "item": ["7", "new", "007", "7"]})
    found = report(clicks, test=later)
    assert (found.rows, found.examples["test"]) == (904, 2)


def test_a_benchmark_folder(tmp_path):
    (tmp_path / "all_train_seq.txt").write_bytes(pickle.dumps([[1, 2, 9], [2, 1], [9, 1]]))
    (tmp_path / "test.txt").write_bytes(pickle.dumps(([[1, 2, 9]], [5])))
    assert infer_task(tmp_path) == "sessions"
    assert report(tmp_path).examples == {"train": 3, "val": 1, "test": 1}
    with pytest.raises(InputError, match="holds sessions, and mean is a model for ratings"):
        load(tmp_path, MEAN)


def test_names():
    assert [infer_task(name) for name in ("demo", "Tmall", "amazon-toys")] == [
        "sessions",
        "sessions",
        "ratings",
    ]
    assert [report("Demo", config).task for config in (POP, MEAN)] == ["sessions", "ratings"]


@pytest.mark.parametrize(
    ("data", "config", "options", "message"),
    [
        ("diginetika", POP, {}, "Did you mean 'diginetica'"),
        ("amazon_toys", MEAN, {}, "Did you mean 'amazon-toys'"),
        ("exports/clicks.csv", POP, {}, "exports/clicks.csv is missing"),
        ("exports/stars.csv", MEAN, {}, "exports/stars.csv is missing"),
        ("", POP, {}, "name is empty"),
        ("tmall", MEAN, {}, "tmall holds sessions.*such as gpan"),
        ("amazon-music", POP, {}, "amazon-music holds ratings.*such as gat"),
        ("demo", POP, {"test": "later.csv"}, "neither --test nor --columns"),
    ],
)
def test_wrong_data(data, config, options, message):
    with pytest.raises(InputError, match=message):
        load(data, config, **options)


@pytest.mark.parametrize("config", [POP, MEAN], ids=["sessions", "ratings"])
def test_credentials_in_a_url_reach_no_report(clicks, config):
    url = "memory://ann:hunter2@bucket/log.csv"
    fsspec.filesystem("memory").pipe(url, clicks.assign(rating=1 + clicks.index % 5).to_csv().encode())
    found = report(url, config)
    assert found.source == "memory://bucket/log.csv" and "hunter2" not in str(found)
