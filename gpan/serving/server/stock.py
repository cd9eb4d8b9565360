"""The stock list: the items that a server allows or excludes, read again when their files change."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

from gpan.core.ids import as_ids, as_list
from gpan.locations import read_lines
from gpan.serving.server.watched import WatchedFiles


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


class StockList(WatchedFiles[dict[str, list[str]]]):
    """The ids of `allow` and `exclude`, as their files last held them."""

    def __init__(self, allow: IdSource | None, exclude: IdSource | None) -> None:
        sources = {name: ids for name, ids in (("allow", allow), ("exclude", exclude)) if ids}
        files = [file for source in sources.values() for file in source.files]
        super().__init__(files, lambda: {name: source.read() for name, source in sources.items()})

    @property
    def sizes(self) -> dict[str, int]:
        return {name: len(ids) for name, ids in self.content.items()}
