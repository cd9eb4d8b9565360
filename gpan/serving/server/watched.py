"""Files that a server reads again when they change."""

import pickle
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from gpan.core.errors import InputError
from gpan.core.files import atomic_write
from gpan.locations import is_url, reporting_io_errors

T = TypeVar("T")
URL_SECONDS = 10
"""How often a file at a URL is read again."""


class WatchedFiles(Generic[T]):
    """The `content` of some files, as they last could be read.

    Workers keep it in one `copy`, from which a new worker starts if it cannot read the files itself.
    """

    def __init__(self, files: Sequence[str], read: Callable[[], T], copy: Path | None = None) -> None:
        self._files = files
        self._read = read
        self._copy = copy
        self._seen: list[object] | None = None
        self.error: str | None = None
        try:
            self._seen = self._stamps()
            self.content = read()
            self._write_copy()
        except InputError as error:
            if (content := read_copy(copy)) is None:
                raise
            self.content = content
            self.error = str(error)
        self._read_at = self._seen

    def expire(self) -> None:
        """Have `refresh` read the files again, even if they have not changed."""
        self._read_at = None

    def replace(self, content: T) -> None:
        """Take `content` for what the files hold, until they have been read again."""
        self.content = content
        self._write_copy()
        self.expire()

    def refresh(self) -> bool:
        """Read the files again if they have changed, and say whether the content has.

        A change is read only once two calls in a row have seen it, since the file may be half written. If a
        file cannot be read, the content stays as it was and `error` says why.
        """
        stamps = None
        try:
            before, self._seen = self._seen, self._stamps()
            if self._seen != before or self._seen == self._read_at:
                return False
            stamps = self._seen
            content = self._read()
            after = zip(self._files, self._stamps(), stamps, strict=True)
            if any(new != old for file, new, old in after if not is_url(file)):  # a URL's stamp is a clock
                return False
        except InputError as error:
            self._read_at, self.error = stamps, str(error)
            return False
        self._read_at = stamps
        self.error = None
        if content == self.content:
            return False
        self.content = content
        self._write_copy()
        return True

    def _write_copy(self) -> None:
        if self._copy:
            with suppress(OSError), atomic_write(self._copy) as scratch:  # a full disk must not stop a change
                scratch.write_bytes(pickle.dumps(self.content))

    def _stamps(self) -> list[object]:
        return [_stamp(file) for file in self._files]


def read_copy(copy: Path | None) -> Any:
    """The content that a worker left in `copy`, if any. Only this server can write to its folder."""
    return pickle.loads(copy.read_bytes()) if copy and copy.exists() else None


def _stamp(file: str) -> object:
    """A value that changes when the file may have."""
    if is_url(file):
        return time.monotonic() // URL_SECONDS
    with reporting_io_errors(file):
        path = Path(file).expanduser().absolute()
        matches = [] if path.exists() else Path(path.anchor).glob(str(path.relative_to(path.anchor)))
        paths = sorted(matches) or [path]
        found = [
            own.stat() for top in paths for own in (top, *sorted(top.rglob("*") if top.is_dir() else ()))
        ]
    return [(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in found]
