"""The README's way in: a head, `ray job submit`, and results that outlive the cluster."""

import json
import os
import subprocess
import sys
import zipfile

import gpan
from tests.commands import BIN, QUICK, ROOT, background, free_port, head_command, until


def test_a_job_submitted_with_its_working_directory_leaves_its_model_behind(tmp_path):
    dashboard, log = free_port(), tmp_path / "head.log"
    with background(head_command(free_port(), dashboard), log, cwd=tmp_path):
        until(lambda: "Ray runtime started" in log.read_text())
        submit = [BIN / "ray", "job", "submit", f"--address=http://127.0.0.1:{dashboard}", "--working-dir=."]
        job = ["python", "jobs/tune_gpan.py", "--trials=1", "--set=train.epochs=1", "--json", *QUICK]
        done = subprocess.run([*submit, "--", *job], cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    (result,) = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    assert len(gpan.load(result["run_id"]).recommend([["3"]])) == 20


def test_the_wheel_tunes_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site := tmp_path / "site")
    program = f"import gpan.cli; assert gpan.__file__.startswith({str(site)!r}); gpan.cli.main()"
    command = [sys.executable, "-c", program, "tune", "gpan", "--trials=1", "--set=train.epochs=1", *QUICK]
    environment = os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "Leaderboard" in done.stdout
    assert len(done.stderr.splitlines()) < 10, done.stderr  # our lines, not Ray's log
    assert {path.name for path in tmp_path.iterdir() if path.suffix != ".whl"} == {"site"}
