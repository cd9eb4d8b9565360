"""The versions, commit and hardware that it takes to reproduce a run."""

import json
import platform
import subprocess
from contextlib import suppress
from importlib import metadata

import psutil
import torch

from gpan.core.version import PACKAGE, __version__

LIBRARIES = ("torch", "numpy", "pandas", "ray", "optuna", "mlflow")


def provenance() -> dict[str, str]:
    """Versions, commit and the driver's hardware, as MLflow tags."""
    tags = {"version.gpan": __version__, "version.python": platform.python_version()}
    tags |= {f"version.{name}": metadata.version(name) for name in LIBRARIES}
    cpu = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    memory = psutil.virtual_memory().total / 2**30
    tags["hardware.cpu"] = f"{cpu}, {psutil.cpu_count()} cores, {memory:.0f} GiB"
    if torch.cuda.is_available():
        tags["hardware.gpu"] = torch.cuda.get_device_name()
    if commit := _commit():
        tags["mlflow.source.git.commit"] = commit
    return tags


def _commit() -> str:
    """The commit of gpan's checkout or of the git URL it was installed from, not the user's own."""
    root = PACKAGE.parent
    with suppress(OSError, subprocess.CalledProcessError):
        if (root / ".git").exists():
            describe = ["git", "describe", "--always", "--abbrev=40", "--dirty", "--exclude=*"]
            return subprocess.check_output(describe, cwd=root, text=True).strip()
    with suppress(metadata.PackageNotFoundError):
        origin = metadata.distribution("gpan").read_text("direct_url.json") or "{}"
        return str(json.loads(origin).get("vcs_info", {}).get("commit_id", ""))
    return ""
