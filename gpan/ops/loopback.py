"""Servers for one machine, set up to listen on loopback and to call no other host."""

import os
import site
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from gpan.core.files import home

LOOPBACK = "127.0.0.1"
USER_HOME = "GPAN_USER_HOME"
"""Holds the user's real home for processes that Ray starts under its own."""

_RAY = (sys.executable, "-m", "ray.scripts.scripts")


def ray_environment() -> dict[str, str]:
    """The variables to start a one-machine Ray with.

    Even with usage statistics off, Ray asks cloud metadata addresses who hosts it, unless it finds a
    launcher's file in its home folder. So its own processes get a home that has one.
    """
    ray_home = home() / "ray-home"
    ray_home.mkdir(parents=True, exist_ok=True)
    (ray_home / "ray_bootstrap_config.yaml").write_text("{}\n")
    variables = {
        "HOME": str(ray_home),
        USER_HOME: str(Path.home()),
        "GPAN_HOME": str(home()),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    if not (os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH")):
        token = Path.home() / ".ray" / "auth_token"  # where `ray job submit` looks
        if not token.exists():
            subprocess.run([*_RAY, "get-auth-token", "--generate"], check=True, capture_output=True)
        variables["RAY_AUTH_TOKEN_PATH"] = str(token)
    return variables


def become_ray_head(arguments: list[str]) -> NoReturn:
    """Replace this process with a Ray head whose jobs find this Python and this store."""
    variables = {**os.environ, **ray_environment()}
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{variables.get('PATH', '')}"
    if data := variables.get("GPAN_DATA_DIR"):
        variables["GPAN_DATA_DIR"] = str(Path(data).expanduser().resolve())
    variables.setdefault("RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S", "0")  # no other node can take over
    flags = ["--head", "--block", f"--node-ip-address={LOOPBACK}", f"--dashboard-host={LOOPBACK}"]
    os.execve(sys.executable, [*_RAY, "start", *flags, "--disable-usage-stats", *arguments], variables)


def become_mlflow_ui(store: str, port: int) -> NoReturn:
    """Replace this process with MLflow's UI, without the job runners that make it slow to start."""
    variables = {"MLFLOW_BACKEND_STORE_URI": store, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    variables["MLFLOW_LOGGING_LEVEL"] = "WARNING"
    flags = ["--host", LOOPBACK, "--port", str(port), "--workers", "1"]
    flags += ["--artifacts-destination", str(home() / "artifacts")]
    os.execve(sys.executable, [sys.executable, "-m", "mlflow", "server", *flags], {**os.environ, **variables})
