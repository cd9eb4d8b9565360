"""A path, folder, glob or URL -> its files; and an archive -> its members."""

import bz2
import gzip
import lzma
import re
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch, fnmatchcase
from io import BufferedReader
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.utils import glob_translate
from pyarrow import fs

from gpan.core.errors import InputError, redact_url
from gpan.core.memory import memory_limit
from gpan.locations import Location, download, is_url, is_web, locate, reporting_io_errors
from gpan.stream import is_redis

_CODECS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY|\x17rE)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda stream: pa.input_stream(stream, compression="zstd"),
}
_ZIP = b"PK\x03\x04", b"PK\x05\x06"
# Only what is known to hold no events is passed over: a log may have any name, and must not be lost.
_NO_DATA = re.compile(
    r"(?i)(^|/)([._]|~\$|(readme|licen[cs]e|sha\d+sums)(\.txt)?$|thumbs\.db$|desktop\.ini$|lost\+found/)"
    r"|(^|/)[^/]*manifest(\.json)?$|\.sqlite-(wal|shm)$"
    r"|\.(md|rst|pdf|html?|docx?|png|jpe?g|gif|svg|py|ipynb|sh|sql|ya?ml|toml|crc|md5|sha256)$"
)
_TABLE_FORMATS = {
    "Delta Lake": r"_delta_log/",
    "Hudi": r"\.hoodie/",
    "Iceberg": r"metadata/[^/]*\.metadata\.json",
}


@dataclass(frozen=True)
class File:
    name: str
    """As messages show it."""
    inside: str
    """Its path within the folder or glob that was given; empty for a file that was given by name."""
    system: Any
    path: str
    details: dict[str, Any]
    """From the store's listing."""

    @property
    def is_local(self) -> bool:
        return self.system is not None and "file" in self.system.protocol

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(self.path) if self.is_local else Path(scratch, "file")
            with reporting_io_errors(self.name):
                if not self.is_local:
                    download(self.system, self.path, path)
                path.open("rb").close()  # so that a file without permission is not called damaged
            yield path


def list_files(data: Location) -> list[File]:
    """The files that `data` names, in the natural order of their paths.

    It does not use fsspec's `find`, `glob`, `isfile` or `isdir`, which take any error for an absence.
    """
    if not str(data).strip():
        raise InputError("The data's name is empty. Give a file, a folder or a glob.")
    if is_redis(data):
        return [File(redact_url(data), "", None, str(data), {})]
    with reporting_io_errors(data):
        system, root = locate(data)
        if is_web(data):
            return [File(redact_url(data), "", system, root, {})]
        wildcard = re.search(r"[^/]*[*?[]", root)
        if wildcard and not _exists(system, root):
            folder = root[: wildcard.start()].rstrip("/") or "/"
            found = _matches(system, folder, root[wildcard.start() :].rstrip("/").split("/"))
        elif not (details := _details(system, root)):
            raise InputError(f"{redact_url(data)} is missing: there is no such file or folder.")
        elif details["type"] == "directory":
            folder = root
            found = _matches(system, folder, [])
        else:
            return [File(redact_url(data), "", system, root, details)]
        # A glob, or one partition's folder, would not list the log that lies beside the data.
        table = re.sub(r"(/[^/=]+=[^/]*)*/?$", "", folder)
        logs = [f"{log}/" for log in ("_delta_log", ".hoodie") if _exists(system, f"{table}/{log}")]
    scheme, files = str(data).partition("://")[0], []
    for path in sorted(found, key=natural):
        name = redact_url(f"{scheme}://{path.lstrip('/')}") if is_url(data) else path
        inside = path[len(folder) :].lstrip("/") or Path(path).name
        files.append(File(name, inside, system, path, found[path]))
    for inside in (*logs, *(file.inside for file in files)):
        _refuse_table_format(redact_url(data), inside)
    return files


def holds_no_data(inside: str, pattern: str | None = None) -> bool:
    """Whether to pass over this path within a folder or an archive. `pattern` is the user's choice."""
    is_archive = re.search(r"\.(zip|tar|tgz)", inside)  # the pattern then chooses among its members
    if pattern and inside and not is_archive and not fnmatch(inside, f"*{pattern}"):
        return True
    return bool(_NO_DATA.search(inside.removeprefix("./")))


def members(name: str, stream: Any, pattern: str | None, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Each file in `stream` as an open stream that can `peek`, or as None where it is passed over."""
    stream = BufferedReader(stream) if depth else stream
    start = stream.peek(512)[:512]
    if depth > 4:
        raise InputError(f"{name} is packed too many times over. Unpack it first.")
    if codec := next((codec for magic, codec in _CODECS.items() if re.match(magic, start)), None):
        yield from members(name, codec(stream), pattern, depth + 1)
        return
    if start.startswith((*_ZIP, b"PAR1")) and depth:
        stream = _spooled(name, stream)
    entries: Iterator[tuple[str, IO[bytes] | None]]
    if start[257:262] == b"ustar":
        tar = tarfile.open(fileobj=stream, mode="r|")  # noqa: SIM115 (it owns no file)
        entries = (
            (entry.name, pa.PythonFile(tar.extractfile(entry), "r") if entry.isfile() else None)
            for entry in tar
            if not entry.isdir()
        )
    elif start.startswith(_ZIP) and not _is_workbook(stream):
        archive = zipfile.ZipFile(stream)
        entries = ((info.filename, archive.open(info)) for info in archive.infolist() if not info.is_dir())
    else:
        yield name, stream
        return
    for inside, member in entries:
        _refuse_table_format(name, inside)
        if member is None or holds_no_data(inside, pattern):
            yield f"{name}/{inside}", None
        else:
            yield from members(f"{name}/{inside}", member, pattern, depth + 1)


def natural(name: str) -> list[str]:
    """A key by which day2 comes before day10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _details(system: Any, path: str) -> dict[str, Any]:
    """What the store says of a file or folder; nothing if there is none."""
    try:
        return dict(system.info(path))
    except (FileNotFoundError, NotADirectoryError):
        return {}


def _exists(system: Any, path: str) -> bool:
    """Whether a path exists, for one that is only a guess and may lie outside what the user may read."""
    try:
        return bool(_details(system, path))
    except OSError as error:
        if isinstance(error, PermissionError) or re.search("(ACCESS|PERMISSION)_DENIED", str(error)):
            return False
        raise


def _matches(system: Any, folder: str, glob: list[str]) -> dict[str, Any]:
    """The path and details of each file that matches `glob`, or lies in a folder that does.

    `glob` has a part for each level below `folder`. An empty one matches everything.
    """
    if not glob and isinstance(system, ArrowFSWrapper):  # a bucket lists all its subfolders at once
        listing = system.fs.get_file_info(fs.FileSelector(folder, recursive=True))
        return {file.path: {"size": file.size, "mtime": file.mtime} for file in listing if file.is_file}
    if glob and "**" in glob[0]:
        pattern = re.compile(glob_translate("/".join(glob)))
        return {
            path: details
            for path, details in _matches(system, folder, []).items()
            if _matches_or_lies_in(pattern, Path(path).relative_to(folder))
        }
    found: dict[str, Any] = {}
    for entry in system.ls(folder, detail=True):
        path = entry["name"].rstrip("/")
        if path == folder or (glob and not fnmatchcase(Path(path).name, glob[0])):
            continue
        target = _details(system, path) if glob and entry.get("islink") else entry
        if target.get("type") == "directory":
            try:
                found |= _matches(system, path, glob[1:])
            except PermissionError:
                if not holds_no_data(f"{Path(path).name}/"):  # .Trash and lost+found are often closed
                    raise
        elif len(glob) <= 1:
            found[path] = entry
    return found


def _matches_or_lies_in(pattern: re.Pattern[str], path: Path) -> bool:
    return any(pattern.match(str(place)) for place in (path, *path.parents[:-1]))


def _is_workbook(stream: IO[bytes]) -> bool:
    names = zipfile.ZipFile(stream).namelist()
    stream.seek(0)
    return "xl/workbook.xml" in names or "content.xml" in names


def _spooled(name: str, stream: IO[bytes]) -> IO[bytes]:
    """A copy on disk, for formats that are read from their end."""
    copy = tempfile.TemporaryFile()  # noqa: SIM115 (it goes with its last reference)
    while piece := stream.read(1 << 24):
        if copy.write(piece) and copy.tell() > memory_limit():
            raise InputError(f"{name} unpacks to more than this machine's memory. Unpack it first.")
    copy.seek(0)
    return copy


def _refuse_table_format(name: str, inside: str) -> None:
    for table_format, mark in _TABLE_FORMATS.items():
        if re.search(f"(^|/){mark}", inside):
            raise InputError(
                f"{name} is a table in {table_format} format, whose files include rows that were deleted or "
                "replaced. Export its current rows as Parquet or CSV."
            )
