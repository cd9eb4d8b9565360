"""Each benchmark runs, on tiny generated files that are laid out as the real ones are."""

import importlib
import re
import sys

import numpy as np
import pandas as pd
import pytest

from gpan.tasks.demos import generated_purchases
from tests.commands import ROOT
from tests.logs import days

QUICK = ["--set=model.dim=16", "--set=train.epochs=1"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for name in ("logs", "items", "movielens-1m"):
        (folder / name).mkdir()
    clicks = days(3, 150)
    clicks["session"] = pd.factorize(clicks["session"])[0] + 1
    clicks["time"] -= clicks["time"].min() % 86_400
    is_last_day = clicks["session"] > 300
    for name, part in (("train", clicks[~is_last_day]), ("test", clicks[is_last_day])):
        names = ["SessionId", "ItemId", "Time"]
        part.to_csv(folder / f"logs/session-rec-{name}.txt", sep="\t", header=names, index=False)

    time = pd.to_datetime(clicks["time"] - clicks["time"].min(), unit="s", origin="2021-01-10")
    store = pd.DataFrame({"visitor_id": clicks["session"] % 100, "session_id": clicks["session"]})
    store = store.assign(timestamp=time, event="view", sku=clicks["item"])
    bought = store.groupby("session_id").tail(1).assign(event="purchase")
    bought["timestamp"] += pd.Timedelta("5s")
    pd.concat([store, bought]).sort_values("timestamp").to_csv(
        folder / "logs/store-events.csv.xz", index=False
    )
    table = pd.DataFrame({"sku": range(70), "title": [f"Product {n}" for n in range(70)]})
    table["category"] = [f"Shop > Aisle {n // 10}" for n in range(70)]
    table.to_csv(folder / "items/store-products.csv", index=False)

    rows = generated_purchases(3000, 100, 200)
    lines = pd.DataFrame({"customer_id": rows.owners, "item_id": rows.items})
    lines["order_id"] = lines["customer_id"] * 1000 + lines.groupby("customer_id").cumcount() // 3
    lines.sort_values("order_id", kind="stable").to_csv(folder / "logs/ta-feng.csv.xz", index=False)
    films = lines.drop_duplicates(["customer_id", "item_id"]).groupby("customer_id")["item_id"]
    texts = [" ".join(map(str, [user, *own])) for user, own in films]
    pd.Series(texts).to_csv(folder / "movielens-1m/ml-1m.txt.xz", header=False, index=False)
    return folder


@pytest.fixture
def run(data, monkeypatch, capsys):
    """Runs a script in this process, with smaller constants, and returns what it printed."""
    monkeypatch.setenv("GPAN_DATA_DIR", str(data))
    monkeypatch.setattr("gpan.ranking.ranker.MIN_STEPS", 10)
    monkeypatch.syspath_prepend(ROOT / "benchmarks")

    def run(script, *words, **constants):
        module = importlib.import_module(script)
        for name, value in constants.items():
            monkeypatch.setattr(module, name, value)
        module.main([str(word) for word in words])
        return capsys.readouterr().out

    return run


def figures(pattern, printed):
    """The numbers that stand where `pattern` has a #."""
    found = re.findall(re.escape(pattern).replace(r"\#", r"([-+]?[\d,]*\.?\d+)"), printed)
    assert found, f"no {pattern!r} in:\n{printed}"
    return [float(text.replace(",", "")) for text in np.ravel(found)]


@pytest.fixture
def shop_model(run, data):
    """The folder of a model of session-rec, trained once."""
    if not (folder := data / "models" / "session-rec-0").exists():
        printed = run("accuracy", "session-rec", "--seeds=0", f"--keep={folder.parent}", *QUICK)
        assert figures("frozen: hit@20 #", printed) > figures("trending: hit@20 #", printed)
    return folder


def test_accuracy_compares_with_a_tuned_rival_and_asks_for_the_last_films(run):
    printed = run("accuracy", "movielens-1m", "--seeds=0", *QUICK, "--against", "pop,trials=2")
    ours, gain, low, high = figures("the default's ndcg@20 # is a gain of # (# to #)", printed)
    assert figures("  ndcg@20 # (", printed) == [ours]
    assert gain == pytest.approx(ours - figures("its ndcg@20 #", printed)[0], abs=2e-4)
    assert 0 < low < gain < high
    assert figures("on the last films, hit@10 #", printed)[0] > 10 / 200


def test_accuracy_takes_out_each_group_of_signals(run):
    printed = run("accuracy", "movielens-1m", "--signals", *QUICK)
    whole, alone = figures("val/ndcg@20 #; the network alone #", printed)
    assert whole > alone
    assert any(figures(" adds # (", printed))


def test_search_gives_the_gain_over_one_trial_and_the_cost_in_trainings(run):
    printed = run("search", "gain", "session-rec", "--trials=2", "--training=1", *QUICK)
    gain, low, high = figures("against one trial: # (# to #)", printed)
    assert low <= gain <= high
    assert figures("test/hit@20 #", printed)[0] > 0.5
    assert figures("# trainings of", printed) == pytest.approx(figures("in # CPU s", printed), abs=0.6)


def test_pages_for_customers_stand_beside_counting(run):
    printed = run("pages", "ta-feng", "together", "audience", *QUICK, AUDIENCE_USERS=10)
    counted, alone, with_user = figures(": # hits", printed)
    assert min(counted, alone, with_user) > figures("in # orders", printed)[0] / 4
    assert figures("audience: #%", printed) > figures("the most active: #%", printed)


def test_pages_of_the_store(run):
    parts = ("goal", "similar", "rules", "lists")
    printed = run("pages", "store", *parts, *QUICK, TIMED_QUERIES=10, SHOWN_LISTS=2)
    with_goal, without = figures("events: recall@10 #", printed)
    assert min(with_goal, without) > 0.5
    assert figures("similar: #%", printed)[0] > 100 / 7
    assert figures("with none, # times", printed)[0] > 1
    assert len(re.findall(r"^together, for Product .*\n    Product", printed, re.M)) == 2


def test_speed_of_a_whole_training_and_of_recommend(run):
    printed = run("speed", "session-rec", *QUICK, TURNS=1, QUERIES=50)
    assert figures("hit@20: #", printed)[0] > 0.5
    assert figures("gpan train, CPU s: #", printed)[0] > 0.5
    assert 1000 * figures("one recommend, ms: #", printed)[0] > figures("µs a query: #", printed)[0] > 0


def test_speed_of_steps_on_a_device_and_beside_a_peer(run, tmp_path):
    peer = tmp_path / "python"  # stands in for RecTools' environment
    peer.write_text(
        f"#!{sys.executable}\nfor _ in open(0): print('{{\"examples a second\": 100}}', flush=True)"
    )
    peer.chmod(0o755)
    small = {"TURNS": 1, "CPU_STEPS": 1, "GPU_STEPS": 1, "DIGINETICA_SESSIONS": 300, "DIGINETICA_ITEMS": 100}
    printed = run("speed", "movielens-1m", f"--peer={peer}", "--gpu=cpu", **small)
    assert figures("default: # examples a second", printed)[0] > 100
    ours, ratio = figures("128 draws, examples a second: # against 100, # times", printed)
    assert ratio == pytest.approx(ours / 100, rel=0.01)


def test_serving_under_load_and_in_a_replay(run, shop_model):
    words = ("session-rec", "index", "requests", "replay", "events", f"--model={shop_model}", "--workers=1")
    small = {
        "RATES": (20,),
        "EVENT_RATES": (5000,),
        "DELAYS": 1,
        "PROBES": 2,
        "REPLAY_STEP": "1h",
        "TIMED_CALLS": 20,
    }
    printed = run("serving", *words, "--seconds=0.2", **small)
    assert min(figures("with #% of its top", printed)) > 90
    assert figures("clients: # requests a second", printed)[0] > 0
    assert 0 < figures("it counts #", printed)[0] <= 5000
    assert figures("over HTTP: hit@20 #", printed) == figures("in Python: hit@20 #", printed) > [0.5]
    same, lists = figures("# of # lists are the same", printed)
    assert same == lists


def test_scale_has_the_time_and_memory_of_its_processes(run):
    printed = run("scale", "read", "--short", "--events=4000", "--items=200")
    seconds, gigabytes, rows = figures("s, # CPU s, # GB; # rows", printed)
    assert seconds > 0.5 and 0.1 < gigabytes < 2 and rows == 4000 + 2 * 2000


def test_logs_lose_their_bots_and_are_retrained_nightly(run):
    printed = run("logs", "cleaning", "nightly", *QUICK)
    assert figures("in the test period: #", printed) == [50_000]
    assert "night 1: promoted" in printed
    assert figures("retraining gains # (", printed)[0] >= 0
