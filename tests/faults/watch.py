"""Looking at a running gpan from outside."""

import json
import os
import subprocess
from contextlib import contextmanager, suppress

import psutil

from gpan.tracking.connection import open_client
from tests.commands import BIN, QUICK, background

SLOW = [*QUICK, "--set=train.batch_size=32", "--set=train.epochs=3"]
"""Epochs of a few seconds, long enough to be interrupted."""


def runs(name, role=None):
    """The run of this name, or its children of one role."""
    client = open_client()
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    found = client.search_runs(experiments, f"run_name = '{name}'")
    if not (role and found):
        return found
    query = f"tags.`mlflow.parentRunId` = '{found[0].info.run_id}' and tags.`gpan.role` = '{role}'"
    return sorted(client.search_runs(experiments, query), key=lambda run: run.info.start_time)


def at_epoch(found):
    return max((run.data.metrics.get("epoch", 0) for run in found), default=0)


def logged_steps(run, metric="train/loss"):
    return [point.step for point in open_client().get_metric_history(run.info.run_id, metric)]


def processes(title=""):
    """The live processes that this module's commands have started, however far down."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            ours = (
                process.environ().get("RAY_TMPDIR") == os.environ["RAY_TMPDIR"] and process.pid != os.getpid()
            )
            if ours and title in " ".join(process.cmdline()) and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def agents():
    """When their node is killed, these two spend a fixed minute on reporting it to a head that is gone."""
    return processes("ray::DashboardAgent") + processes("ray::RuntimeEnvAgent")


@contextmanager
def command(log, *arguments, **variables):
    """gpan in the background. `result()` waits for it to succeed, and returns its JSON."""
    with background([BIN / "gpan", *arguments, "--json"], log, env=os.environ | variables) as process:

        def result():
            assert process.wait(900) == 0, log.read_text()
            return json.loads([line for line in log.read_text().splitlines() if line.startswith('{"')][-1])

        process.result = result
        yield process


def finished(log, *arguments, **variables):
    with command(log, *arguments, **variables) as process:
        return process.result()


def ray_job(address, verb, *arguments):
    words = [BIN / "ray", "job", verb, f"--address={address}", *arguments]
    done = subprocess.run(words, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
