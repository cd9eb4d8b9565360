import json
import subprocess
import time
from contextlib import closing
from itertools import count

import numpy as np
import pandas as pd
import pytest

import gpan
from gpan.catalog.models import configure
from gpan.core.intervals import PerExampleMetric
from gpan.models.sequence.gpan import GPAN
from gpan.tasks.sessions.task import SESSIONS
from gpan.tracking.connection import open_client, tracking_uri
from gpan.tracking.models import log_model
from gpan.tracking.registry import PASSED, ROLLED_BACK, Registry
from gpan.tracking.store import PARENT, TrackingStore
from gpan.workflows.request import Request
from gpan.workflows.retrain import gate
from gpan.workflows.retrain.champion import CarriedSettings
from gpan.workflows.runs import name_lock
from tests.commands import BIN, QUICK
from tests.logs import DAY, day, stars, visitor
from tests.toys import recommender

NAMES = (f"shop{number}" for number in count())
GOOD = [*QUICK, "--set=train.lr=0.02", "--set=train.batch_size=128"]
ALONE = "--set=model.blend=false"  # or the counts would make up for a poor network


def outcome(decision):
    return decision["decision"], decision["version"], decision["champion"]


@pytest.fixture
def shop(cli, tmp_path):
    """A name whose first day's model is the champion, and a way to retrain it."""

    class Shop:
        name = next(NAMES)

        def retrain(self, days, *flags):
            pd.concat(days).to_csv(tmp_path / "log.csv", index=False)
            return cli.json("retrain", self.name, "--data", tmp_path / "log.csv", "--cpus=1", *flags)

        def champion(self):
            return gpan.load(f"models:/{self.name}@champion")

    made = Shop()
    made.first = made.retrain([day(0)], "--model=gpan", *GOOD)
    assert (made.first["promoted"], made.first["version"]) == (True, 1), made.first
    return made


def test_a_good_model_is_promoted_with_its_evidence_and_can_be_rolled_back(shop, cli):
    first = shop.champion()
    second = shop.retrain([day(0), day(1)])
    assert (second["promoted"], second["version"], second["champion"]) == (True, 2, 2)
    assert shop.champion().model.config == first.model.config
    assert len(shop.champion().vocabularies["items"]) == len(first.vocabularies["items"]) + 5
    run = open_client().get_run(second["run_id"])
    assert (run.data.tags["gpan.role"], run.data.tags["gpan.promoted"]) == ("retrain", "True")
    assert run.data.metrics["gain/recent/low"] > 0
    assert (second["lag_seconds"], run.data.metrics["lag_seconds"]) == (0, 0)
    assert second["data_age_seconds"] == pytest.approx(time.time() - day(1)["time"].max(), abs=120)
    health = {
        name: run.data.metrics[f"log/{name}"] for name in ("rows", "duplicates", "repeats", "unknown_items")
    }
    assert health == pytest.approx(
        {"rows": len(day(0)) + len(day(1)), "duplicates": 0, "repeats": 0.2, "unknown_items": 5 / 65},
        abs=0.06,
    )
    measured = open_client().get_run(shop.champion().trained_on["run_id"]).data.metrics["test/mrr_at_20"]
    assert measured == pytest.approx(second["metrics"]["holdout/mrr_at_20"])

    assert cli.json("rollback", shop.name) == {"version": 1, "was": 2}
    assert shop.champion().trained_on == first.trained_on
    assert "replaced no champion" in cli.refusal("rollback", shop.name)
    assert outcome(shop.retrain([day(0), day(1)])) == ("unchanged", None, 1)


def test_a_rollback_holds_until_a_version_is_promoted_by_hand(shop, cli):
    shop.retrain([day(0), day(1)])
    cli.text("rollback", shop.name)
    assert "Give the number" in cli.refusal("promote", shop.name)
    open_client().delete_model_version_tag(shop.name, "2", ROLLED_BACK)  # as format 3 left a rollback
    assert "Give the number" in cli.refusal("promote", shop.name)
    held = shop.retrain([day(0), day(1), day(2, 1)])
    assert (outcome(held), held["lag_seconds"] > DAY) == (("held", 3, 1), True)
    assert (
        gpan.load(f"models:/{shop.name}/latest").trained_on == gpan.load(f"models:/{shop.name}/3").trained_on
    )
    assert f"gpan promote {shop.name} 3" in held["reason"]
    assert "no version 9" in cli.refusal("promote", shop.name, 9)
    assert "is registered" in cli.refusal("promote", "nobody")
    assert cli.json("promote", shop.name) == {"version": 3, "was": 1}
    assert outcome(shop.retrain([day(0), day(1), day(2)])) == ("promoted", 4, 4)
    assert cli.json("promote", shop.name, 3) == {"version": 3, "was": 4}
    assert [cli.json("rollback", shop.name)["version"] for _ in range(3)] == [4, 3, 1]
    assert cli.json("promote", shop.name, 1) == {"version": 1, "was": 1}
    assert "Version 4" in cli.refusal("promote", shop.name)


def test_a_model_that_is_worse_than_a_baseline_or_the_champion_is_kept_out(shop):
    poor = shop.retrain([day(0), day(1)], "--model=pop")
    assert outcome(poor) == ("below_baseline", 2, 1)
    assert "--model recent" in poor["reason"]
    assert f"gpan promote {shop.name} 2" in poor["reason"]
    weaker = shop.retrain([day(0)], "--set=train.lr=0.004", ALONE, "--margin=0.9")
    assert outcome(weaker) == ("worse_than_champion", 3, 1)
    assert weaker["metrics"]["holdout/champion/mrr_at_20"] == shop.first["metrics"]["holdout/mrr_at_20"]


@pytest.mark.parametrize(
    ("loss", "noise", "code"),
    [(0.005, 0.001, "worse_than_champion"), (0.005, 0.2, "promoted"), (0.03, 1, "worse_than_champion")],
)
def test_a_challenger_may_trail_neither_clearly_nor_by_over_the_margin(loss, noise, code):
    def outcomes(values):
        return PerExampleMetric(np.resize(values, 400), np.arange(400), 0.0)

    challenger = outcomes([0.8 - loss - noise, 0.8 - loss + noise])
    assert gate.judge(SESSIONS, challenger, {"pop": outcomes(0.0)}, outcomes(0.8), 0.02).code == code


@pytest.mark.parametrize(
    ("gain", "noise", "code"),
    [(0, 0, "promoted"), (-0.005, 0.2, "promoted"), (0.1, 0.2, "promoted"), (-0.05, 0.2, "below_baseline")],
)
@pytest.mark.parametrize("has_champion", [False, True])
def test_only_a_baseline_that_is_clearly_better_holds_a_model_back(gain, noise, code, has_champion):
    def outcomes(values):
        return PerExampleMetric(np.resize(values, 400), np.arange(400), 0.0)

    challenger = outcomes([0.5 + gain - noise, 0.5 + gain + noise])
    baselines = {"pop": outcomes(0.1), "recent": outcomes(0.5)}
    verdict = gate.judge(SESSIONS, challenger, baselines, challenger if has_champion else None, 0.02)
    assert (verdict.code, "clearly beats recent" in verdict.reason) == (code, gain > 0)


def test_dirt_changes_neither_the_evidence_nor_the_decision(shop):
    worse = ["--set=train.lr=0.002", ALONE]
    clean = shop.retrain([day(0), day(1)], *worse)
    dirt = [
        visitor("f5", 5000, DAY + 40_000, 2, items=1),
        day(1, 80).assign(session="null"),
        day(2, 100).assign(time=lambda rows: rows["time"] + 900 * DAY),
    ]
    dirty = shop.retrain([day(0), day(1), day(1), *dirt], *worse, "--margin=0.021")
    assert clean["decision"] == dirty["decision"] == "worse_than_champion"
    assert {k: v for k, v in dirty["metrics"].items() if "log/" not in k} == pytest.approx(
        {k: v for k, v in clean["metrics"].items() if "log/" not in k}
    )
    assert (dirty["metrics"]["log/bots"], dirty["metrics"]["log/duplicates"]) == (5000, len(day(1)))


def test_collapsed_data_trains_nothing_unless_the_change_is_meant(shop):
    for days, code in (([day(1, sessions=150)], "data_shrank"), ([day(1, first_item=1000)], "items_changed")):
        assert outcome(shop.retrain(days)) == (code, None, 1)
    assert shop.retrain(days, "--accept-change")["promoted"]


def test_a_champion_of_wrong_times_is_named_and_can_be_replaced(shop):
    ahead = day(1).assign(time=lambda rows: rows["time"] + 20_000 * DAY)
    assert outcome(shop.retrain([ahead])) == ("data_in_future", None, 1)
    assert shop.retrain([ahead], "--accept-change")["promoted"]
    mended = shop.retrain([day(0), day(1)])
    assert (outcome(mended), mended["lag_seconds"]) == (("data_ends_early", None, 2), -20_000 * DAY)
    assert outcome(shop.retrain([day(0), day(1)], "--accept-change")) == ("promoted", 3, 3)
    assert outcome(shop.retrain([day(0), day(1), day(2)])) == ("promoted", 4, 4)


def test_the_champion_is_never_judged_on_what_it_has_learned(shop):
    assert outcome(shop.retrain([day(0)[10:]])) == ("no_new_events", None, 1)
    assert outcome(shop.retrain([day(0), day(1, sessions=3)])) == ("too_few_events", None, 1)
    new, first = day(1, sessions=30), shop.champion()
    evidence = shop.retrain([day(0), new], "--holdout=600")["metrics"]
    assert evidence["holdout/examples"] == len(new) - 30
    assert first.trained_on["until"] == pd.Timestamp(day(0)["time"].max(), unit="s", tz="UTC").isoformat()


def test_without_times_the_newest_rows_may_come_first(cli, tmp_path):
    name, new = next(NAMES), day(1, 60)
    for table in (day(0), pd.concat([day(0), new])):
        table[::-1].drop(columns="time").to_csv(tmp_path / "log.csv", index=False)
        decision = cli.json(
            "retrain", name, "--data", tmp_path / "log.csv", "--model=itemknn", "--holdout=500"
        )
    assert (decision["metrics"]["holdout/examples"], decision["lag_seconds"]) == (len(new) - 60, None)


def test_an_export_that_stops_gets_a_run_a_code_and_with_a_limit_a_failure(shop, cli, tmp_path):
    again = shop.retrain([day(0)])
    assert outcome(again) == ("unchanged", None, 1)
    assert again["run_id"] != shop.first["run_id"]
    assert open_client().get_run(again["run_id"]).data.metrics["data_age_seconds"] > 365 * DAY
    command = ["retrain", shop.name, "--data", tmp_path / "log.csv", "--json"]
    status, out, err = cli.run(*command, "--max-age=36h")
    assert (status, json.loads(out)["decision"], "--max-age allows 36h" in err) == (1, "stale_data", True)
    assert cli.run(*command, "--max-age=36500d")[0] == 0


def test_what_the_user_chose_is_kept_and_nothing_else(shop, cli, tmp_path):
    def promoted(*flags):
        cli.text("promote", shop.name, shop.retrain([day(0)], *flags)["version"])
        return shop.champion().model.config

    (tuned := tmp_path / "winner.yaml").write_text(
        "model: gpan\nmodel.dropout: 0.3\nmodel.cosine: 11\nseed: 3"
    )
    promoted("--set=data.idle_minutes=45", "--config", tuned)
    data = {"data.idle_minutes": 45, "seed": 3, "data.validation": 0}
    mine = data | dict(flag.removeprefix("--set=").split("=") for flag in GOOD if "=" in flag)
    mine["train.epochs"] = 1
    assert promoted("--set=train.epochs=1") == configure("gpan", mine | {"model.dropout": 0.3})
    assert promoted("--model=narm") == configure("narm", mine)
    assert promoted("--preset=recipe") == promoted("--margin=0.3") == configure("narm", mine, "recipe")
    assert promoted("--preset=default", "--margin=0.4") == configure("narm", mine)
    assert promoted("--model=itemknn").data.idle_minutes == 45


def test_a_refits_shorter_length_is_kept_until_the_next_search():
    start = configure("gpan")
    winner = start.override({"train.l2": 0.3})
    found = CarriedSettings("gpan").with_search_results(start, winner, winner.override({"train.epochs": 2}))

    def next_config(search=False, **overrides):
        request = Request("gpan", overrides=overrides)
        return CarriedSettings.parse(str(found)).with_request(request, search=search).config({})

    assert next_config() == winner.override({"train.epochs": 2})
    assert next_config(search=True) == winner
    assert next_config(**{"train.epochs": 7}).train.epochs == 7


def test_a_deleted_name_or_a_purged_champion_starts_again(shop, cli):
    client = open_client()
    client.delete_registered_model(shop.name)
    first = shop.retrain([day(0)], "--model=gpan", *GOOD)
    assert outcome(first) == ("promoted", 1, 1)
    trained = shop.champion().trained_on["run_id"]
    for run_id in (trained, first["run_id"]):
        client.delete_run(run_id)
    store = ["--backend-store-uri", tracking_uri(), "--tracking-uri", tracking_uri()]
    subprocess.run([BIN / "mlflow", "gc", *store, "--run-ids", f"{trained},{first['run_id']}"], check=True)
    assert "Cannot get" in cli.refusal("recommend", f"models:/{shop.name}@champion", "3")
    assert outcome(shop.retrain([day(0)])) == ("promoted", 2, 2)
    assert shop.champion().model.config.model.dim == 16
    assert "Cannot get" in cli.refusal("rollback", shop.name)


def test_the_runs_of_a_killed_retraining_are_closed_the_next_night(shop):
    with closing(TrackingStore()) as store:
        killed = store.start(f"{shop.name}-0123456789", "retrain", {})
        search = store.start("challenger", "search", {PARENT: killed.id})
        runs = killed, search, store.start("trial-0", "trial", {PARENT: search.id})
        other = store.start(f"{shop.name}-x-0123456789", "retrain", {})
        store.flush()
    shop.retrain([day(0)])
    assert [open_client().get_run(run.id).info.status for run in (*runs, other)] == ["KILLED"] * 3 + [
        "RUNNING"
    ]
    open_client().set_terminated(other.id)


def test_a_window_starts_from_the_champions_weights(shop):
    days, flags = [day(0), day(1)], ["--window=20h", "--set=train.lr=1e-6", ALONE]
    cold, warm = shop.retrain(days, *flags, "--cold"), shop.retrain(days, *flags)
    assert cold["metrics"]["holdout/mrr_at_20"] < 0.7 * warm["metrics"]["holdout/mrr_at_20"]
    assert warm["metrics"]["holdout/examples"] < 200


@pytest.mark.parametrize(
    ("warm", "heads", "width"), [(True, {}, 24), (False, {"model.heads": 3}, 24), (False, {}, 32)]
)
def test_a_champions_width_outlasts_its_default_where_weights_or_heads_need_it(
    monkeypatch, warm, heads, width
):
    name, overrides = f"width-{warm}-{width}", {"model.blend": False} | heads
    options = {"model": "gpan", "overrides": overrides, "cpus": 1}
    with monkeypatch.context() as patch:
        patch.setattr(GPAN, "defaults", GPAN.defaults.override({"model.dim": 24}))
        assert gpan.retrain(name, day(0), **options).promoted
    gpan.retrain(name, pd.concat([day(0), day(1)]), warm=warm, **options)
    assert gpan.load(f"models:/{name}/2").model.config.model.dim == width


def test_a_stray_time_that_is_kept_and_empties_the_window_is_named(shop, cli, tmp_path):
    stray = day(1, sessions=1).assign(time=4_000_000_000)
    pd.concat([day(0), stray]).to_csv(tmp_path / "log.csv", index=False)
    flags = ["--data", tmp_path / "log.csv", "--window=30d", "--set=data.stray_times=keep"]
    assert "2096-10-02" in cli.refusal("retrain", shop.name, *flags)


def test_a_searchs_config_trains_on_all_but_the_holdout(shop, tmp_path):
    (tmp_path / "winner.yaml").write_text("data.validation: 0.1\nmodel.heads: 8")
    assert shop.retrain([day(0), day(1)], "--config", tmp_path / "winner.yaml")["promoted"]
    assert shop.champion().model.config.data.validation == 0


def test_evaluate_gives_a_retrained_models_holdout_figures_on_its_own_data(shop, cli, tmp_path):
    decision = shop.retrain([day(0), day(1)], "--holdout=100", "--margin=0.5")
    result = cli.json("evaluate", f"models:/{shop.name}@champion", "--data", tmp_path / "log.csv")
    assert result["metrics"]["test/mrr_at_20"] == pytest.approx(decision["metrics"]["holdout/mrr_at_20"])


def test_a_run_that_died_after_promoting_promotes_no_twin(shop):
    open_client().update_run(shop.first["run_id"], "RUNNING")
    again = shop.retrain([day(0)], "--model=gpan", *GOOD)
    assert (again["promoted"], again["version"], again["champion"]) == (True, 1, 1)


def test_another_machine_on_the_same_run_cannot_touch_the_champions_files(shop):
    champion = shop.champion()
    with closing(TrackingStore()) as store:
        (run,) = store.find(parent=shop.first["run_id"])
        log_model(run, recommender(configure("pop")))
        store.flush()
    assert shop.champion().recommend([["3"]]).equals(champion.recommend([["3"]]))


@pytest.mark.parametrize("timed", [True, False])
def test_ratings_are_retrained_on_their_latest_rows(cli, tmp_path, timed):
    table = stars()
    name, decisions = next(NAMES), []
    for size, flags in (
        (3000, ["--model=mf"]),
        (3400, ["--warm", "--holdout=600", "--margin=0.1"]),
        (2000, []),
    ):
        table[:size].iloc[:, : 3 + timed].to_csv(tmp_path / "ratings.csv", index=False)
        decisions.append(cli.json("retrain", name, "--data", tmp_path / "ratings.csv", "--cpus=1", *flags))
        if size == 3400:
            held = table[3000:3400]  # the first champion has learned all before
            errors = gpan.load(f"models:/{name}/1").predict(held["user"], held["item"]) - held["rating"]
            assert decisions[-1]["metrics"]["holdout/champion/rmse"] == pytest.approx(
                (errors**2).mean() ** 0.5
            )
    assert [decision["promoted"] for decision in decisions] == [True, True, False]
    assert decisions[1]["lag"] == ("0.0 hours" if timed else "0 events")
    assert decisions[2]["decision"] == ("data_ends_early" if timed else "no_new_events")


def test_of_overlapping_runs_only_one_promotes(shop, cli):
    with name_lock(f"retrain-{shop.name}"):
        assert "Another process" in cli.refusal("retrain", shop.name)
    with closing(TrackingStore()) as store:  # two machines, which no lock file can part
        registry = Registry(store, shop.name)
        champion = registry.champion()
        runs = [store.start(name, "train", {}) for name in "ab"]
        earlier, later = (registry.register(f"runs:/{run.id}/model", {PASSED: True}) for run in runs)
        assert registry.register(f"runs:/{runs[0].id}/model", {}).version == earlier.version
        assert not registry.promote(later, champion, newest_at_start=1)
        assert registry.promote(earlier, champion, newest_at_start=1)
        assert not registry.promote(later, champion, newest_at_start=2)
        assert int(registry.champion().version) == 2
        for run in runs:
            run.end("finished")
        store.flush()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--window=7"], "needs a unit"),
        (["--window=7d"], "needs times"),
        (["--holdout=99999"], "over half"),
        (["--max-age=1d"], "needs dates"),
        (["--margin=2"], "a share"),
        (["--window=3M"], "must be a time"),
        (["--set=data.validation=0.2"], "is for a search"),
    ],
)
def test_bad_flags_are_refused(cli, flags, message):
    assert message in cli.refusal("retrain", "nothing", *flags)
