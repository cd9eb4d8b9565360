"""Ray on one machine, set up to listen on loopback and to call no other host."""

import os
import site
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from gpan.core.environment import HUGE_PAGES, LOOPBACK
from gpan.core.errors import InputError
from gpan.core.files import home

USER_HOME = "GPAN_USER_HOME"
"""Holds the user's real home for processes that Ray starts under its own."""

LONGEST_TMPDIR = 36
"""In bytes. Ray puts its sockets up to 68 bytes below this folder, and a socket's path may have about 104."""
_RAY = (sys.executable, "-m", "ray.scripts.scripts")


def ray_environment() -> dict[str, str]:
    """The variables to start a one-machine Ray with.

    Even with usage statistics off, Ray asks cloud metadata addresses who hosts it, unless it finds a
    launcher's file in its home folder. So its own processes get a home that has one.
    """
    ray_home = home() / "ray-home"
    ray_home.mkdir(parents=True, exist_ok=True)
    (ray_home / "ray_bootstrap_config.yaml").write_text("{}\n")
    variables = HUGE_PAGES | {
        "HOME": str(ray_home),
        USER_HOME: str(Path.home()),
        "GPAN_HOME": str(home()),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    variables["RAY_TMPDIR"] = _socket_folder()
    if not (os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH")):
        token = Path.home() / ".ray" / "auth_token"  # where `ray job submit` looks
        if not token.exists():
            subprocess.run([*_RAY, "get-auth-token", "--generate"], check=True, capture_output=True)
        variables["RAY_AUTH_TOKEN_PATH"] = str(token)
    return variables


def exec_ray_head(arguments: list[str]) -> NoReturn:
    """Replace this process with a Ray head whose jobs find this Python and this store."""
    variables = {**os.environ, **ray_environment()}
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{variables.get('PATH', '')}"
    if data := variables.get("GPAN_DATA_DIR"):
        variables["GPAN_DATA_DIR"] = str(Path(data).expanduser().resolve())
    variables.setdefault("RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S", "0")  # no other node can take over
    flags = ["--head", "--block", f"--node-ip-address={LOOPBACK}", f"--dashboard-host={LOOPBACK}"]
    os.execve(sys.executable, [*_RAY, "start", *flags, "--disable-usage-stats", *arguments], variables)


def _socket_folder() -> str:
    """RAY_TMPDIR, else the usual temporary folder or, if its path is too long for a socket, /tmp."""
    chosen = os.environ.get("RAY_TMPDIR")
    if chosen and len(os.fsencode(chosen)) > LONGEST_TMPDIR:
        raise InputError(
            f"RAY_TMPDIR is too long for Ray's sockets. Give a path of at most {LONGEST_TMPDIR} bytes."
        )
    default = tempfile.gettempdir()
    return chosen or (default if len(os.fsencode(default)) <= LONGEST_TMPDIR else "/tmp")
