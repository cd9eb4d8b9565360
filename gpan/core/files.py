"""Writes that a crash or a full disk cannot leave half done."""

import hashlib
import os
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
