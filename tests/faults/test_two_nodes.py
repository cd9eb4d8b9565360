"""Two Ray nodes with no folder in common, MLflow on PostgreSQL with passwords on, and an S3 store."""

import os
import secrets
import signal
import time
from contextlib import ExitStack

import boto3
import pandas as pd
import pytest
import requests
import torch

import gpan
from gpan.ingest.cache import SETTLED_SECONDS
from tests.commands import QUICK, free_port, until
from tests.faults import services
from tests.faults.watch import SLOW, at_epoch, command, finished, logged_steps, processes, ray_job, runs
from tests.toys import recommender, small, walks

pytestmark = pytest.mark.faults
STORAGE = f"--storage=s3://{services.BUCKET}/checkpoints"
SECRET = secrets.token_hex(12)


class Site:
    def __init__(self, folder, stack, s3_port, mlflow_port):
        self.folder, self.mlflow_port = folder, mlflow_port
        self.database = stack.enter_context(services.postgres(folder, SECRET))
        stack.enter_context(services.object_store(folder, s3_port, SECRET))
        self.mlflow = stack.enter_context(ExitStack())
        self.start_mlflow()
        self.address, self.jobs = stack.enter_context(services.ray_head(folder, "--num-cpus=1"))
        self.nodes = stack.enter_context(ExitStack())
        self.add_node()

    def start_mlflow(self):
        self.mlflow.enter_context(services.mlflow_server(self.folder, self.mlflow_port, self.database))

    def add_node(self):
        self.node = self.nodes.enter_context(services.ray_node(self.folder, self.address))


@pytest.fixture(scope="module")
def site(folder):
    s3_port, mlflow_port = free_port(), free_port()
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{s3_port}",
        "AWS_ACCESS_KEY_ID": "gpan",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "PGPASSWORD": SECRET,
        "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{mlflow_port}",
        "MLFLOW_TRACKING_USERNAME": "admin",
        "MLFLOW_TRACKING_PASSWORD": SECRET,
    }
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        for name, value in variables.items():
            patch.setenv(name, value)
        yield Site(folder, stack, s3_port, mlflow_port)


def train_workers():
    return disks_of("RayTrainWorker")


def disks_of(title):
    """Each process of this title, with the number of the disk that it sees at GPAN_HOME's parent."""
    found = processes(title)
    return {p: os.stat(f"/proc/{p.pid}/root{os.environ['RAY_TMPDIR']}").st_dev for p in found}  # noqa: PTH116


def stored(prefix):
    listing = boto3.client("s3").list_objects_v2(Bucket=services.BUCKET, Prefix=prefix)
    return [entry["Key"] for entry in listing.get("Contents", ()) if entry["Size"]]


def test_a_search_whose_trial_spans_both_nodes(site):
    job = ["python", "jobs/tune_gpan.py", "--name=wide", "--trials=1", "--workers=2", STORAGE, *SLOW]
    ray_job(
        site.jobs, "submit", "--no-wait", "--submission-id=wide", "--", *job, "--set=train.batch_size=256"
    )
    until(lambda: len(set(train_workers().values())) == 2, 300)
    until(lambda: stored("checkpoints/"))
    log = ray_job(site.jobs, "logs", "--follow", "wide")
    assert "succeeded" in log, log
    assert len(gpan.load(runs("wide")[0].info.run_id).recommend([["3"]])) == 20
    assert any(key.endswith("MLmodel") for key in stored("mlflow/"))
    assert not stored("checkpoints/")
    assert SECRET not in log + repr([*runs("wide"), *runs("wide", "trial"), *runs("wide", "refit")])
    search = f"{os.environ['MLFLOW_TRACKING_URI']}/api/2.0/mlflow/experiments/search?max_results=1"
    assert requests.get(search, timeout=30).status_code == 401


def test_a_retraining_that_searches_data_in_the_bucket_and_is_given_no_shared_storage(site):
    clicks = pd.DataFrame([(s, item) for s, items in enumerate(walks(800, 80)) for item in items])
    clicks[2] = 1_700_000_000 + 7 * clicks.index  # without times, rising ids would look like a sorted export
    body = clicks.set_axis(["session", "item", "time"], axis=1).to_csv(index=False)
    boto3.client("s3").put_object(Bucket=services.BUCKET, Key="clicks/day1.csv", Body=body)
    job = [
        "python",
        "jobs/retrain.py",
        "shop",
        f"--data=s3://{services.BUCKET}/clicks/",
        "--trials=2",
        *QUICK,
    ]
    log = ray_job(site.jobs, "submit", "--", *job, "--set=train.lr=0.02", "--set=train.batch_size=128")
    assert "promoted version 1" in log
    assert "2 at a time" in log
    assert gpan.load("models:/shop@champion").recommend([["3", "4"]], k=1)["item"].tolist() == ["5"]


def test_a_log_in_the_bucket_is_parsed_on_both_nodes_and_outputs_go_there(site, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store, base = boto3.client("s3"), f"s3://{services.BUCKET}/café logs"
    (local := site.folder / "café logs").mkdir()
    for number, name in enumerate(["day1", "day2", "day3", "day4", "día 5", "day[6]"]):
        log = pd.DataFrame([(f"{number}-{s}", i) for s, items in enumerate(walks(50, 80)) for i in items])
        log.set_axis(["session", "item"], axis=1).to_csv(local / f"{name}.csv", index=False)
        store.upload_file(str(local / f"{name}.csv"), services.BUCKET, f"café logs/{name}.csv")

    def run(*arguments, **variables):
        return finished(site.folder / "bucket.log", *arguments, **variables)

    time.sleep(SETTLED_SECONDS)
    spread = run("data", base, RAY_ADDRESS=site.address)
    assert spread["notes"]["parsed on"].count("Ray node") == 2
    assert spread["fingerprint"] == run("data", local)["fingerprint"]
    assert "parsed on" not in run("data", base, RAY_ADDRESS=site.address)["notes"]  # all are in the cache
    for name in ("day?.csv", "day[12].csv", "día 5.csv", "day[6].csv"):
        assert run("data", f"{base}/{name}")["fingerprint"] == run("data", local / name)["fingerprint"]

    model = run("train", "recent", f"--data={base}/", f"--out={base} out/model", RAY_ADDRESS=site.address)
    answers = run("recommend", model["model"], f"--input={base}/día 5.csv", f"--output={base} out/next.csv")
    assert {"café logs out/model/manifest.json", "café logs out/next.csv"} <= set(stored("café logs out/"))
    written = store.get_object(Bucket=services.BUCKET, Key="café logs out/next.csv")["Body"]
    assert len(pd.read_csv(written)) == answers["rows"] == 50 * 20
    assert not list(tmp_path.iterdir())


def test_bulk_scoring_on_both_nodes_outlives_a_killed_actor_and_writes_to_the_bucket(site):
    recommender(small()).save(model := site.folder / "bulk-model")
    log = pd.DataFrame([(s, item) for s, items in enumerate(walks(40_000)) for item in items])
    log.set_axis(["session", "item"], axis=1).to_csv(source := site.folder / "bulk.csv", index=False)
    gpan.recommend_file(model, source, here := site.folder / "here.csv", exclude=["5"])
    flags = [f"--input={source}", f"--output=s3://{services.BUCKET}/next.csv", "--exclude=5", "--workers=2"]
    with command(site.folder / "bulk.log", "recommend", model, *flags, RAY_ADDRESS=site.address) as run:
        until(lambda: len(set(disks_of("MapWorker").values())) == 2, 300)
        until(lambda: processes(".submit"))[0].kill()  # an actor's title while it scores a batch
        assert run.result()["rows"] == 40_000 * 20
    written = boto3.client("s3").get_object(Bucket=services.BUCKET, Key="next.csv")["Body"]
    assert written.read() == here.read_bytes()


def test_a_killed_worker_and_a_lost_node_change_nothing(site):
    train, cluster = ["train", "gpan", "--workers=2", STORAGE, *SLOW], {"RAY_ADDRESS": site.address}
    train += ["--set=train.batch_size=64"]
    calm = finished(site.folder / "calm.log", *train, **cluster)
    with command(site.folder / "rough.log", *train, "--name=rough", **cluster) as run:
        until(lambda: at_epoch(runs("rough")) == 1, 300)
        next(iter(train_workers())).kill()
        until(lambda: at_epoch(runs("rough")) == 2, 300)
        on_the_node = [p for p, disk in train_workers().items() if disk != site.folder.stat().st_dev]
        os.killpg(site.node.pid, signal.SIGKILL)
        on_the_node[0].kill()
        assert at_epoch(runs("rough")) == 2
        site.add_node()
        rough = run.result()
    assert rough["metrics"] == calm["metrics"]
    assert logged_steps(runs("rough")[0]) == [1, 2, 3]
    weights = [gpan.load(result["run_id"]).model.state_dict() for result in (calm, rough)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_mlflow_down_for_a_minute_loses_no_metric(site):
    log = site.folder / "outage.log"
    with command(log, "tune", "gpan", "--trials=3", "--name=outage", *SLOW, RAY_ADDRESS=site.address) as run:
        until(lambda: "Searching" in log.read_text())
        site.mlflow.close()
        back = time.monotonic() + 60
        until(lambda: "Trial 2 " in log.read_text())  # begun and ended while MLflow is away
        time.sleep(max(0, back - time.monotonic()))
        site.start_mlflow()
        run.result()
    trials = runs("outage", "trial")
    assert [run.info.status for run in trials] == ["FINISHED"] * 3
    assert list(map(logged_steps, trials)) == [[1, 2, 3]] * 3
