import os
import time
from pathlib import Path

import pytest

from gpan.core.errors import InputError
from gpan.core.files import on_a_volume
from gpan.distributed.checkpoint_store import FILE, CheckpointStore
from gpan.tracking.connection import open_client
from tests.commands import free_port

MOUNTS = """\
1 0 0:1 / / rw - overlay overlay rw
2 1 8:16 / /data rw - ext4 /dev/sdb rw
3 1 8:1 /var/lib/kubelet/pods/x/volumes/kubernetes.io~empty-dir/scratch /scratch rw - ext4 /dev/sda1 rw
4 1 0:2 / /dev/shm rw - tmpfs shm rw
"""


def test_only_a_persistent_volume_outlives_a_pod():
    places = ("/data/gpan", "/database", "/root/.gpan", "/scratch/gpan", "/dev/shm/gpan")
    assert [place for place in places if on_a_volume(Path(place), MOUNTS)] == ["/data/gpan"]


def test_a_store_on_a_ray_pods_own_disk_is_refused_at_the_start(cli, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("RAY_CLUSTER_NAME", "nightly")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:////mlflow.db")
    assert "would vanish" in cli.refusal("train", "pop")


def test_a_store_that_does_not_answer_is_refused_without_its_password(cli, monkeypatch):
    for scheme in ("http", "postgresql+psycopg2"):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"{scheme}://me:hunter2@127.0.0.1:{free_port()}/db")
        refusal = cli.refusal("train", "pop")
        assert "MLFLOW_TRACKING_URI" in refusal
        assert "hunter2" not in refusal


def test_abandoned_checkpoints_are_removed_and_nothing_else(tmp_path):
    files = {"a" * 32: FILE, "b" * 32: FILE, "c" * 32: "mine.txt", "mine": FILE}
    for folder, name in files.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / name).touch()
        age = 86_400 * (13 if folder == "b" * 32 else 15)
        os.utime(tmp_path / folder / name, (time.time() - age,) * 2)
    CheckpointStore.open(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == set(files) - {"a" * 32}


def test_an_unknown_kind_of_storage_is_refused():
    with pytest.raises(InputError, match="Cannot write checkpoints"):
        CheckpointStore.open("nonsense://bucket")


def test_a_store_that_takes_no_files_is_refused_and_its_run_closed(cli, monkeypatch):
    client = open_client()
    experiment = client.create_experiment("read-only", "file:///dev/null/artifacts")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "read-only")
    assert "Cannot store files" in cli.refusal("train", "pop")
    assert [run.info.status for run in client.search_runs([experiment])] == ["FAILED"]


@pytest.mark.parametrize(
    ("form", "message"), [("{}", "No Ray cluster answers"), ("http://{}", "a job server")]
)
def test_a_ray_address_with_no_cluster_is_refused_at_once(cli, monkeypatch, form, message):
    monkeypatch.setenv("RAY_ADDRESS", form.format(f"127.0.0.1:{free_port()}"))
    assert message in cli.refusal("tune", "gpan")
