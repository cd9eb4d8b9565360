"""`--out`: a folder on this machine or at a URL."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gpan.core.errors import InputError, redact_url
from gpan.core.files import require_persistent
from gpan.locations import Location, check_uploads, fetch_folder, is_url, upload
from gpan.recommender.folder import MANIFEST, check_writable


@dataclass(frozen=True)
class Output:
    location: Location

    @classmethod
    def of(
        cls,
        given: Location | None,
        check: Callable[[Path], None] = check_writable,
        checked_files: tuple[str, ...] = (MANIFEST,),
    ) -> Self | None:
        """Refuses, before any work, a place that cannot be written or whose files must not be replaced."""
        if given is None:
            return None
        if not is_url(given):
            check(folder := require_persistent(Path(given), "--out"))
            return cls(folder)
        check_uploads(str(given))
        with tempfile.TemporaryDirectory() as scratch:
            fetch_folder(str(given), checked_files, Path(scratch))
            try:
                check(Path(scratch))
            except InputError as error:
                raise InputError(str(error).replace(scratch, redact_url(given))) from None
        return cls(given)

    def __str__(self) -> str:
        return redact_url(self.location).rstrip("/")

    @contextmanager
    def folder(self) -> Iterator[Path]:
        """Where to write. For a URL the files are then uploaded, a model's manifest last."""
        if not is_url(self.location):
            yield Path(self.location)
            return
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)
            files = (file for file in Path(scratch).iterdir() if not file.name.startswith("."))
            upload(sorted(files, key=lambda file: file.name == MANIFEST), str(self.location))
