"""Runs, searches, studies and champions of 0.2.0. If this fails, write a migration: never new files."""

import json

import pytest

import gpan
from gpan.catalog.models import configure
from gpan.distributed import cluster
from gpan.tracking.store import open_client
from tests.logs import day
from tests.stored import CLICKS, FORMAT_2, RATINGS, SETTINGS, restore

ANSWERS = json.loads((FORMAT_2 / "answers.json").read_text())


@pytest.fixture(scope="module", autouse=True)
def runs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPAN_HOME", str(tmp_path_factory.mktemp("stored")))
        yield restore()


def test_a_half_done_run_ends_with_the_model_that_it_would_have_had(runs):
    result = gpan.train("gpan", CLICKS, overrides=SETTINGS | {"model.dropout": 0}, name="half-run", cpus=1)
    then = ANSWERS["gpan-of-a-log"]
    assert result.run_id == runs["half-run"]
    assert result.metrics["test/mrr_at_20"] == pytest.approx(then["test"]["test/mrr_at_20"], abs=1e-3)
    assert gpan.load(result.model).recommend(then["queries"], k=3)["item"].tolist() == then["items"]


def test_a_half_done_search_and_a_study_go_on(runs):
    with cluster.connect():
        search = gpan.tune("gpan", CLICKS, overrides=SETTINGS, name="half-search", trials=3, parallel=1)
        study = gpan.study("baselines", CLICKS, only=["pop", "recent", "itemknn"], name="half-study")
    assert (search.run_id, study.run_id) == (runs["half-search"], runs["half-study"])
    assert {row["run_id"] for row in search.trials} == {
        run.info.run_id
        for run in open_client().search_runs(
            [open_client().get_run(search.run_id).info.experiment_id],
            f"tags.`mlflow.parentRunId` = '{search.run_id}' and tags.`gpan.role` = 'trial'",
        )
    }
    assert runs["trial-2"] in {row["run_id"] for row in search.trials}
    assert search.config["data.min_item_count"] == 5
    assert [row["variant"] for row in study.rows] == ["pop", "recent", "itemknn"]


@pytest.mark.parametrize("name", [name for name, then in ANSWERS.items() if "test" in then])
def test_a_stored_model_has_the_figures_that_it_had(cli, name):
    (metric, figure), *_ = ANSWERS[name]["test"].items()
    data = FORMAT_2 / ("ratings.csv" if "rmse" in metric else "clicks.csv")
    assert cli.json("evaluate", FORMAT_2 / name, "--data", data)["metrics"][metric] == pytest.approx(
        figure, abs=1e-5
    )


def test_a_champion_keeps_its_choices_and_takes_up_the_new_defaults(cli):
    decision = cli.json("retrain", "shop", "--data", CLICKS, "--cpus=1")
    assert decision["metrics"]["holdout/champion/mrr_at_20"] == pytest.approx(0.683198, abs=1e-5)
    chosen = {"model.dropout": 0, "train.lr": 0.02, "data.idle_minutes": 45, "data.validation": 0}
    assert gpan.load("models:/shop/2").model.config == configure("gpan", SETTINGS | chosen)


def test_the_cut_that_a_search_left_in_a_champion_is_not_kept(cli):
    champion = gpan.load("models:/stars@champion").model.config
    cli.json("retrain", "stars", "--data", RATINGS, "--holdout=150")
    challenger = gpan.load("models:/stars/2").model.config
    assert (champion.data.cut != "auto", challenger.data.cut, challenger.data.liked) == (True, "auto", "5")
    assert challenger.model == champion.model
    assert cli.json("evaluate", "models:/stars/1", "--data", RATINGS)["metrics"][
        "test/rmse"
    ] == pytest.approx(0.818045, abs=1e-5)


def test_a_champion_is_measured_on_a_later_file_alone(cli, tmp_path):
    day(3).to_csv(tmp_path / "later.csv", index=False)
    found = cli.json("evaluate", "models:/shop/1", "--data", tmp_path / "later.csv")
    assert found["metrics"]["test/mrr_at_20"] > found["baselines"]["recent"]["test/mrr_at_20"]
    assert f"{len(day(3)) - 400:,} examples" in found["figures"]
