"""Checkpoints of unfinished runs, in a folder or at a URI such as s3://bucket/gpan."""

import re
import tempfile
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pyarrow import fs

from gpan.core.errors import InputError, redacted
from gpan.core.files import home, require_persistent
from gpan.training.checkpoint import Checkpoint

FILE = "checkpoint.safetensors"
KEEP_DAYS = 14


@dataclass(frozen=True)
class CheckpointStore:
    """A folder that holds one run's checkpoint, and a subfolder for each child run."""

    root: str
    shared: bool
    """Whether the user chose it, and so every node is meant to reach it."""
    folder: str = ""

    @classmethod
    def open(cls, location: str | Path | None) -> Self:
        """Open `location` (by default in GPAN_HOME), check that it is writable, and remove expired runs."""
        root = str(location or home() / "checkpoints")
        if location and "://" not in root:
            root = str(require_persistent(Path(root), "--storage"))
        storage = cls(root, shared=location is not None)
        probe = storage.child(f"probe-{uuid.uuid4().hex}")
        try:
            filesystem, path = probe._locate()
            filesystem.create_dir(path)
            filesystem.delete_dir(path)
            storage._remove_expired()
        except (OSError, ValueError) as error:
            raise InputError(redacted(f"Cannot write checkpoints to {root}: {error}")) from None
        return storage

    def child(self, name: str) -> Self:
        return type(self)(self.root, self.shared, f"{self.folder}/{name}")

    def save(self, checkpoint: Checkpoint) -> None:
        filesystem, path = self._locate()
        if isinstance(filesystem, fs.LocalFileSystem):
            checkpoint.save(Path(path, FILE))
            return
        with tempfile.TemporaryDirectory() as scratch:  # an object store makes an upload visible atomically
            checkpoint.save(local := Path(scratch, FILE))
            fs.copy_files(str(local), f"{path}/{FILE}", destination_filesystem=filesystem)

    def load(self) -> Checkpoint | None:
        filesystem, path = self._locate()
        if not filesystem.get_file_info(f"{path}/{FILE}").is_file:
            return None
        if isinstance(filesystem, fs.LocalFileSystem):
            return Checkpoint.load(Path(path, FILE))
        with tempfile.TemporaryDirectory() as scratch:
            fs.copy_files(f"{path}/{FILE}", str(local := Path(scratch, FILE)), source_filesystem=filesystem)
            return Checkpoint.load(local)

    def clear(self) -> None:
        filesystem, path = self._locate()
        with suppress(FileNotFoundError):
            filesystem.delete_dir(path)

    def try_clear(self) -> None:
        """`clear`, ignoring storage errors."""
        with suppress(OSError):
            self.clear()

    def _remove_expired(self) -> None:
        """Remove the checkpoints of runs that were interrupted and not resumed for KEEP_DAYS."""
        filesystem, path = self._locate()
        limit = time.time() - KEEP_DAYS * 86400
        for run in filesystem.get_file_info(fs.FileSelector(path, allow_not_found=True)):
            if run.type == fs.FileType.Directory and re.fullmatch("[0-9a-f]{32}", run.base_name):
                selector = fs.FileSelector(run.path, allow_not_found=True, recursive=True)
                files = [entry for entry in filesystem.get_file_info(selector) if entry.is_file]
                if files and all(f.base_name.endswith(FILE) and f.mtime.timestamp() < limit for f in files):
                    self.child(run.base_name).clear()

    def _locate(self) -> tuple[fs.FileSystem, str]:
        filesystem, root = (
            fs.FileSystem.from_uri(self.root) if "://" in self.root else (fs.LocalFileSystem(), self.root)
        )
        return filesystem, root.rstrip("/") + self.folder
