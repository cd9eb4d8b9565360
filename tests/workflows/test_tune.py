"""Searches on a real Ray, Optuna and MLflow. The tests share one local cluster."""

import json
from pathlib import Path
from urllib.parse import parse_qs

import pandas as pd
import psutil
import pytest
import ray
import torch
from bs4 import BeautifulSoup

import gpan
from gpan.catalog.models import configure
from gpan.distributed import cluster
from gpan.distributed.resources import Resources
from gpan.tracking.connection import open_client
from gpan.training.progress import Progress
from gpan.workflows.request import Request
from gpan.workflows.tune import trials as trials_module
from gpan.workflows.tune.options import SearchOptions
from gpan.workflows.tune.workflow import tune
from tests.commands import until
from tests.logs import days, stars
from tests.toys import SMALL

QUICK = SMALL | {"train.batch_size": 512, "train.lr": 0.02}
UNBLENDED = QUICK | {"model.blend": False}  # on generated clicks, the counts make up for any network
BAD_START = {"train.l2": 40, "model.dropout": 0.8}
SEARCHED = {"model.layers", "train.lr_decay", "model.dropout", "train.l2", "model.cosine", "model.window"}
OBJECTIVE = "val/mrr_at_20"


@pytest.fixture(scope="module", autouse=True)
def local_ray():
    with cluster.connect():
        yield


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    (start := tmp_path_factory.mktemp("start") / "start.yaml").write_text(json.dumps(BAD_START))
    return {"overrides": UNBLENDED, "config": start}


@pytest.fixture(scope="module")
def search(options):
    return gpan.tune("gpan", trials=5, parallel=1, name="five", **options)


def children(run_id, role):
    client = open_client()
    query = f"tags.`mlflow.parentRunId` = '{run_id}' and tags.`gpan.role` = '{role}'"
    found = client.search_runs([client.get_run(run_id).info.experiment_id], query)
    return sorted(found, key=lambda run: run.info.start_time)


def test_each_config_is_a_child_run_from_the_start_and_the_default_on(search, options):
    trials = children(search.run_id, "trial")
    outcomes = [run.data.tags["gpan.outcome"] for run in trials]
    assert (len(trials), {run.info.status for run in trials}) == (5, {"FINISHED"})
    assert outcomes[:2] == ["finished"] * 2
    start = gpan.train("gpan", cpus=1, **options)
    assert trials[0].data.params == {key: str(value) for key, value in start.config.items()}
    assert (trials[1].data.params["model.dropout"], trials[1].data.params["train.l2"]) == ("0.1", "0.05")
    assert trials[0].data.metrics[f"best/{OBJECTIVE}"] == pytest.approx(start.metrics[OBJECTIVE])
    assert {key for key in start.config if len({run.data.params[key] for run in trials}) > 1} <= SEARCHED
    assert not [name for run in trials for name in run.data.metrics if "test/" in name]


def test_a_bad_start_is_clearly_beaten_and_the_winner_refitted_on_everything(search):
    verdict, trials = search.verdict, children(search.run_id, "trial")
    best, (refit,) = trials[verdict["trial"]], children(search.run_id, "refit")
    assert verdict["improved"]
    assert 0 < verdict["low"] < verdict["gain"] < verdict["high"]
    start = children(search.run_id, "start")[0]
    figures = [run.data.metrics["test/mrr_at_20"] for run in (refit, start)]
    assert (start.data.params["train.l2"], start.data.params["data.validation"]) == ("40.0", "0.0")
    assert verdict["gain"] == pytest.approx(figures[0] - figures[1])
    assert all(refit.data.params[key] == best.data.params[key] for key in SEARCHED)
    assert refit.data.params["data.validation"] == "0.0"
    assert len(open_client().get_metric_history(refit.info.run_id, "test/mrr_at_20")) == 1
    assert search.metrics["test/mrr_at_20"] == refit.data.metrics["test/mrr_at_20"]
    assert gpan.load(search.run_id).trained_on["run_id"] == refit.info.run_id
    again = gpan.train("gpan", config=search.winner, cpus=1)
    assert again.metrics[OBJECTIVE] == pytest.approx(search.metrics[OBJECTIVE])
    with pytest.raises(gpan.InputError, match="Only a search's winner"):
        gpan.load(best.info.run_id)


def test_mlflow_and_the_report_open_on_the_answer(search):
    folder, trials = Path(search.winner).parent, children(search.run_id, "trial")
    assert sorted(pd.read_csv(folder / "trials.csv")["trial"]) == list(range(5))
    for plot in ("search_history.png", "parameter_importance.png"):
        assert (folder / plot).read_bytes().startswith(b"\x89PNG")
    page = BeautifulSoup(Path(search.report).read_text(), "html.parser")
    assert page.select_one(".answer").text == search.verdict["text"]
    assert [tag["src"][:5] for tag in page.select("[src], [href], script")] == ["data:"] * 2
    description = open_client().get_run(search.run_id).data.tags["mlflow.note.content"]
    assert description.startswith(search.verdict["text"])
    compared = json.loads(parse_qs(search.compare.partition("?")[2])["runs"][0])
    assert sorted(compared) == sorted(run.info.run_id for run in trials)
    for run_id in compared:  # Compare takes the first metric that the store returns
        assert next(iter(open_client().get_run(run_id).data.metrics)) == f"best/{OBJECTIVE}"


def test_a_finished_search_says_the_same_again_and_the_verdict_comes_first(cli, search, options):
    flags = [f"--set={key}={value}" for key, value in UNBLENDED.items()]
    printed = cli.text("tune", "gpan", "--trials=5", "--name=five", "--config", options["config"], *flags)
    assert printed.splitlines()[0] == search.verdict["text"]
    assert search.compare in printed


def test_an_interrupted_search_resumes_and_extends_to_the_same_end(search, options):
    class Impatient(Progress):
        def advance(self, what, done, total):
            calls.append(done)
            if calls.count(3) == 2:  # trial 2 has ended, and trial 3 begins
                raise KeyboardInterrupt

    calls, request = [], Request("gpan", name="again", **options)
    with pytest.raises(KeyboardInterrupt):
        tune(request, SearchOptions(4, parallel=1), Impatient())
    until(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], 20)
    client = open_client()
    (stopped,) = client.search_runs([client.get_run(search.run_id).info.experiment_id], "run_name = 'again'")
    family = [stopped, *children(stopped.info.run_id, "trial")]
    assert [run.info.status for run in family] == ["KILLED", *["FINISHED"] * 3, "KILLED"]
    resumed = tune(request, SearchOptions(5, parallel=1), Progress())
    assert [run.data.params for run in children(resumed.run_id, "trial")] == [
        run.data.params for run in children(search.run_id, "trial")
    ]
    assert (resumed.verdict, resumed.metrics) == (search.verdict, pytest.approx(search.metrics))


def test_a_data_key_is_searched_only_if_validation_stays_the_same():
    log, start = days(2), {"data.min_item_count": 50}
    with pytest.raises(gpan.InputError, match=r"data.validation=0.2 changes the validation examples"):
        gpan.tune("itemknn", log, space={"data.validation": [0.1, 0.2]})
    request = Request("itemknn", log, base=configure("itemknn", start))
    result = tune(request, SearchOptions(space={"data.min_item_count": [1]}, parallel=1), Progress())
    assert (len(result.trials), result.verdict["improved"]) == (2, True)
    assert gpan.load(result.model).model.config.data.min_item_count == 1


def test_networks_are_combined_only_while_they_add_something(monkeypatch):
    space, options = {"train.l2": [0.06, 0.07]}, {"overrides": QUICK, "parallel": 1}
    monkeypatch.setattr(trials_module, "COST_PENALTY", -50)  # so that any network is worth its cost
    result = gpan.tune("gpan", days(2), space=space, name="pair", networks=2, **options)
    first, second = result.members
    (run,) = children(result.run_id, "combination")
    assert second["kept"] and second["query_time"] < 2
    assert second["gain"] == run.data.metrics["gain"] == second[OBJECTIVE] - first[OBJECTIVE]
    assert result.metrics[OBJECTIVE] == second[OBJECTIVE]
    assert "Networks under one ranker" in Path(result.report).read_text()
    (member,) = gpan.load(result.model).model.members
    assert member.config.seed == second["trial"] != result.config["seed"] == first["trial"]
    assert member.config.train.l2 == next(
        t["train.l2"] for t in result.trials if t["trial"] == second["trial"]
    )
    assert Request("gpan", config=result.winner).run_config().flat() == result.config
    monkeypatch.setattr(trials_module, "COST_PENALTY", 50)
    again = gpan.tune("gpan", days(2), space=space, name="pair", networks=2, **options)
    assert [row["kept"] for row in again.members] == [True, False, False]
    assert gpan.load(again.model).model.members == []


def test_where_no_model_is_named_another_kind_is_tried_and_can_join():
    result = gpan.tune(data=days(2), trials=2, parallel=1, overrides=QUICK)
    assert {row["trial"]: row["model"] for row in result.trials} == {0: "gpan", 1: "sasrec"}
    assert {row["model"] for row in result.members} == {"gpan", "sasrec"}
    assert gpan.load(result.model).model.config.name == result.config["model"] == result.members[0]["model"]


def test_a_name_is_refused_with_another_space(search, options, tmp_path):
    (tmp_path / "space.yaml").write_text("model.layers: [1, 2]")
    with pytest.raises(gpan.InputError, match="another search space"):
        gpan.tune("gpan", name="five", space=tmp_path / "space.yaml", **options)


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
    # A ranker's fit samples its examples by their scores, so rounding gives it other weights that do as well.
    models = [gpan.load(result.model).model for result in (one, two)]
    weights = [{k: t for k, t in m.state_dict().items() if k not in m.calibration()} for m in models]
    torch.testing.assert_close(*weights, rtol=0, atol=2e-3)
    assert hosts
    assert hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def test_a_search_of_format_1_goes_on_with_the_model_that_it_began_with():
    options = {"overrides": QUICK | {"train.epochs": 1}, "name": "old"}
    its_default_space = {
        "model.layers": {"low": 1, "high": 4},
        "train.lr_decay": {"low": 0.003, "high": 0.5, "log": True},
        "model.dropout": {"low": 0.0, "high": 0.5},
        "train.l2": {"low": 0.001, "high": 0.5, "log": True},
    }
    begun = tune(Request("gpan", format=1, **options), SearchOptions(1, space=its_default_space), Progress())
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
    (tmp_path / "space.yaml").write_text("model.item_shrink: {low: 2.9, high: 3.1}")
    again = retrain(3800, "--trials=2", "--space", tmp_path / "space.yaml", "--config", config_file(tmp_path))
    assert again.model.item_shrink == 3  # no draw would hit it: the last search suggests it
    assert (found.model.user_shrink, found.model.item_shrink) == (5, 3)
    assert (later.model, found.data.cut != "auto", later.data.cut) == (found.model, True, "auto")


def config_file(folder):
    (folder / "start.yaml").write_text("model.item_shrink: 5000")
    return folder / "start.yaml"


def test_runs_at_a_time_are_limited_by_memory_but_never_to_none():
    with cluster.connect() as ours:
        memory, small = ours.nodes[0]["memory"], Resources(cpus=0.1)
        sizes = [int(memory * share) - cluster.PROCESS_BYTES for share in (0.3, 0.6, 2)]
        assert [ours.runs_that_fit(small, size) for size in sizes] == [3, 1, 1]
