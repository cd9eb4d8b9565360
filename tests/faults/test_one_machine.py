"""Things that die on one machine. Those not marked `faults` are quick enough for every test run."""

import os
import secrets
import signal
import subprocess
from contextlib import contextmanager

import pytest

import gpan
from gpan.serving.server.follower import RegistryFollower
from tests.commands import BIN, QUICK, free_port, until
from tests.faults.services import postgres, ray_head
from tests.faults.watch import (
    SLOW,
    agents,
    at_epoch,
    command,
    finished,
    logged_steps,
    processes,
    ray_job,
    runs,
)


def statuses(name):
    return [run.info.status for run in (*runs(name), *runs(name, "trial"), *runs(name, "refit"))]


def kill_the_trial():
    (trial,) = processes("Trainable.train") + processes("TrialActor")
    trial.kill()


def test_a_search_survives_a_killed_trial_a_killed_driver_and_ctrl_c(folder):
    search = ["tune", "gpan", "--trials=2", "--parallel=1", "--cpus=1", "--name=hardy", *SLOW]
    log = folder / "hardy.log"
    assert not runs("hardy")
    with command(log, *search) as driver:
        until(lambda: at_epoch(runs("hardy", "trial")) >= 1)
        kill_the_trial()
        until(lambda: at_epoch(runs("hardy", "trial")[1:]) >= 1)
        assert len(agents()) == 2
        driver.kill()
        until(lambda: set(processes()) <= set(agents()), 60)
    first = runs("hardy", "trial")[0]
    assert statuses("hardy") == ["RUNNING", "FINISHED", "RUNNING"]

    with command(log, *search) as driver:
        until(lambda: at_epoch(runs("hardy", "trial")[1:]) >= 2)
        os.killpg(driver.pid, signal.SIGINT)
        assert driver.wait(60) == 130
        until(lambda: not processes(), 30)
    assert "RUNNING" not in statuses("hardy")

    result = finished(log, *search)
    assert statuses("hardy") == ["FINISHED"] * 4
    assert runs("hardy", "trial")[0].info.end_time == first.info.end_time
    assert [logged_steps(run) for run in runs("hardy", "trial")] == [[1, 2, 3]] * 2
    assert "Traceback" not in log.read_text()
    undisturbed = gpan.train("gpan", overrides=first.data.params, cpus=1).metrics["val/mrr_at_20"]
    assert [row["val/mrr_at_20"] for row in result["trials"] if row["trial"] == 0] == [undisturbed]


@pytest.mark.faults
def test_a_killed_trial_goes_on_with_new_workers(folder):
    search = ["tune", "gpan", "--trials=1", "--workers=2", "--cpus=1", "--name=wide", *SLOW]
    two_cpus = '{"CPU": 2}'  # no room for new workers beside the old
    with command(folder / "wide.log", *search, RAY_OVERRIDE_RESOURCES=two_cpus) as driver:
        until(lambda: at_epoch(runs("wide", "trial")) >= 1)
        kill_the_trial()
        driver.result()
    assert statuses("wide") == ["FINISHED"] * 3
    assert logged_steps(runs("wide", "trial")[0]) == [1, 2, 3]


@pytest.mark.faults
def test_rays_agents_follow_a_killed_driver(folder):
    with command(folder / "agents.log", "tune", "gpan", "--name=agents", *SLOW) as driver:
        until(lambda: at_epoch(runs("agents", "trial")) >= 1)
        assert len(agents()) == 2
        driver.kill()
        until(lambda: not processes(), 120)


@pytest.mark.faults
@pytest.mark.parametrize("workers", [1, 2])
def test_ray_job_stop_closes_the_runs_and_leaves_no_process(folder, workers):
    name = f"stopped-{workers}"
    assert not runs(name)
    with ray_head(folder, "--num-cpus=2") as (_, jobs):
        job = ["python", "jobs/tune_gpan.py", f"--name={name}", f"--workers={workers}", *SLOW]
        ray_job(jobs, "submit", "--no-wait", f"--submission-id={name}", "--", *job)
        until(lambda: at_epoch(runs(name, "trial")) >= 1)
        ray_job(jobs, "stop", name)
        titles = ("tune_gpan.py", "Trainable", "TrialActor", "TrainWorker", "TrainController", "Mailbox")
        until(lambda: not any(map(processes, titles)), 60)
    assert runs(name)[0].info.status == "KILLED"
    assert "RUNNING" not in statuses(name)


@contextmanager
def scaled_to_zero(folder, monkeypatch, version_2, node="{CPU: 1}"):
    """A head with no CPU, whose autoscaler can add one such node. Yields its address."""
    port, head = free_port(), "f" * 51 + "00000"  # the id that Ray's stand-in provider gives the head
    (config := folder / "autoscaler.yaml").write_text(
        AUTOSCALER.replace("PORT", str(port)).replace("HEAD", head).replace("{CPU: 1}", node)
    )
    for name in ("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"):
        monkeypatch.setenv(name, head)
    monkeypatch.setenv("RAY_FAKE_CLUSTER", "1")
    monkeypatch.setenv("RAY_enable_autoscaler_v2", version_2)
    with ray_head(folder, "--num-cpus=0", f"--autoscaling-config={config}", port=port) as (address, _):
        yield address


@pytest.mark.faults
@pytest.mark.parametrize("version_2", ["0", "1"])
def test_an_autoscalers_node_is_awaited(folder, monkeypatch, version_2):
    with scaled_to_zero(folder, monkeypatch, version_2) as address:
        result = finished(log := folder / f"grow-{version_2}.log", "train", "pop", RAY_ADDRESS=address)
    assert "are awaited" in log.read_text()
    assert result["metrics"]["test/hit_at_20"] > 0


# Prints what `train` would run on, if torch could use every GPU that Ray counts.
ALLOCATE = """
from gpan.training.progress import Progress
from gpan.distributed import cluster
from gpan.distributed.resources import Resources
from gpan.workflows import train
cluster.gpu_problem = train.gpu_problem = lambda: None
with train.allocate_resources(Resources(), Progress()) as (resources, on_workers):
    print(f"{resources}; reserved: {on_workers}")
"""


def allocation(address):
    environment = os.environ | {"RAY_ADDRESS": address}
    return subprocess.check_output([BIN / "python", "-c", ALLOCATE], env=environment, text=True, timeout=600)


@pytest.mark.faults
def test_a_cluster_scaled_to_zero_uses_the_gpus_that_arrive(folder, monkeypatch):
    with scaled_to_zero(folder, monkeypatch, "1", "{CPU: 2, GPU: 1}") as address:
        assert "1 worker with 2 CPUs and 1 GPU; reserved: True" in allocation(address)


@pytest.mark.faults
def test_a_one_node_clusters_gpu_is_reserved_or_if_torch_cannot_use_it_left_alone(folder, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")  # a GPU for Ray to count, and for no torch to find
    with ray_head(folder, "--num-cpus=1", "--num-gpus=1") as (address, _):
        assert "1 GPU; reserved: True" in allocation(address)
        search, log = ["tune", "itemknn", "--trials=1"], folder / "no-gpu.log"
        assert finished(log, *search, RAY_ADDRESS=address)["metrics"]
        assert "Using CPUs: Ray counts a GPU, but torch" in log.read_text()
        with command(log, *search, "--gpus=1", RAY_ADDRESS=address) as refused:
            assert refused.wait(300) == 2
        assert "or give --gpus 0" in log.read_text()


@pytest.mark.faults
def test_a_postgresql_store_needs_no_driver_in_its_address(folder, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", password := secrets.token_hex())
    with postgres(folder, password) as port:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"postgresql://mlflow@127.0.0.1:{port}/mlflow")
        decisions = [gpan.retrain("pg", model="bias", seed=seed) for seed in (1, 2)]
        assert [(each.promoted, each.version) for each in decisions] == [(True, 1), (True, 2)]
        assert gpan.rollback("pg").version == 1
        assert RegistryFollower("models:/pg@champion").model.version == 1


AUTOSCALER = """
cluster_name: fake
max_workers: 1
provider:
  type: external
  module: ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider
  gcs_address: 127.0.0.1:PORT
  head_node_id: HEAD
  use_node_id_as_ip: true
  disable_node_updaters: true
  disable_launch_config_check: true
head_node_type: ray.head.default
available_node_types:
  ray.head.default: {resources: {CPU: 0}, node_config: {}, max_workers: 0}
  worker: {resources: {CPU: 1}, node_config: {}, min_workers: 0, max_workers: 1}
auth: {}
docker: {}
upscaling_speed: 1.0
idle_timeout_minutes: 5
file_mounts: {}
cluster_synced_files: []
initialization_commands: []
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands: []
worker_start_ray_commands: []
"""


@pytest.mark.faults
def test_the_champion_outlives_a_kill_at_each_stage_of_a_promotion(folder):
    retrain = ["retrain", "killed", "--model=gpan", "--margin=0.5", *QUICK, "--set=train.lr=0.02", "--cpus=1"]
    assert finished(folder / "kill.log", *retrain)["promoted"]
    first = gpan.load("models:/killed@champion").trained_on
    for stage in ("log_artifacts", "create_model_version", "set_registered_model_alias"):
        die = f"mlflow.MlflowClient.{stage} = lambda *a, **k: os.kill(os.getpid(), 9)"
        program = f"import os, gpan.cli, mlflow; {die}; gpan.cli.main()"
        assert subprocess.run([BIN / "python", "-c", program, *retrain, "--seed=1"]).returncode == -9
        assert gpan.load("models:/killed@champion").trained_on == first
    resumed = finished(folder / "kill.log", *retrain, "--seed=1")
    assert (resumed["promoted"], resumed["version"]) == (True, 2)
    assert gpan.load("models:/killed@champion").model.config.seed == 1


@pytest.mark.faults
def test_the_champion_outlives_a_full_disk(folder):
    """The store is on a small disk of its own, which has less room each time than a retraining needs."""
    retrain = " ".join(["gpan retrain full --model=gpan --margin=0.5 --set=train.lr=0.02 --cpus=1", *QUICK])
    script = f"""
        mount -t tmpfs -o size=16m tmpfs "$GPAN_HOME"
        {retrain}
        for room in 0 150 500; do
            dd if=/dev/zero of="$GPAN_HOME/ballast" bs=1k 2>/dev/null || true
            truncate -s -${{room}}K "$GPAN_HOME/ballast"
            if timeout 120 {retrain} --seed=$((room + 1)); then exit 9; else test $? -le 2; fi
            gpan recommend models:/full@champion 3 4 -k 1 --json
            rm "$GPAN_HOME/ballast"
        done
    """
    path = {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    command = ["unshare", "--map-root-user", "--mount", "bash", "-ec", script]
    done = subprocess.run(command, env=os.environ | path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    answers = [line for line in done.stdout.splitlines() if line.startswith('{"rows"')]
    assert (len(answers), len(set(answers))) == (3, 1)
    assert "Traceback" not in done.stderr, done.stderr
