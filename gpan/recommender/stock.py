"""Items to allow or exclude, as a command is given them: ids, and files of ids."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from gpan.core.dataset import UNKNOWN, Vocabulary
from gpan.core.errors import InputError
from gpan.core.ids import as_ids, as_list


@dataclass(frozen=True)
class IdSource:
    """Its files are read only once there is a model, whose ids tell which column to read."""

    ids: tuple[str, ...] = ()
    files: tuple[str, ...] = ()

    @classmethod
    def of(cls, given: "IdList", what: str) -> "IdSource | None":
        """From a list of ids and files, or from one file. A file is a Path, or text that starts with `@`."""
        if given is None or isinstance(given, IdSource):
            return given
        is_file = isinstance(given, Path) or _file_of(given)
        entries = as_list(
            [given] if is_file else cast(Any, given), f"{what}, unless it is a Path or '@FILE',"
        )
        ids = as_ids([entry for entry in entries if not _file_of(entry)], what)
        return cls(tuple(filter(None, ids)), tuple(filter(None, map(_file_of, entries))))

    def read(self, known: Vocabulary) -> list[str]:
        from gpan.ingest.stock import read_stock  # an MLflow model may lack what the reader needs

        for item, number in zip(self.ids, known.encode(self.ids), strict=True):
            if number == UNKNOWN and _looks_like_file(item):
                raise InputError(f"{item} is no item of the model. To read it as a file, write @{item}.")
        return [*self.ids, *(item for file in self.files for item in read_stock(file, known))]


IdList = Iterable[Any] | Path | IdSource | None
"""What `allow` and `exclude` take. Text is always an id here, since it may come from a request."""


def listed_ids(given: IdList, what: str, known: Vocabulary) -> list[str] | None:
    if isinstance(given, Path):
        given = IdSource(files=(str(given),))
    if isinstance(given, IdSource):
        return given.read(known)
    return None if given is None else as_ids(given, what)


def _file_of(entry: object) -> str:
    if isinstance(entry, Path):
        return str(entry)
    return entry[1:] if isinstance(entry, str) and entry.startswith("@") else ""


def _looks_like_file(text: str) -> bool:
    has_suffix = text.lower().endswith((".txt", ".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx"))
    return has_suffix or os.path.isfile(text)  # noqa: PTH113 (Path raises for a name that is too long)
