"""Where state lives, and writes that a crash, a full disk or the end of a job cannot undo."""

import hashlib
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile

from gpan.core.errors import InputError


def home() -> Path:
    """Where all state lives: GPAN_HOME, else ~/.gpan."""
    return Path(os.environ.get("GPAN_HOME") or "~/.gpan").expanduser().resolve()


def sha256(path: Path) -> str:
    with path.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def make_writable(folder: Path, what: str) -> None:
    """Create `folder` and check that `what` can be saved in it, before any work is done."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot save {what} in {folder}: {error.strerror}.") from error


def make_private(*paths: Path) -> None:
    """For files with users' histories: leave them to their owner and, as far as the umask does, the group."""
    for path in paths:
        path.chmod(path.stat().st_mode & 0o770)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Write atomically: yields a temporary file that replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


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
