"""What a night's data can do to a retraining. The models only count, so that each night is quick."""

import json
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient

import gpan
from gpan.catalog.data import load
from gpan.catalog.models import configure
from gpan.core.intervals import PerExampleMetric
from gpan.events.holdout import hold_out
from gpan.events.learned import LearnedEvents
from gpan.tracking.connection import open_client, tracking_uri
from gpan.tracking.registry import Registry
from gpan.tracking.store import DESCRIPTION, TrackingStore
from gpan.workflows.baselines import versus_best_baseline
from tests.commands import free_port
from tests.items.shop import table
from tests.logs import DAY, START, day, stars
from tests.topn.toys import groceries

OLD = 3000
COLUMNS = "user=who,item=what,time=at"
BASKETS = groceries(items=240).assign(user=lambda e: "u" + e["user"].astype(str))
BASKETS["item"] = "i" + BASKETS["item"].astype(str)
IS_NEW = BASKETS.index >= OLD


def exported(events):
    """Under names that gpan does not know."""
    return events.rename(columns={"user": "who", "item": "what", "time": "at"})


def first_night(name, events, **options):
    decision = gpan.retrain(name, events, cpus=1, **options)
    assert decision.promoted, decision
    return name


@pytest.fixture(scope="module")
def grocer():
    """The champion is a baseline itself. No test that takes it may promote another."""
    options = {"model": "personal", "task": "topn", "items": table(), "columns": COLUMNS}
    return first_night("grocer", exported(BASKETS[:OLD]), **options)


@pytest.fixture(scope="module")
def critic():
    return first_night("critic", stars()[:OLD], model="personal", task="topn")


@pytest.fixture(scope="module")
def visits():
    return first_night("visits", day(0), model="recent")


def test_a_model_that_equals_the_best_baseline_stays_fresh_and_keeps_its_columns():
    name = first_night("level", exported(BASKETS[:OLD]), model="personal", task="topn", columns=COLUMNS)
    for version, rows in ((2, 3500), (3, 4000)):
        night = gpan.retrain(name, exported(BASKETS[:rows]), cpus=1)
        assert (night.champion, night.lag_seconds, night.metrics["gain/personal"]) == (version, 0, 0)
        assert "is level with personal" in night.reason
    assert gpan.retrain(name, BASKETS, columns="").decision == "unchanged"


def mostly(column, value):
    return table().assign(**{column: table()[column].where(table().index < 20, value)})


@pytest.mark.parametrize(
    ("items", "cause"),
    [
        (table()[:20], "has 20 rows, where the champion's had 240"),
        (mostly("item", "x" + table()["item"]), "20 rows for items of the log"),
        (table().assign(category=""), "0 cells of category in the column category"),
        (table().drop(columns="price"), "column price"),
        (table().rename(columns={"category": "kind"}), "column category"),
        (table().assign(price="ask us"), "column price"),
        (mostly("category", ""), "20 filled cells in the column category"),
        (mostly("title", ""), "20 filled cells in the column title"),
        (table().assign(category="Uncategorized"), "column category"),
        (table().assign(price=0), "column price"),
    ],
)
def test_a_damaged_item_table_is_refused(grocer, items, cause):
    night = gpan.retrain(grocer, exported(BASKETS), items=items)
    assert (night.decision, night.version, night.champion) == ("data_shrank", None, 1)
    assert cause in night.reason


def test_an_item_table_may_change_as_shops_do(grocer):
    items = table(30, 300, seed=1).rename(columns=str.title).assign(brand=["a", "b"] * 135)
    assert gpan.retrain(grocer, exported(BASKETS[: OLD + 3]), items=items).decision == "too_few_events"


@pytest.mark.parametrize(
    "users",
    ["shop-" + BASKETS["user"], BASKETS["user"].str.upper(), BASKETS["user"].mask(IS_NEW, lambda u: "x" + u)],
    ids=["prefix", "capitals", "new rows alone"],
)
@pytest.mark.parametrize("rows", [slice(OLD + 40), slice(None), slice(OLD, None)], ids=str)
def test_renamed_users_are_refused(grocer, users, rows):
    night = gpan.retrain(grocer, exported(BASKETS.assign(user=users)[rows]))
    assert (night.decision, night.version, night.champion) == ("users_changed", None, 1)


def test_a_shop_whose_customers_are_mostly_new_each_night_is_not_refused():
    rng = np.random.default_rng(0)
    visit = np.arange(4000) // 4
    user = np.where(rng.random(1000) < 0.1, rng.integers(np.arange(1, 1001)), np.arange(1000))[visit]
    events = BASKETS.assign(user=user)
    name = first_night("passers-by", events[:OLD], model="pop", task="topn", overrides={"data.split": "time"})
    assert gpan.retrain(name, events, cpus=1).version == 2


@pytest.mark.parametrize("model", ["topn/pop", "bias"])
@pytest.mark.parametrize("timed", [False, True])
def test_where_the_last_users_are_all_new_the_holdout_is_cut_as_in_training(model, timed):
    events = stars().sort_values("user", kind="stable").assign(time=lambda e: START + 61 * np.arange(len(e)))
    log = load(events if timed else events.drop(columns="time"), config := configure(model))
    holdout = hold_out(log, None, None, None)
    assert np.array_equal(
        np.sort(holdout.log.test.pairs()), np.sort(log.test.pairs()[-len(holdout.positions) :])
    )
    data = holdout.log.split(config)
    assert min((part.user >= 0).double().mean() for part in (data.val, data.test)) > 0.95


@pytest.mark.parametrize("timed", [False, True])
def test_on_the_night_when_repeats_begin_to_count_the_old_ones_are_not_new(timed):
    events = BASKETS if timed else BASKETS.drop(columns="time")
    before = load(events[:OLD], configure("topn/pop", {"data.repeats": "drop"}))
    tonight = load(events[: OLD + 100], configure("topn/pop", {"data.repeats": "keep"}))
    new = LearnedEvents.of(before.events, with_test=True).new_among(tonight.events)
    last_learned = events[:OLD].drop_duplicates(["user", "item"]).index[-1]
    assert hold_out(tonight, new, None, None).positions.tolist() == list(range(last_learned + 1, OLD + 100))


@pytest.mark.parametrize(("dislikes", "likes"), [(1, 0), (60, 0), (60, 2)])
def test_a_night_of_dislikes_has_too_few_events(critic, dislikes, likes):
    events = stars()[: OLD + dislikes + likes].copy()
    events.loc[OLD:, "rating"] = [1] * dislikes + [5] * likes
    night = gpan.retrain(critic, events)
    assert (night.decision, night.version) == ("too_few_events", None)


@pytest.mark.parametrize("sound", [0, 40])
@pytest.mark.parametrize("first", [0, 200], ids=["whole log", "rolling export"])
def test_a_night_of_ratings_on_another_scale_fails_and_says_why(critic, cli, tmp_path, sound, first):
    events = stars()[first : OLD + 200].copy()
    events.loc[OLD + sound :, "rating"] *= 20
    events.to_csv(tmp_path / "log.csv", index=False)
    status, out, err = cli.run("retrain", critic, "--data", tmp_path / "log.csv", "--json")
    assert (status, json.loads(out)["decision"]) == (1, "rows_dropped")
    assert f"{200 - sound} more rows were dropped and only {sound} kept" in err
    assert "on a scale of 1 to 5" in err


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({"item": None}, "missing ids"),
        ({"time": lambda rows: rows["time"] + 20_000 * DAY}, "stray times"),
        ({"session": lambda rows: [f"own-{n}" for n in range(len(rows))]}, "one-click sessions"),
    ],
)
def test_a_night_that_loses_its_clicks_fails(visits, damage, cause):
    events = pd.concat([day(0), day(1, 12).assign(**damage)])
    night = gpan.retrain(visits, events)
    assert (night.decision, night.failed, cause in night.reason) == ("rows_dropped", True, True)
    assert not gpan.retrain(visits, events, accept_change=True).failed


def test_a_night_on_which_everyone_is_a_guest_fails(grocer):
    night = gpan.retrain(grocer, exported(BASKETS.assign(user=BASKETS["user"].mask(IS_NEW, "0"))))
    assert (night.decision, "guests" in night.reason) == ("rows_dropped", True)


def test_copies_and_old_rows_that_a_new_setting_drops_are_no_loss(visits, critic):
    assert not gpan.retrain(visits, pd.concat([day(0), day(0), day(1, 3)])).failed
    assert not gpan.retrain(critic, stars()[: OLD + 3], overrides={"data.scale": "3..5"}).failed


def test_the_registry_may_be_another_store(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", uri := f"sqlite:///{tmp_path}/registry.db")
    name = first_night("elsewhere", day(0), model="recent")
    assert int(MlflowClient(uri, uri).get_model_version_by_alias(name, "champion").version) == 1
    assert not MlflowClient(tracking_uri(), tracking_uri()).search_registered_models(f"name = '{name}'")
    assert gpan.recommend(f"models:/{name}@champion", [["3"]], k=1)["item"].tolist() == ["3"]


def test_a_registry_server_is_refused_for_files_on_this_disk(monkeypatch):
    with closing(TrackingStore()) as store:
        registry = Registry(store, "nowhere")
        registry.check_source()
        monkeypatch.setenv("MLFLOW_REGISTRY_URI", f"http://127.0.0.1:{free_port()}")
        with pytest.raises(gpan.InputError, match="a folder on this machine"):
            registry.check_source()


@pytest.mark.parametrize("uri", ["databricks", "databricks-uc://profile", "nosuch://registry"])
def test_a_registry_that_cannot_work_is_refused_before_the_data_is_read(cli, monkeypatch, uri):
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", uri)
    assert "MLFLOW_REGISTRY_URI" in cli.refusal("retrain", "nowhere", "--data", "missing.csv")


@pytest.mark.parametrize(
    ("model", "events", "baseline", "claim"),
    [
        ("personal", BASKETS, "pop", "beats"),
        ("topn/pop", BASKETS, "personal", "is worse than"),
        ("mean", stars(), "bias", "is worse than"),
    ],
)
def test_training_says_whether_it_beat_its_best_baseline(cli, tmp_path, model, events, baseline, claim):
    events.to_csv(tmp_path / "log.csv", index=False)
    command = ["train", model, "--data", tmp_path / "log.csv", "--cpus=1", "--name", model.replace("/", "-")]
    result = cli.json(*command)
    versus = result["versus_baseline"]
    key = f"test/{versus['metric']}"
    difference = abs(result["metrics"][key] - result["baselines"][baseline][key])
    assert (versus["baseline"], versus["beats"]) == (baseline, claim == "beats")
    assert versus["low"] < versus["gain"] < versus["high"]
    assert versus["gain"] == pytest.approx(difference if versus["beats"] else -difference, abs=1e-6)
    assert f"The model {claim} its best baseline, {baseline}" in versus["text"]
    assert f"{versus['low']:+.4f} to {versus['high']:+.4f}" in versus["text"]
    assert versus["text"] in cli.text(*command)
    assert open_client().get_run(result["run_id"]).data.tags[DESCRIPTION] == versus["text"]


@pytest.mark.parametrize(("units", "claim"), [(400, "does not clearly beat"), (5, "too few to tell")])
def test_no_gain_is_claimed_that_the_sample_could_explain(units, claim):
    def outcomes(values):
        return PerExampleMetric(np.resize(values, units), np.arange(units), 0.0)

    versus = versus_best_baseline("hit_at_20", 1, outcomes([1.0, 0.0]), {"pop": outcomes(0.49)})
    assert (versus["beats"], claim in versus["text"], versus["low"] is None) == (False, True, units == 5)
