"""Searches on a real Ray, Optuna and MLflow. The tests share one local cluster."""

import json
from pathlib import Path

import pandas as pd
import psutil
import pytest
import ray
import torch

import gpan
from gpan.core.progress import Progress
from gpan.distributed import cluster
from gpan.tracking.store import open_client
from gpan.workflows.request import Request
from gpan.workflows.tune.options import SearchOptions
from gpan.workflows.tune.workflow import tune
from tests.commands import until
from tests.logs import stars
from tests.toys import SMALL

QUICK = SMALL | {"train.batch_size": 512, "train.lr": 0.02}
SEARCHED = {"model.layers", "train.lr_decay", "model.dropout", "train.l2"}


@pytest.fixture(scope="module", autouse=True)
def local_ray():
    with cluster.connect():
        yield


@pytest.fixture(scope="module")
def search():
    return gpan.tune("gpan", trials=7, parallel=1, overrides=QUICK, name="seven")


def children(run_id, role):
    client = open_client()
    query = f"tags.`mlflow.parentRunId` = '{run_id}' and tags.`gpan.role` = '{role}'"
    found = client.search_runs([client.get_run(run_id).info.experiment_id], query)
    return sorted(found, key=lambda run: run.info.start_time)


def test_each_trial_is_a_child_run_that_never_met_the_test_part(search):
    trials = children(search.run_id, "trial")
    outcomes = {(run.data.tags["gpan.outcome"], run.info.status) for run in trials}
    assert (len(trials), outcomes) == (7, {("finished", "FINISHED"), ("pruned", "KILLED")})
    default = gpan.train("gpan", overrides=QUICK, cpus=1)
    assert trials[0].data.params == {key: str(value) for key, value in default.config.items()}
    assert trials[0].data.metrics["best/val/mrr_at_20"] == pytest.approx(default.metrics["val/mrr_at_20"])
    assert {key for key in default.config if len({run.data.params[key] for run in trials}) > 1} == SEARCHED
    for run in trials:
        steps = [m.step for m in open_client().get_metric_history(run.info.run_id, "val/mrr_at_20")]
        assert steps == ([1] if run.data.tags["gpan.outcome"] == "pruned" else [1, 2])
        assert not [name for name in run.data.metrics if "test/" in name]


def test_the_winner_is_the_best_on_validation_refitted_on_everything(search):
    best = max(children(search.run_id, "trial"), key=lambda run: run.data.metrics["best/val/mrr_at_20"])
    (refit,) = children(search.run_id, "refit")
    assert all(refit.data.params[key] == best.data.params[key] for key in SEARCHED)
    assert refit.data.params["data.validation"] == "0.0"
    assert len(open_client().get_metric_history(refit.info.run_id, "test/mrr_at_20")) == 1
    assert search.metrics["test/mrr_at_20"] == refit.data.metrics["test/mrr_at_20"]
    assert gpan.load(search.run_id).trained_on["run_id"] == refit.info.run_id
    again = gpan.train("gpan", config=search.winner, cpus=1)
    assert again.metrics["val/mrr_at_20"] == pytest.approx(search.metrics["val/mrr_at_20"])
    with pytest.raises(gpan.InputError, match="Only a search's winner"):
        gpan.load(best.info.run_id)


def test_the_parent_holds_the_table_and_the_plots(search):
    folder = Path(search.winner).parent
    assert sorted(pd.read_csv(folder / "trials.csv")["trial"]) == list(range(7))
    for plot in ("search_history.png", "parameter_importance.png"):
        assert (folder / plot).read_bytes().startswith(b"\x89PNG")


def test_an_interrupted_search_resumes_to_the_same_end(search):
    class Impatient(Progress):
        def advance(self, what, done, total):
            calls.append(done)
            if calls.count(2) == 3:  # trial 1 has ended, and trial 2 has begun and run one epoch
                raise KeyboardInterrupt

    calls, request = [], Request("gpan", overrides=QUICK, name="again")
    with pytest.raises(KeyboardInterrupt):
        tune(request, SearchOptions(7, parallel=1), Impatient())
    until(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], 20)
    client = open_client()
    experiment = client.get_run(search.run_id).info.experiment_id
    (stopped,) = client.search_runs([experiment], "run_name = 'again'")
    family = [stopped, *children(stopped.info.run_id, "trial")]
    assert [run.info.status for run in family] == ["KILLED", "FINISHED", "FINISHED", "KILLED"]
    resumed = tune(request, SearchOptions(7, parallel=1), Progress())
    assert [run.data.params for run in children(resumed.run_id, "trial")] == [
        run.data.params for run in children(search.run_id, "trial")
    ]
    assert resumed.metrics == pytest.approx(search.metrics, abs=2e-3)


def test_a_name_is_refused_with_another_space(search, tmp_path):
    (tmp_path / "space.yaml").write_text("model.layers: [1, 2]")
    with pytest.raises(gpan.InputError, match="another search space"):
        gpan.tune("gpan", overrides=QUICK, name="seven", space=tmp_path / "space.yaml")


def test_failed_trials_do_not_end_a_search_unless_all_fail(cli, tmp_path):
    (space := tmp_path / "space.yaml").write_text("train.lr: [1e30]")
    (config := tmp_path / "config.yaml").write_text(json.dumps(QUICK | {"train.epochs": 1}))
    command = ["tune", "gpan", "--space", space, "--config", config, "--trials", 2, "--parallel", 1]
    result = cli.json(*command)
    assert [run.info.status for run in children(result["run_id"], "trial")] == ["FINISHED", "FAILED"]
    status, _, err = cli.run(*command, "--set", "train.l2=1e30", "--name=doomed")
    assert status == 1
    assert "All 2 trials failed" in err
    assert "loss became nan" in err
    assert cli.run(*command, "--set", "train.l2=1e30", "--name=doomed")[2].count("failed: The loss") == 2


def test_a_time_budget_ends_the_search_with_a_winner():
    result = gpan.tune("gpan", time_budget="0.01s", overrides=QUICK | {"train.epochs": 1})
    assert [row["outcome"] for row in result.trials] == ["finished"]


@pytest.mark.parametrize("too_much", [{"workers": 200}, {"gpus": 1, "workers": 100}, {"cpus": 4096}], ids=str)
def test_more_than_a_fixed_cluster_has_is_refused(monkeypatch, too_much):
    monkeypatch.setattr(cluster, "LAUNCH_SECONDS", 1)
    monkeypatch.setattr(cluster, "_started_here", [])  # as if it had joined somebody else's
    with pytest.raises(gpan.InputError, match=r"Cannot place.*launching no node"):
        gpan.tune("gpan", **too_much)


def test_two_ray_train_workers_give_one_workers_model_and_listen_on_loopback_only():
    class Watchful(Progress):
        def epoch(self, epoch, metric):
            family = psutil.Process().children(recursive=True)
            listening = [c for c in psutil.net_connections() if c.status == "LISTEN"]
            hosts.update(c.laddr.ip for c in listening if c.pid in {process.pid for process in family})

    hosts, options = set(), {"overrides": QUICK | {"model.dropout": 0, "train.lr": 0.002}, "gpus": 0}
    share = min(1, ray.cluster_resources()["CPU"] / 2)
    two = tune(Request("gpan", workers=2, cpus=share, **options), SearchOptions(1), Watchful())
    one = gpan.tune("gpan", trials=1, **options)
    assert two.metrics == pytest.approx(one.metrics, abs=2e-3)
    weights = [gpan.load(result.model).model.state_dict() for result in (one, two)]
    torch.testing.assert_close(*weights, rtol=0, atol=2e-3)
    assert hosts
    assert hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def test_a_search_of_format_1_goes_on_with_the_model_that_it_began_with():
    options = {"overrides": QUICK | {"train.epochs": 1}, "name": "old"}
    begun = tune(Request("gpan", format=1, **options), SearchOptions(1), Progress())
    as_format_1_wrote_it = "1551555e044dec9a"
    assert open_client().get_run(begun.run_id).data.tags["gpan.identity"] == as_format_1_wrote_it
    with pytest.raises(gpan.InputError, match=r"other settings: .*model\.blend was False, not True"):
        gpan.tune("gpan", **options)
    open_client().delete_tag(begun.run_id, "gpan.format")
    resumed = gpan.tune("gpan", trials=2, **options)
    assert (resumed.run_id, resumed.config["model.blend"]) == (begun.run_id, False)
    assert [run.data.params["model.blend"] for run in children(resumed.run_id, "trial")] == ["False"] * 2
    with pytest.raises(gpan.InputError, match=r"model\.blend was False, not True"):
        gpan.tune("gpan", **options | {"overrides": options["overrides"] | {"model.blend": True}})


def test_a_retraining_searches_around_what_the_user_fixed_and_keeps_its_finds_but_no_cut(cli, tmp_path):
    def retrain(rows, *flags):
        stars()[:rows].to_csv(tmp_path / "ratings.csv", index=False)
        version = cli.json("retrain", "searched", "--data", tmp_path / "ratings.csv", *flags)["version"]
        cli.text("promote", "searched", version)
        return gpan.load("models:/searched@champion").model.config

    retrain(2000, "--model=bias", "--set=model.user_shrink=5", "--config", config_file(tmp_path))
    (tmp_path / "space.yaml").write_text("model.user_shrink: [1]\nmodel.item_shrink: [3]")
    found = retrain(2600, "--trials=2", "--space", tmp_path / "space.yaml", "--config", config_file(tmp_path))
    later = retrain(3200)
    assert (found.model.user_shrink, found.model.item_shrink) == (5, 3)
    assert (later.model, found.data.cut != "auto", later.data.cut) == (found.model, True, "auto")


def config_file(folder):
    (folder / "start.yaml").write_text("model.item_shrink: 5000")
    return folder / "start.yaml"
