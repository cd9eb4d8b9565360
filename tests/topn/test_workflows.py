"""The task through the commands: training, serving, evaluating, the gate and the studies' reports."""

import numpy as np
import pytest
import yaml

import gpan
from gpan.catalog.data import load
from gpan.catalog.models import configure
from gpan.core.intervals import PerExampleMetric
from gpan.experiments.designs import variant_configs
from gpan.experiments.report import write_report
from gpan.experiments.summary import VariantResult, summarise
from gpan.training.trainer import fit
from gpan.workflows.retrain.gate import DecisionCode, Verdict, check_lists
from gpan.workflows.study import select_study
from tests.topn.toys import QUICK, fitted, groceries, purchases, reviews
from tests.toys import new_model


def test_purchases_need_no_flag_and_the_saved_model_knows_them_all(cli, tmp_path):
    table = purchases()
    table[:-300].to_csv(log := tmp_path / "purchases.csv", index=False)
    flags = [f"--set={key}={value}" for key, value in QUICK.items()]
    result = cli.json("train", "gat", "--data", log, "--out", tmp_path / "model", "--cpus=1", *flags)
    assert (result["config"]["model"], result["config"]["task"]) == ("gat", "topn")
    assert result["metrics"]["test/recall_at_20"] > 2 * result["baselines"]["pop"]["test/recall_at_20"]
    assert result["update"]["shipped"] != "nothing"
    listed = {row["item"] for row in cli.json("recommend", tmp_path / "model", "u3", "-k", 500)["rows"]}
    assert listed == set(table[:-300]["item"]) - set(table[:-300].query("user == 'u3'")["item"])
    for items in (["i51"], ["i51", "i52"]):
        assert not cli.json("recommend", tmp_path / "model", *items)["rows"][0]["fallback"]

    later = gpan.evaluate(tmp_path / "model", table)
    assert "300 examples" in later.figures
    assert later.metrics["test/ndcg_at_20"] > 2 * later.baselines["pop"]["test/ndcg_at_20"]


@pytest.mark.parametrize("name", ["ease", "gpan"])
def test_an_update_brings_in_new_items(name):
    table = purchases()
    late = table["item"].isin(["i51", "i52"])
    table.loc[late, "time"] += table["time"].max() - table["time"].min()
    result = gpan.train(name, table, task="topn", overrides={"train.epochs": 2}, cpus=1)
    assert result.update["after"] > result.update["before"]
    assert "i52" in gpan.load(result.model).recommend([["i50", "i51"]])["item"].tolist()


def test_a_few_new_events_join_a_graph_without_training():
    table = purchases()
    table.loc[len(table) - 15, "item"] = "new"
    settings = QUICK | {"data.validation": 0.005, "data.split": "time"}
    result = gpan.train("gat", table[:-10], test=table[-10:], overrides=settings, cpus=1)
    assert (result.update["shipped"], result.update["weights_refused"]) == ("statistics", False)
    assert "new" in gpan.load(result.model).recommend([["i1"]], 999)["item"].tolist()


@pytest.mark.parametrize(
    "name", ["topn/gat", "topn/gcn", "topn/gpan", "topn/sasrec", "ease", "topn/itemknn", "gat"]
)
def test_a_tiny_log_trains(name):
    table = reviews()[lambda t: t["user"].isin(["u1", "u2", "u3"])]
    recommender, data = fitted(configure(name, {"train.epochs": 1}), table)
    assert len(recommender.recommend(["nobody"], k=100)) == data.sizes["items"]
    assert recommender.recommend(["u1"])["score"].is_monotonic_decreasing


def test_a_config_file_brings_its_task(tmp_path):
    (config := tmp_path / "winner.yaml").write_text(yaml.safe_dump({"model": "itemknn", "task": "topn"}))
    assert "test/recall_at_20" in gpan.train("itemknn", purchases(), config=config, cpus=1).metrics
    with pytest.raises(gpan.InputError, match="for the task 'topn'"):
        gpan.train("itemknn", purchases(), config=config, task="sessions")
    assert "model.own" in gpan.space("gcn", task="topn")


def test_retraining_keeps_the_task_and_refuses_a_worse_model():
    table = groceries()
    first = gpan.retrain("groceries", table[:3000], model="itemknn", task="topn", cpus=1)
    assert (first.decision, "personal" in first.reason) == ("below_baseline", True)

    table = purchases()
    assert gpan.retrain("lists", table[:-400], model="gat", overrides=QUICK, cpus=1).promoted
    second = gpan.retrain("lists", table, cpus=1)
    assert (second.decision, second.champion) == ("promoted", 2)
    assert second.metrics["holdout/ndcg_at_20"] > second.metrics["holdout/pop/ndcg_at_20"]
    worse = gpan.retrain("lists", table, model="itemknn", overrides={"model.neighbours": 1}, cpus=1)
    assert (worse.decision, worse.champion) == ("worse_than_champion", 2)


def test_the_gate_keeps_a_rating_model_with_better_lists():
    quick = {"train.epochs": 3}
    first = gpan.retrain("reviews", reviews(), overrides=quick, cpus=1)
    assert first.promoted and first.metrics["list_gain/pop/low"] > 0
    second = gpan.retrain("reviews", reviews(), overrides=quick | {"model.ranking": False}, cpus=1)
    assert (second.decision, second.champion) == ("worse_lists", 1)


def test_only_a_model_that_ranks_must_match_popularity():
    poor, good = (PerExampleMetric(np.full(50, value), np.arange(50), 0.0) for value in (0.1, 0.2))
    passed = Verdict(DecisionCode.PROMOTED, "It passes.")
    codes = [
        check_lists(passed, "ndcg_at_20", poor, {"pop": good}, ranks=ranks).code for ranks in (True, False)
    ]
    assert codes == ["worse_lists", "promoted"]


@pytest.mark.parametrize(
    ("name", "table", "only", "title"),
    [
        ("baselines", purchases, ("pop", "ease", "gat"), "Recall@20 by the user's number of earlier events"),
        ("updates", purchases, ("static", "attention", "layerwise"), "ndcg@20"),
        ("sparsity", reviews, ("pop-50", "bias-50"), "## Lists"),
    ],
)
def test_a_study_reports_lists(tmp_path, name, table, only, title):
    study = select_study(name, "topn" if name == "baselines" else None, table(), None)
    variants, runs = [variant for variant in study.variants if variant.label in only], []
    configs = variant_configs(
        study, {v.model for v in variants}, None, {}, QUICK if study.task == "topn" else {}
    )
    for variant in variants:
        data = load(table(), config := configs[variant.label]).split(config)
        *_, last = fit(model := new_model(config, data), data)
        tested = model.evaluate(data.test)
        runs.append(VariantResult(variant, config, last.history, tested.metrics, tested.per_example))
    write_report(tmp_path, study, runs, rows := summarise(study, runs, ""), {}, {"data": "toy"})
    assert len(rows) == len(only) and all(row["test/recall_at_20"] > 0 for row in rows)
    assert title in (tmp_path / "table.md").read_text()
