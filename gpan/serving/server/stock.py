"""The stock list: the items that a server allows or excludes, read again when their files change."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

from gpan.core.errors import InputError
from gpan.core.ids import as_ids, as_list
from gpan.locations import is_url, read_lines, reporting_io_errors

URL_SECONDS = 10
"""How often a file at a URL is read again."""


@dataclass(frozen=True)
class IdSource:
    """Ids given directly, and files with one id a line."""

    ids: tuple[str, ...] = ()
    files: tuple[str, ...] = ()

    @classmethod
    def of(cls, given: Iterable[Any] | Path | None, what: str) -> Self | None:
        """From a list of ids and files, or from one file. A file is a Path, or text that starts with `@`."""
        if given is None:
            return None
        is_file = isinstance(given, Path) or _file_of(given)
        entries = as_list(
            [given] if is_file else cast(Any, given), f"{what}, unless it is a Path or '@FILE',"
        )
        ids = as_ids([entry for entry in entries if not _file_of(entry)], what)
        return cls(tuple(ids), tuple(filter(None, map(_file_of, entries))))

    def read(self) -> list[str]:
        return [*self.ids, *(line for file in self.files for line in read_lines(file) if line.strip())]


def _file_of(entry: object) -> str:
    if isinstance(entry, Path):
        return str(entry)
    return entry[1:] if isinstance(entry, str) and entry.startswith("@") else ""


class StockList:
    """The ids of `allow` and `exclude`, as their files last held them."""

    def __init__(self, allow: IdSource | None, exclude: IdSource | None) -> None:
        self._sources = {name: ids for name, ids in (("allow", allow), ("exclude", exclude)) if ids}
        self._seen = self._read_at = self._stamps()
        self.ids = self._read()
        self.error: str | None = None

    @property
    def sizes(self) -> dict[str, int]:
        return {name: len(ids) for name, ids in self.ids.items()}

    def refresh(self) -> bool:
        """Read the files again if they have changed, and say whether the ids have.

        A change is read only once two calls in a row have seen it, since the file may be half written. If a
        file cannot be read, the ids stay as they were and `error` says why.
        """
        try:
            before, self._seen = self._seen, self._stamps()
            if self._seen != before:
                return False
            ids = self.ids if self._seen == self._read_at else self._read()
            if self._stamps() != self._seen:
                return False
        except InputError as error:
            self.error = str(error)
            return False
        changed, self.ids, self._read_at, self.error = (
            ids is not self.ids and ids != self.ids,
            ids,
            before,
            None,
        )
        return changed

    def _read(self) -> dict[str, list[str]]:
        return {name: source.read() for name, source in self._sources.items()}

    def _stamps(self) -> list[object]:
        return [_stamp(file) for source in self._sources.values() for file in source.files]


def _stamp(file: str) -> object:
    """A value that changes when the file may have."""
    if is_url(file):
        return time.monotonic() // URL_SECONDS
    with reporting_io_errors(file):
        status = Path(file).expanduser().stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
