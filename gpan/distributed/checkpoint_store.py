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

from gpan.core.checkpoint import Checkpoint
from gpan.core.errors import InputError
from gpan.core.files import home
from gpan.core.persistence import require_persistent
from gpan.core.redaction import redacted

FILE = "checkpoint.safetensors"
KEEP_DAYS = 14


@dataclass(frozen=True)
class CheckpointStore:
    """A place for one checkpoint, and for the places of child runs."""

    root: str
    shared: bool
    """Whether the user chose it, and so every node is meant to reach it."""
    folder: str = ""

    @classmethod
    def open(cls, given: str | Path | None) -> Self:
        root = str(given or home() / "checkpoints")
        if given and "://" not in root:
            root = str(require_persistent(Path(root), "--storage"))
        storage = cls(root, shared=given is not None)
        probe = storage.child(f"probe-{uuid.uuid4().hex}")
        try:
            files, path = probe._locate()
            files.create_dir(path)
            files.delete_dir(path)
            storage._sweep()
        except (OSError, ValueError) as error:
            raise InputError(redacted(f"Cannot write checkpoints to {root}: {error}")) from None
        return storage

    def child(self, name: str) -> Self:
        return type(self)(self.root, self.shared, f"{self.folder}/{name}")

    def save(self, checkpoint: Checkpoint) -> None:
        files, path = self._locate()
        if isinstance(files, fs.LocalFileSystem):
            checkpoint.save(Path(path, FILE))
            return
        with tempfile.TemporaryDirectory() as scratch:  # an object store shows a file only once it is whole
            checkpoint.save(local := Path(scratch, FILE))
            fs.copy_files(str(local), f"{path}/{FILE}", destination_filesystem=files)

    def load(self) -> Checkpoint | None:
        files, path = self._locate()
        if not files.get_file_info(f"{path}/{FILE}").is_file:
            return None
        if isinstance(files, fs.LocalFileSystem):
            return Checkpoint.load(Path(path, FILE))
        with tempfile.TemporaryDirectory() as scratch:
            fs.copy_files(f"{path}/{FILE}", str(local := Path(scratch, FILE)), source_filesystem=files)
            return Checkpoint.load(local)

    def clear(self) -> None:
        files, path = self._locate()
        with suppress(FileNotFoundError):
            files.delete_dir(path)

    def forget(self) -> None:
        """`clear`, if that can be done now."""
        with suppress(OSError):
            self.clear()

    def _sweep(self) -> None:
        """Remove the checkpoints of runs that were cut short and not resumed for KEEP_DAYS."""
        files, path = self._locate()
        for run in files.get_file_info(fs.FileSelector(path, allow_not_found=True)):
            if run.type == fs.FileType.Directory and re.fullmatch("[0-9a-f]{32}", run.base_name):
                held = files.get_file_info(fs.FileSelector(run.path, allow_not_found=True, recursive=True))
                ours = [file for file in held if file.is_file and file.base_name.endswith(FILE)]
                ages = [time.time() - file.mtime.timestamp() for file in ours]
                if ages and len(ours) == sum(file.is_file for file in held) and min(ages) > KEEP_DAYS * 86400:
                    self.child(run.base_name).clear()

    def _locate(self) -> tuple[fs.FileSystem, str]:
        files, root = (
            fs.FileSystem.from_uri(self.root) if "://" in self.root else (fs.LocalFileSystem(), self.root)
        )
        return files, root.rstrip("/") + self.folder
