"""Where results go: places that outlive a job."""

import os
import re
from pathlib import Path

from gpan.core.errors import InputError

_KUBERAY = ("RAY_CLUSTER_NAME", "RAY_USAGE_STATS_KUBERAY_IN_USE")


def require_persistent(path: Path, what: str) -> Path:
    """Return `path` resolved; raise if it would vanish with this job's working copy or its pod."""
    path = path.expanduser().resolve()
    if {"runtime_resources", "working_dir_files"} <= set(path.parts):
        raise InputError(
            f"{what} ({path}) is inside Ray's temporary copy of the working directory, and would be deleted "
            "with it. Give an absolute path outside."
        )
    in_kuberay = "KUBERNETES_SERVICE_HOST" in os.environ and any(name in os.environ for name in _KUBERAY)
    if in_kuberay and not on_a_volume(path, Path("/proc/self/mountinfo").read_text()):
        raise InputError(
            f"{what} ({path}) is on this pod's own disk, and would vanish with it. Use a persistent volume, "
            "or a server: MLFLOW_TRACKING_URI for runs and models, --storage s3://... for checkpoints."
        )
    return path


def on_a_volume(path: Path, mountinfo: str) -> bool:
    """Whether `path` is on a mount that is not the container's root, memory or an emptyDir."""
    mounts = {Path(line.split()[4]): line for line in mountinfo.splitlines()}
    mount = next((folder for folder in (path, *path.parents) if folder in mounts), Path("/"))
    return mount != Path("/") and not re.search(r"kubernetes\.io~empty-dir| - tmpfs ", mounts[mount])
