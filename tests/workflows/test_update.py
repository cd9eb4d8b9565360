"""The saved model knows the whole log, and is never measured on what it has learned."""

import numpy as np
import pandas as pd
import pytest
import torch

import gpan
from gpan.catalog.names import MODELS
from gpan.tracking.connection import open_client
from gpan.workflows import update
from tests.logs import day, days, stars
from tests.toys import SMALL

OPTIONS = {"overrides": SMALL | {"train.lr": 0.02}, "cpus": 1}
LAUNCH = day(2, 150, first_item=1000)
"""The latest sessions, all on items that no earlier one has."""
LOG = pd.concat([days(2), LAUNCH])


def mrr(model, table):
    """Each example is asked for with the times of its clicks, as it is when it is measured."""
    sessions = [rows for _, rows in table.groupby("session")]
    examples = [(rows[:at], str(rows["item"].iloc[at])) for rows in sessions for at in range(1, len(rows))]
    answer = model.recommend(pd.concat(rows.assign(session=n) for n, (rows, _) in enumerate(examples)))
    right = answer["item"] == np.array([target for _, target in examples])[answer["session"]]
    return (1 / answer["rank"][right]).sum() / len(examples), len(examples)


def file(table, path):
    table.to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def result():
    return gpan.train("gpan", LOG, **OPTIONS)


@pytest.fixture(scope="module")
def tomorrow():
    rows = day(2, 300, first_item=1000)[len(LAUNCH) :]
    return rows.assign(time=rows["time"] + 86_400)


def test_the_saved_model_has_learned_the_end_of_the_log_and_the_figures_are_from_before(result, tomorrow):
    stale = gpan.train("gpan", LOG, **OPTIONS | {"overrides": OPTIONS["overrides"] | {"train.update": False}})
    assert (result.metrics, result.baselines) == (stale.metrics, stale.baselines)
    assert (result.update["shipped"], stale.update) == ("weights", None)
    assert "before the update" in result.figures
    model = gpan.load(result.model)
    assert set(model.vocabularies["items"].ids) == set(LOG["item"].astype(str))
    assert model.trained_on["until"] == pd.Timestamp(LOG["time"].max(), unit="s", tz="UTC").isoformat()
    assert mrr(model, tomorrow)[0] > 2 * mrr(gpan.load(stale.model), tomorrow)[0]
    torch.testing.assert_close(
        model.model.ranker.state_dict(), gpan.load(stale.model).model.ranker.state_dict()
    )
    assert open_client().get_run(result.run_id).data.tags["gpan.update"] == "weights"


def test_evaluate_scores_all_that_is_unlearned_and_nothing_else(cli, result, tomorrow, tmp_path):
    figure, examples = mrr(gpan.load(result.model), tomorrow)
    later, both = (
        file(tomorrow, tmp_path / "later.csv"),
        file(pd.concat([LOG, tomorrow]), tmp_path / "all.csv"),
    )
    old = file(LOG, tmp_path / "old.csv")
    rival = mrr(gpan.load(gpan.train("recent", LOG).model), tomorrow)[0]
    for flags in (["--data", later], ["--data", both], ["--data", old, "--test", both]):
        found = cli.json("evaluate", result.model, *flags)
        assert found["metrics"]["test/mrr_at_20"] == pytest.approx(figure)
        assert found["baselines"]["recent"]["test/mrr_at_20"] == pytest.approx(rival)
        assert f"{examples:,} examples" in found["figures"]
    again = cli.json("evaluate", result.model, "--data", old)
    assert (again["metrics"], again["baselines"]) == (result.metrics, result.baselines)
    assert "its training recorded" in cli.text("evaluate", result.model, "--data", old)
    assert "learned every event" in cli.refusal("evaluate", result.model, "--data", file(day(1), later))
    assert "has times" in cli.refusal("evaluate", result.model, "--data", file(tomorrow.iloc[:, :2], later))


def test_a_given_test_part_stays_unlearned_and_measures_the_saved_model(tomorrow):
    test = pd.concat([tomorrow, day(4, 5, first_item=5000)])
    result = gpan.train("gpan", LOG, test=test, **OPTIONS)
    model = gpan.load(result.model)
    assert set(model.vocabularies["items"].ids) == set(LOG["item"].astype(str))
    assert result.metrics["test/mrr_at_20"] == pytest.approx(mrr(model, test)[0])


@pytest.mark.parametrize("rate", [30, 1e32])
def test_weights_that_the_update_spoils_are_not_shipped(monkeypatch, rate):
    monkeypatch.setattr(update, "LR_FACTOR", rate * 10)
    result = gpan.train("gpan", days(2), **OPTIONS)
    stale = gpan.train(
        "gpan", days(2), **OPTIONS | {"overrides": OPTIONS["overrides"] | {"train.update": False}}
    )
    assert result.update["shipped"] == "statistics"
    assert "counts only" in result.figures
    torch.testing.assert_close(*(dict(gpan.load(r.model).model.named_parameters()) for r in (result, stale)))


def test_counts_that_leave_the_model_clearly_worse_are_not_shipped_either(monkeypatch, cli, tmp_path):
    monkeypatch.setattr(update, "LR_FACTOR", 1e32)
    monkeypatch.setattr(update, "warm_start", lambda *_: None)
    settings = OPTIONS["overrides"] | {"model.blend": False}
    result = gpan.train("gpan", days(2), overrides=settings, cpus=1)
    assert result.update["shipped"] == "nothing"
    assert gpan.load(result.model).trained_on["until"] < str(
        pd.Timestamp(days(2)["time"].max(), unit="s").isoformat()
    )


@pytest.mark.parametrize("split", ["auto", "time"])
@pytest.mark.parametrize("name", MODELS["ratings"])
def test_a_rating_model_knows_its_newest_users_and_what_they_rated(name, split):
    table = stars(1500, 60, 40)
    table = table.sort_values("user", kind="stable").assign(time=table["time"].to_numpy())
    model = gpan.load(gpan.train(name, table, task="ratings", overrides={"data.split": split}, cpus=1).model)
    users = table["user"].unique()
    answer = model.recommend(users, k=40)
    assert not answer["fallback"].any()
    assert not {*zip(users[answer["query"]], answer["item"].astype(int), strict=True)} & {
        *zip(table["user"], table["item"], strict=True)
    }


def test_a_rating_model_is_measured_beside_baselines_that_know_as_much(cli, tmp_path):
    table = stars()
    past, later = table[:3000], file(table[3000:], tmp_path / "later.csv")
    found = cli.json("evaluate", gpan.train("mf", past, cpus=1).model, "--data", later)
    predicted = gpan.load(gpan.train("bias", past).model).predict(table["user"][3000:], table["item"][3000:])
    rmse = ((predicted - table["rating"][3000:]) ** 2).mean() ** 0.5
    assert found["baselines"]["bias"]["test/rmse"] == pytest.approx(rmse, rel=1e-5)

    dislikes = pd.concat([table[3000:].assign(rating=2)] * 2)
    found = cli.json("evaluate", gpan.train("bias", past).model, "--data", file(dislikes, later))
    assert found["metrics"] == found["baselines"]["bias"]
    assert found["metrics"]["test/precision"] == 0
    assert f"{len(table) - 3000:,} (duplicates)" in found["figures"]


@pytest.mark.parametrize("name", ["itemknn", "vsknn", "fpmc"])
def test_other_session_models_are_brought_up_to_date_too(name, tomorrow):
    settings = OPTIONS["overrides"] if name == "fpmc" else {}
    assert mrr(gpan.load(gpan.train(name, LOG, overrides=settings, cpus=1).model), tomorrow)[0] > 0.2
