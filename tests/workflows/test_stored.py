"""Runs, searches, studies and champions of earlier releases. If this fails, write a migration."""

import json
from dataclasses import replace

import pandas as pd
import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

import gpan
from gpan.catalog.data import load
from gpan.catalog.models import configure
from gpan.distributed import cluster
from gpan.distributed.checkpoint_store import CheckpointStore
from gpan.distributed.plan import TrainingPlan, run_epochs
from gpan.distributed.resources import Resources
from gpan.ranking.upgrade import upgraded_checkpoint
from gpan.tracking.connection import open_client
from gpan.training.checkpoint import Checkpoint, Epoch, History
from gpan.training.trainer import fit
from tests.logs import day
from tests.stored import (
    ANSWERS_3,
    CLICKS,
    FORMAT_2,
    FORMAT_3,
    RATINGS,
    SETTINGS,
    assert_same_answers,
    format_3,
    restore,
)
from tests.toys import new_model

ANSWERS = json.loads((FORMAT_2 / "answers.json").read_text())


@pytest.fixture(scope="module", autouse=True)
def runs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPAN_HOME", str(tmp_path_factory.mktemp("stored")))
        yield restore()


@pytest.fixture(scope="module", autouse=True)
def runs_3(runs):
    return restore(format_3("home"))


def trained_3(name):
    """The keywords with which 0.3.0 trained a stored model."""
    keywords = ANSWERS_3[name]["trained"]
    return keywords | {"data": FORMAT_3 / keywords["data"], "cpus": 1}


def test_a_half_done_run_ends_no_worse_than_it_would_have(runs):
    result = gpan.train("gpan", CLICKS, overrides=SETTINGS | {"model.dropout": 0}, name="half-run", cpus=1)
    then = ANSWERS["gpan-of-a-log"]
    assert result.run_id == runs["half-run"]
    assert result.metrics["test/mrr_at_20"] >= then["test"]["test/mrr_at_20"]


def test_a_half_done_run_of_format_3_ends_no_worse_than_it_would_have(runs_3, capsys):
    result = gpan.train(**trained_3("sessions-gpan"), name="half-clicks", progress=True)
    assert result.run_id == runs_3["half-clicks"]
    assert "Epoch 1:" not in capsys.readouterr().err
    assert result.metrics["test/mrr_at_20"] >= ANSWERS_3["sessions-gpan"]["test"]["test/mrr_at_20"]


def test_a_half_done_run_of_lists_ends_as_if_its_first_epoch_had_never_been_measured(runs_3, capsys):
    """Its first epoch was measured with the reranker, and must not win against later networks for that."""
    keywords = trained_3("topn-gat")
    stored = CheckpointStore.open(None).child(runs_3["half-lists"]).load()
    stored = Checkpoint.of(stored.history, {key: own.clone() for key, own in stored.tensors().items()})
    result = gpan.train(**keywords, name="half-lists", progress=True)
    assert result.run_id == runs_3["half-lists"]
    assert "Epoch 1:" not in capsys.readouterr().err
    config = configure("gat", result.config)
    data = load(str(keywords["data"]), config).split(config)
    stored = upgraded_checkpoint(new_model(config, data), stored, data)
    unmeasured = replace(stored.history.best, metrics={"val/ndcg_at_20": -1})
    stored = replace(stored, history=replace(stored.history, best=unmeasured))
    *_, last = fit(new_model(config, data), data, resume=stored)
    expected = last.history.best.metrics
    assert {name: result.metrics[name] for name in expected} == pytest.approx(expected, abs=1e-3)


def test_a_run_of_format_3_that_stopped_after_its_last_epoch_keeps_its_reranker():
    keywords = trained_3("topn-gat")
    stored = gpan.load(format_3("topn-gat"))
    (weights,) = format_3("topn-gat").glob("weights-*")
    epoch = Epoch(1, {}, 1, 1.0)
    storage = CheckpointStore.open(None).child("finished")
    storage.save(Checkpoint(History((epoch,), epoch, finished=True), load_file(weights), {}, {}, format=1))
    config = stored.model.config
    data = replace(load(keywords["data"], config).split(config), sizes=stored.model.sizes, test=None)
    plan = TrainingPlan(type(stored.model), config, data, "val/ndcg_at_20", Resources(), on_workers=False)
    (checkpoint,) = run_epochs(plan, storage)
    assert_close(checkpoint.best_weights, dict(stored.model.state_dict()))


def test_half_done_searches_and_a_study_go_on(runs, runs_3):
    with cluster.connect():
        search = gpan.tune("gpan", CLICKS, overrides=SETTINGS, name="half-search", trials=3, parallel=1)
        study = gpan.study("baselines", CLICKS, only=["pop", "recent", "itemknn"], name="half-study")
        search_3 = gpan.tune(**trained_3("sessions-gpan"), name="half-tuning", trials=3, parallel=1)
    assert search_3.run_id == runs_3["half-tuning"]
    assert {row["run_id"] for row in search_3.trials} == {runs_3[f"trial-{number}"] for number in range(3)}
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


@pytest.mark.parametrize("name", ["sessions-gpan", "ratings-bias", "topn-ease", "topn-gat-repeats"])
def test_a_model_of_format_3_has_the_figure_that_it_had(name):
    ((metric, figure),) = ANSWERS_3[name]["test"].items()
    result = gpan.evaluate(format_3(name), trained_3(name)["data"])
    assert result.metrics[metric] == pytest.approx(figure, abs=1e-5)


@pytest.mark.parametrize(("name", "log"), [("outlet", "clicks.csv"), ("grocer", "views.csv")])
def test_a_champion_of_format_3_gives_its_answers_and_knows_the_events_that_it_learned(name, log, tmp_path):
    """The clicks have ties and echoes. An export that begins later cannot be recognised by its digest."""
    assert_same_answers(gpan.load(f"models:/{name}@champion"), ANSWERS_3[f"models:/{name}/1"])
    events = pd.read_csv(FORMAT_3 / log, dtype=str)
    events[events.iloc[:, 0] != events.iloc[0, 0]].to_csv(tmp_path / log, index=False)
    assert gpan.retrain(name, tmp_path / log, cpus=1).decision == "no_new_events"


def test_a_champion_of_format_3_finds_nothing_new_in_its_own_log_of_ties_and_echoes():
    assert gpan.retrain("outlet", FORMAT_3 / "clicks.csv", cpus=1).decision == "no_new_events"
