"""Studies on a real Ray and MLflow. The tests share one local cluster."""

import os
import re
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import ray

import gpan
from gpan.core.errors import TrainingError
from gpan.distributed import cluster
from gpan.tracking.connection import open_client
from gpan.tracking.store import TrackingStore
from gpan.training.progress import Progress
from gpan.workflows.request import Request
from gpan.workflows.study import StudyScope, select_study, study
from tests.commands import QUICK, until
from tests.toys import SMALL, walks
from tests.workflows.test_tune import children

ABLATION = select_study("ablation", None, "demo", None)


@pytest.fixture(scope="module", autouse=True)
def local_ray():
    with cluster.connect():
        yield


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    """With times, since without them rising ids would look like a sorted export, whose order is dropped."""
    events = [(number, item) for number, session in enumerate(walks(400, 60)) for item in session]
    rows = [f"{number},{item},{1_700_000_000 + 7 * n}\n" for n, (number, item) in enumerate(events)]
    path = tmp_path_factory.mktemp("data") / "clicks.csv"
    path.write_text("".join(["session,item,time\n", *rows]))
    return path


def processes_named(title):
    return [each for each in psutil.Process().children(recursive=True) if each.name().startswith(title)]


def test_a_study_is_a_parent_with_a_child_for_each_variant_and_seed(cli, clicks, tmp_path):
    command = ["study", "ablation", "--data", clicks, *QUICK, "--name=parts"]
    first = cli.json(*command, "--only=gpan-n")
    (earlier,) = children(first["run_id"], "variant")
    result = cli.json(*command, "--seeds=2", "--out", tmp_path)
    runs = {
        (r.data.params["variant"], r.data.params["seed"]): r for r in children(first["run_id"], "variant")
    }
    assert set(runs) == {(variant, seed) for variant in ("GPAN", "GPAN-N", "GPAN-S") for seed in "01"}
    assert runs["GPAN-N", "0"].info.end_time == earlier.info.end_time

    alone = cli.json(
        "train", "gpan", "--data", clicks, *QUICK, "--set=model.undirected=false", "--seed=1", "--cpus=1"
    )
    assert runs["GPAN-S", "1"].data.metrics["test/mrr_at_20"] == pytest.approx(
        alone["metrics"]["test/mrr_at_20"]
    )
    for row in result["rows"]:
        figures = [runs[row["variant"], seed].data.metrics["test/mrr_at_20"] for seed in "01"]
        assert row["test/mrr_at_20"] == pytest.approx(sum(figures) / 2)
        assert 0 < row["test/network_mrr_at_20"] < row["test/mrr_at_20"]
    assert set(result["baselines"]) == {"pop", "recent"}
    client, files = open_client(), {"report.html", "table.csv", "table.md", "figure.png"}
    assert client.get_run(result["run_id"]).data.tags["gpan.role"] == "study"
    assert {path.name for path in tmp_path.iterdir()} == files
    assert {found.path for found in client.list_artifacts(result["run_id"])} >= files
    assert cli.json(*command)["rows"] == result["rows"]
    page = cli.text(*command)
    assert "Each variant minus GPAN" in page and "Each network alone minus that of GPAN" in page
    assert "other settings" in cli.refusal(*command, "--set=train.lr=0.1")


def test_the_sparsity_level_is_a_parameter_and_a_step(cli, tmp_path):
    result = cli.json("study", "sparsity", "--only=bias,", "--out", tmp_path)
    client, levels = open_client(), list(range(10, 100, 10))
    curve = {m.step: m.value for m in client.get_metric_history(result["run_id"], "bias/test/rmse")}
    assert sorted(curve) == levels
    assert sorted(result["baselines"]) == [f"{name}-{level}" for name in ("mean", "pop") for level in levels]
    listed = re.findall(r"^\| mean \| (\d+) ", (tmp_path / "table.md").read_text(), re.M)
    assert listed[:9] == list(map(str, levels))
    assert curve[10] < curve[50] < curve[90]
    for run in children(result["run_id"], "variant"):
        (point,) = client.get_metric_history(run.info.run_id, "test/rmse")
        assert (
            point.step
            == int(run.data.params["sparsity"])
            == round(100 * float(run.data.params["data.sparsity"]))
        )
        assert point.value == curve[point.step]


def test_a_study_outlives_a_killed_worker_and_an_interruption(clicks):
    class Troublesome(Progress):
        def advance(self, what, done, total):
            calls.append(done)
            if len(calls) == 2:  # the first run has done an epoch
                for process in processes_named(("ray::Resource", "ray::TrialActor")):
                    process.kill()
                    killed.append(process)
            if calls.count(1) == 3:  # and so has the second
                raise KeyboardInterrupt

    calls, killed, options = [], [], {"overrides": SMALL | {"train.epochs": 6, "train.patience": 6}}
    request = Request("gpan", clicks, name="troubled", **options)
    with pytest.raises(KeyboardInterrupt):
        study(ABLATION, request, StudyScope(parallel=1), Troublesome())
    assert killed
    until(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], 20)
    resumed = study(ABLATION, request, StudyScope(), Progress())
    assert [run.info.status for run in children(resumed.run_id, "variant")] == ["FINISHED"] * 3
    calm = gpan.study("ablation", clicks, only="gpan, gpan-n,GPAN-S", **options)
    assert [row["test/loss"] for row in resumed.rows] == [row["test/loss"] for row in calm.rows]
    assert not list(Path(os.environ["GPAN_HOME"], "checkpoints", resumed.run_id).rglob("*.safetensors"))


@pytest.mark.faults
def test_an_interrupted_study_releases_its_ddp_workers(clicks):
    class Impatient(Progress):
        def advance(self, what, done, total):
            calls.append(done)
            if len(calls) == 2:
                raise KeyboardInterrupt

    calls, endless = [], SMALL | {"train.epochs": 1000, "train.patience": 1000}
    request = Request("gpan", clicks, overrides=endless, workers=2, cpus=0.5, gpus=0)
    with pytest.raises(KeyboardInterrupt):
        study(ABLATION, request, StudyScope(parallel=1), Impatient())
    until(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], 90)


@pytest.mark.faults
def test_a_run_whose_process_is_killed_goes_on_with_new_ddp_workers(clicks):
    class Troublesome(Progress):
        def advance(self, what, done, total):
            calls.append(done)
            if len(calls) == 2:
                (process,) = processes_named(("ray::Resource", "ray::TrialActor"))
                process.kill()

    calls, steady = [], SMALL | {"train.epochs": 6, "train.patience": 6}
    cpus = ray.cluster_resources()["CPU"] / 2  # no room for new workers beside the old
    request = Request("gpan", clicks, overrides=steady, workers=2, cpus=cpus, gpus=0)
    (row,) = study(ABLATION, request, StudyScope(only=["GPAN"]), Troublesome()).rows
    assert row["epochs"] == 6
    until(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], 90)


def test_a_run_whose_result_could_not_be_stored_keeps_its_checkpoint_and_resumes(clicks):
    class Obstructive(Progress):
        def advance(self, what, done, total):
            if not blocked:  # a file where the run's artifact folder should be
                (run,) = until(lambda: [r for r in open_client().search_runs([experiment]) if is_ours(r)], 20)
                blocked.append(Path(run.info.artifact_uri.removeprefix("file://")).parent)
                blocked[0].touch()

    def is_ours(run):
        return run.data.tags.get("gpan.child") == "GPAN-seed77"

    with closing(TrackingStore()) as store:
        experiment, blocked = store.experiment_id, []
    request, scope = (
        Request("gpan", clicks, name="blocked", overrides=SMALL, seed=77),
        StudyScope(only=["GPAN"]),
    )
    with pytest.raises(TrainingError, match="MLflow failed"):
        study(ABLATION, request, scope, Obstructive())
    assert list(Path(os.environ["GPAN_HOME"], "checkpoints").glob("*/GPAN-seed77-*/*.safetensors"))
    blocked[0].unlink()
    resumed = study(ABLATION, request, scope, Progress())
    assert [run.info.status for run in children(resumed.run_id, "variant")] == ["FINISHED"]
    assert study(ABLATION, request, scope, Progress()).rows == resumed.rows


def test_the_report_says_what_each_run_ran_on(cli, clicks, tmp_path):
    command = ["study", "baselines", "--data", clicks, "--name=moved", "--out", tmp_path]
    cli.json(*command, "--only=pop", "--cpus=1")
    cli.json(*command, "--only=recent", "--cpus=0.5")
    assert "1 worker with 1 CPU; 1 worker with 0.5 CPU" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("name", ["table.csv", "table.md", "figure.png", "report.html"])
def test_a_report_never_replaces_the_users_file(cli, tmp_path, name):
    (tmp_path / name).write_text("mine")
    assert f"has a {name} that is not" in cli.refusal("study", "baselines", "--only=pop", "--out", tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_a_failed_run_fails_the_study_but_the_others_are_reported(cli, clicks, tmp_path):
    command = ["study", "baselines", "--data", clicks, "--name=shaky"]
    status, _, err = cli.run(*command, "--only=pop,stamp", "--set=train.lr=1e30", "--out", tmp_path)
    assert status == 1
    assert "1 of 2 runs failed. stamp-seed0: The" in err
    assert "| pop |" in (tmp_path / "table.md").read_text()
    mended = cli.json(*command, "--only=stamp", "--set=train.lr=0.01", "--set=model.dim=50")
    assert [row["variant"] for row in mended["rows"]] == ["pop", "stamp"]
    assert list(mended["baselines"]) == ["recent"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ablatoin"], "Did you mean 'ablation'"),
        (["depth", "--task=ratings"], "not a study of ratings"),
        (["depth", "--data=amazon-toys"], "holds ratings"),
        (["baselines", "--only=srgn"], "Did you mean 'srgnn'"),
        (["baselines", "--only=,"], "--only names no variant"),
        (["baselines", "--seeds=0"], "--seeds must be"),
        (["baselines", "--out=/dev/null/report"], "Cannot save a report"),
    ],
)
def test_bad_input_is_refused(cli, arguments, message):
    assert message in cli.refusal("study", *arguments)
