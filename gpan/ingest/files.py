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
from fnmatch import fnmatch
from io import BufferedReader
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from gpan.core.errors import InputError
from gpan.core.memory import memory_limit
from gpan.core.redaction import redact_url
from gpan.locations import Location, download, is_url, is_web, locate, reporting_io_errors

_CODECS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY|\x17rE)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda stream: pa.input_stream(stream, compression="zstd"),
}
_ZIP = b"PK\x03\x04", b"PK\x05\x06"
# Only what is known to hold no events is passed over: a log may have any name, and must not be lost.
_NO_DATA = re.compile(
    r"(?i)(^|/)([._]|~\$|(readme|licen[cs]e|sha\d+sums)(\.txt)?$|thumbs\.db$|desktop\.ini$)"
    r"|(^|/)[^/]*manifest(\.json)?$"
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
        return "file" in self.system.protocol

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
    """The files that `data` names, in the natural order of their paths."""
    if not str(data).strip():
        raise InputError("The data's name is empty. Give a file, a folder or a glob.")
    with reporting_io_errors(data):
        system, root = locate(data)
        if is_web(data) or system.isfile(root):
            return [File(redact_url(data), "", system, root, {} if is_web(data) else system.info(root))]
        is_folder = system.isdir(root)
        wildcard = None if is_folder else re.search(r"[^/]*[*?[]", root)
        if not (wildcard or is_folder):
            raise InputError(f"{redact_url(data)} is missing: there is no such file or folder.")
        folder = root[: wildcard.start()] if wildcard else root
        found: dict[str, Any] = {}
        for path, details in (system.glob(root, detail=True) if wildcard else {root: {}}).items():
            found |= {path: details} if details.get("type") == "file" else system.find(path, detail=True)
        # A glob, or one partition's folder, would not list the log that lies beside the data.
        table = re.sub(r"(/[^/=]+=[^/]*)*/?$", "", folder)
        logs = [f"{log}/" for log in ("_delta_log", ".hoodie") if system.isdir(f"{table}/{log}")]
    scheme, files = str(data).partition("://")[0], []
    for path in sorted(found, key=natural):
        name = redact_url(f"{scheme}://{path.lstrip('/')}") if is_url(data) else path
        files.append(
            File(name, path[len(folder) :].lstrip("/") or Path(path).name, system, path, found[path])
        )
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
