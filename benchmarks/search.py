"""The share of the cores' time that a search spends training or evaluating: python benchmarks/search.py

It times the whole `gpan tune` command, start-up and refit included. Flags go to that command.
"""

import json
import os
import subprocess
import sys
import tempfile

import joblib
from timing import now, print_table

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(GPAN_HOME=home, MLFLOW_TRACKING_URI=f"sqlite:///{home}/mlflow.db")
        command = [sys.executable, "-m", "gpan", "tune", "gpan", "--data=diginetica", "--trials=16", "--json"]
        started = now()
        result = json.loads(subprocess.check_output([*command, *sys.argv[1:]]))
        wall = now() - started
        from gpan.tracking.store import open_client

        client = open_client()
        experiment = client.get_run(result["run_id"]).info.experiment_id
        (refit,) = client.search_runs([experiment], "tags.`gpan.role` = 'refit'")
    cores, refitting = joblib.cpu_count(), (refit.info.end_time - refit.info.start_time) / 1000
    busy = sum(trial["seconds"] for trial in result["trials"])
    refit_cores = int(refit.data.tags["gpan.resources"].split()[3])
    rows = [
        ("until the refit", f"{busy / cores / (wall - refitting):.0%}", f"{wall - refitting:.0f} s"),
        ("the whole command", f"{(busy + refit_cores * refitting) / cores / wall:.0%}", f"{wall:.0f} s"),
    ]
    print_table((f"{len(result['trials'])} trials", "cores' time training or evaluating", "wall time"), rows)
