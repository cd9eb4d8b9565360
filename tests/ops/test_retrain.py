from contextlib import closing
from itertools import count

import numpy as np
import pandas as pd
import pytest

import gpan
from gpan.catalog.models import configure
from gpan.ops.request import only_one
from gpan.ops.retraining.registry import PASSED, Registry
from gpan.ops.runs import log_model
from gpan.ops.tracking import Store, open_client
from gpan.ratings.demo import generated
from tests.commands import QUICK
from tests.toys import recommender, walks

DAY = 86_400
NAMES = (f"shop{number}" for number in count())
GOOD = [*QUICK, "--set=train.lr=0.02", "--set=train.batch_size=128"]
ALONE = "--set=model.blend=false"  # or the counts would make up for a poor network


def day(number, sessions=400, first_item=0):
    rows = [
        (f"{number}-{s}", int(item) + first_item, 1_700_000_000 + number * DAY + s * 100 + click)
        for s, items in enumerate(walks(sessions, 60 + 5 * number, seed=number))
        for click, item in enumerate(items)
    ]
    return pd.DataFrame(rows, columns=["session", "item", "time"])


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
    assert 1 < float(second["lag"].removesuffix(" hours")) < 3
    measured = open_client().get_run(shop.champion().trained_on["run_id"]).data.metrics["test/mrr_at_20"]
    assert measured == pytest.approx(second["metrics"]["holdout/mrr_at_20"])

    assert cli.json("rollback", shop.name) == {"version": 1, "was": 2}
    assert shop.champion().trained_on == first.trained_on
    assert "replaced no champion" in cli.refusal("rollback", shop.name)
    again = shop.retrain([day(0), day(1)])
    assert (again["promoted"], again["version"], again["champion"]) == (False, None, 1)
    assert "unchanged" in again["reason"]


def test_a_model_that_is_no_better_than_the_baselines_or_worse_than_the_champion_is_kept_out(shop):
    noise = day(1).assign(item=np.random.default_rng(0).permutation(day(1)["item"]))
    shuffled = shop.retrain([day(0), noise])
    assert (shuffled["promoted"], shuffled["version"], shuffled["champion"]) == (False, 2, 1)
    assert "does not clearly beat" in shuffled["reason"]
    weaker = shop.retrain([day(0)], "--set=train.lr=0.004", ALONE)
    assert (weaker["promoted"], weaker["champion"]) == (False, 1)
    assert "worse than the champion" in weaker["reason"]
    assert shop.retrain([day(0)], "--set=train.lr=0.004", ALONE, "--margin=0.9")["promoted"]


def test_collapsed_data_trains_nothing_unless_the_change_is_meant(shop):
    for days, cause in (([day(1, sessions=150)], "rows"), ([day(1, first_item=1000)], "never saw")):
        kept = shop.retrain(days)
        assert (kept["promoted"], kept["version"], kept["champion"]) == (False, None, 1)
        assert cause in kept["reason"]
    assert shop.retrain(days, "--accept-change")["promoted"]


def test_the_champion_is_never_judged_on_what_it_trained_on(shop):
    assert "no event later" in shop.retrain([day(0, sessions=300)])["reason"]
    wider = shop.retrain([day(0)], "--holdout=600", "--margin=0.9")
    assert wider["metrics"]["holdout/examples"] == shop.first["metrics"]["holdout/examples"] < 600


def test_a_short_last_day_does_not_shrink_the_holdout(shop):
    decision = shop.retrain([day(0), day(1, sessions=3)])
    assert decision["metrics"]["holdout/examples"] >= shop.first["metrics"]["holdout/examples"]


def test_a_window_starts_from_the_champions_weights(shop):
    days, flags = [day(0), day(1)], ["--window=20h", "--set=train.lr=1e-6", ALONE]
    cold, warm = shop.retrain(days, *flags, "--cold"), shop.retrain(days, *flags)
    assert cold["metrics"]["holdout/mrr_at_20"] < 0.7 * warm["metrics"]["holdout/mrr_at_20"]
    assert warm["metrics"]["holdout/examples"] < 200


def test_a_stray_time_that_empties_the_window_is_named(shop, cli, tmp_path):
    pd.concat([day(0), day(1, sessions=1).assign(time=4_000_000_000)]).to_csv(
        tmp_path / "log.csv", index=False
    )
    assert "2096-10-02" in cli.refusal("retrain", shop.name, "--data", tmp_path / "log.csv", "--window=30d")


def test_a_searchs_config_trains_on_all_but_the_holdout(shop, tmp_path):
    (tmp_path / "winner.yaml").write_text("data.validation: 0.1\nmodel.heads: 8")
    assert shop.retrain([day(0), day(1)], "--config", tmp_path / "winner.yaml")["promoted"]
    assert shop.champion().model.config.data.validation == 0


def test_evaluate_tests_a_retrained_model_only_on_what_it_has_not_learned(shop, cli, tmp_path):
    decision = shop.retrain([day(0), day(1)], "--holdout=100", "--margin=0.5")
    result = cli.json("evaluate", f"models:/{shop.name}@champion", "--data", tmp_path / "log.csv")
    assert result["metrics"]["test/mrr_at_20"] == pytest.approx(decision["metrics"]["holdout/mrr_at_20"])


def test_a_run_that_died_after_promoting_promotes_no_twin(shop):
    open_client().update_run(shop.first["run_id"], "RUNNING")
    again = shop.retrain([day(0)], "--model=gpan", *GOOD)
    assert (again["promoted"], again["version"], again["champion"]) == (True, 1, 1)


def test_another_machine_on_the_same_run_cannot_touch_the_champions_files(shop):
    champion = shop.champion()
    with closing(Store()) as store:
        (run,) = store.find(parent=shop.first["run_id"])
        log_model(run, recommender(configure("pop")))
        store.flush()
    assert shop.champion().recommend([["3"]]).equals(champion.recommend([["3"]]))


@pytest.mark.parametrize("timed", [True, False])
def test_ratings_are_retrained_on_their_latest_rows(cli, tmp_path, timed):
    rows = generated(6000, 200, 80)
    table = pd.DataFrame({"user": rows.user, "item": rows.item, "rating": rows.rating}).sample(
        frac=1, random_state=0
    )
    table = table.drop_duplicates(["user", "item"]).assign(
        time=lambda t: 1_700_000_000 + 60 * np.arange(len(t))
    )
    name, decisions = next(NAMES), []
    for size, flags in (
        (3000, ["--model=mf"]),
        (3100, ["--warm", "--holdout=600", "--margin=0.1"]),
        (2000, []),
    ):
        table[:size].iloc[:, : 3 + timed].to_csv(tmp_path / "ratings.csv", index=False)
        decisions.append(cli.json("retrain", name, "--data", tmp_path / "ratings.csv", "--cpus=1", *flags))
        if size == 3100:
            held = table[2700:3100]  # the first champion trained on all before
            for version, key in ((1, "holdout/champion/rmse"), (2, "holdout/rmse")):
                errors = (
                    gpan.load(f"models:/{name}/{version}").predict(held["user"], held["item"])
                    - held["rating"]
                )
                assert decisions[-1]["metrics"][key] == pytest.approx((errors**2).mean() ** 0.5)
    assert [decision["promoted"] for decision in decisions] == [True, True, False]
    assert decisions[1]["lag"] == ("6.7 hours" if timed else "400 events")
    assert "no event later" in decisions[2]["reason"]


def test_of_overlapping_runs_only_one_promotes(shop, cli):
    with only_one(f"retrain-{shop.name}"):
        assert "Another process" in cli.refusal("retrain", shop.name)
    with closing(Store()) as store:  # two machines, which no lock file can part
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
        (["--margin=2"], "a share"),
        (["--window=3M"], "must be a time"),
        (["--set=data.validation=0.2"], "is for a search"),
    ],
)
def test_bad_flags_are_refused(cli, flags, message):
    assert message in cli.refusal("retrain", "nothing", *flags)
