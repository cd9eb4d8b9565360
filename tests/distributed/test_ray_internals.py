"""Each private call into Ray, on a real one. A Ray release that changes one fails here."""

import re

import pytest
import ray
import torch
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.util import placement_group, placement_group_table

from gpan.core.errors import InputError
from gpan.distributed import cluster, ddp, ray_internals
from gpan.distributed.checkpoint_channel import PART_BYTES, CheckpointChannel
from gpan.distributed.local import ray_environment
from gpan.training.checkpoint import Checkpoint, Epoch, History
from tests.commands import ROOT, until


@ray.remote(num_cpus=0)
class TrainController:
    def reserve(self):
        ray.get((group := placement_group([{"CPU": 0.1}], lifetime="detached")).ready())
        return group


@pytest.fixture(scope="module")
def local_ray(tmp_path_factory):
    long = tmp_path_factory.mktemp("t" * 80)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tempfile.tempdir", str(long))
        patch.setenv("TMPDIR", str(long))
        with cluster.connect():
            yield


def test_no_other_file_calls_rays_private_api():
    private = re.compile(r"ray\.(_\w+|experimental|autoscaler|core)|\._tune_controller|\"_node_ip")
    users = [path.name for path in (ROOT / "gpan").rglob("*.py") if private.search(path.read_text())]
    assert users == ["ray_internals.py"]


def test_a_local_cluster_stays_on_loopback_and_starts_under_a_long_tmpdir(local_ray):
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]


def test_a_checkpoint_crosses_the_channel_whole_or_not_at_all(local_ray):
    weights = {
        "long": torch.arange(PART_BYTES // 7),
        "transposed": torch.rand(3, 5).T,
        "slice": torch.arange(9)[4:],
        "scalar": torch.tensor(0.5),
        "empty": torch.zeros(0, 4, dtype=torch.int32),
        "flags": torch.tensor([True, False]),
        "half:width": torch.rand(3).bfloat16(),
    }
    epoch = Epoch(1, {"train/loss": 2.0}, 10, 0.1)
    sent = Checkpoint(History((epoch,), epoch, False), weights, {"scalar/step": torch.ones(())}, {})
    channel = ray.remote(CheckpointChannel).options(num_cpus=0).remote()
    assert ddp.get_checkpoint(channel) is None
    ddp.put_checkpoint(channel, sent)
    ray.get(channel.put_part.remote(0, b"of a worker that then died", 999))
    received = ddp.get_checkpoint(channel)
    assert received.history == sent.history
    torch.testing.assert_close(received.tensors(), sent.tensors(), rtol=0, atol=0)
    received.weights["scalar"].zero_()
    assert ddp.get_checkpoint(channel).weights["scalar"] == 0.5


def test_a_ray_tmpdir_that_is_too_long_is_named(monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", "/tmp/" + "t" * 80)
    with pytest.raises(InputError, match="RAY_TMPDIR is too long"):
        ray_environment()


def test_a_cluster_without_an_autoscaler_launches_nothing(local_ray):
    assert ray_internals.is_launching_nodes() is False


def test_only_the_reservation_of_a_dead_train_controller_is_released(local_ray):
    dead, alive = TrainController.remote(), TrainController.remote()
    orphan, owned = ray.get([dead.reserve.remote(), alive.reserve.remote()])
    ray.kill(dead)
    until(
        lambda: (
            ray_internals.release_orphaned_workers() or placement_group_table(orphan)["state"] == "REMOVED"
        ),
        20,
    )
    assert placement_group_table(owned)["state"] == "CREATED"


def test_tunes_actors_can_be_ended_from_a_scheduler(local_ray, tmp_path):
    class Scheduler(FIFOScheduler):
        def on_trial_add(self, tune_controller, trial):
            cleanups.append(ray_internals.actor_cleanup(tune_controller))
            raise InterruptedError

    cleanups = []
    with pytest.raises(Exception):  # noqa: B017 (Tune wraps it)
        config = tune.TuneConfig(scheduler=Scheduler())
        tune.Tuner(
            lambda _: None, tune_config=config, run_config=tune.RunConfig(storage_path=tmp_path, verbose=0)
        ).fit()
    assert cleanups[0]() is None
