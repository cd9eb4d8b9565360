"""A path, folder, glob or URL -> the bytes of its files, unpacked."""

import bz2
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any

import fsspec
import psutil
from fsspec.implementations.arrow import ArrowFSWrapper
from pyarrow import fs

from gpan.core.errors import InputError
from gpan.core.redaction import shown

MAX_BYTES = psutil.virtual_memory().total // 4
"""Reading holds a file up to three times over: as bytes, as text and as columns."""

_PACKERS: dict[bytes, Callable[[BytesIO], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh9": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
# Only what is known to hold no events is passed over: a log may have any name, and must not be lost.
_NO_DATA = re.compile(
    r"(^|/)([._]|~\$|(readme|licen[cs]e|sha\d+sums|thumbs\.db|desktop\.ini)[^/]*$)"
    r"|\.(md|rst|pdf|html?|docx?|png|jpe?g|py|ipynb|sh|sql|ya?ml|toml|crc|md5|sha256)$",
    re.IGNORECASE,
)


@dataclass
class File:
    name: str
    content: bytes = field(repr=False)

    def take(self) -> bytes:
        """The content, which this file then lets go of, so that its memory is free once it is parsed."""
        content, self.content = self.content, b""
        return content


def is_url(data: str | Path) -> bool:
    return "://" in str(data)


def fetch(data: str | Path) -> Iterator[File]:
    """The files that `data` names, in the order of their names, still packed."""
    text = str(data)
    try:
        system, root = _locate(text)
        sizes = _listing(system, root, text)
        _check_size(shown(text), sum(sizes.values()))
        for path in sorted(sizes, key=_natural):
            name = shown(text if path == root else system.unstrip_protocol(path) if is_url(text) else path)
            yield File(name, system.cat_file(path))
    except InputError:
        raise
    except ImportError as error:
        raise InputError(f"Cannot read {shown(text)}: {error}.") from None
    except Exception as error:  # each store has errors of its own, and they may quote the whole URL
        cause = type(error).__name__ if is_url(text) else getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {shown(text)} ({cause}). Check its name and your access.") from None


def unpack(files: Iterable[File]) -> Iterator[File]:
    """`files`, with each archive replaced by what it holds."""
    total = 0
    for file in files:
        for member in _members(file, depth=0):
            total += len(member.content)
            _check_size(member.name, total)
            yield member


def is_workbook(content: bytes) -> bool:
    if not content.startswith(b"PK\x03\x04"):
        return content.startswith(b"\xd0\xcf\x11\xe0")
    return not {"xl/workbook.xml", "content.xml"}.isdisjoint(zipfile.ZipFile(BytesIO(content)).namelist())


def _locate(text: str) -> tuple[Any, str]:
    if text.startswith(("s3://", "gs://")):  # Arrow has these built in; fsspec would need a package for each
        store, root = fs.FileSystem.from_uri(text)
        return ArrowFSWrapper(store), root
    return fsspec.core.url_to_fs(text if is_url(text) else str(Path(text).expanduser().absolute()))  # type: ignore[no-any-return]


def _listing(system: Any, root: str, text: str) -> dict[str, int]:
    if not text.strip():
        raise InputError("The data's name is empty. Give a file, a folder or a glob.")
    web = text.lower().startswith(("http://", "https://"))
    if web or system.isfile(root):
        return {root: system.size(root) or 0}
    if system.isdir(root):
        found, start = system.find(root, detail=True), len(root)
    elif wildcard := re.search(r"[^/]*[*?[]", root):
        found, start = system.glob(root, detail=True), wildcard.start()
    else:
        raise InputError(f"{shown(text)} is missing: there is no such file or folder.")
    sizes: dict[str, int] = {}
    for path, entry in found.items():
        if not _NO_DATA.search(path[start:]):
            inside = system.isdir(path) and entry["type"] == "directory"
            sizes |= _listing(system, path, text) if inside else {path: entry["size"] or 0}
    if not sizes:
        raise InputError(f"{shown(text)} holds or matches no data file.")
    return sizes


def _members(file: File, depth: int) -> Iterator[File]:
    opener = next((opener for magic, opener in _PACKERS.items() if file.content.startswith(magic)), None)
    if depth > 3:
        raise InputError(f"{file.name} is packed more than three times over. Unpack it first.")
    try:
        if opener:
            yield from _members(File(file.name, _inflate(opener(BytesIO(file.take())), file.name)), depth + 1)
        elif file.content.startswith((b"PK\x03\x04", b"PK\x05\x06")) and not is_workbook(file.content):
            archive = zipfile.ZipFile(BytesIO(file.take()))
            inside = [e for e in archive.infolist() if not (e.is_dir() or _NO_DATA.search(e.filename))]
            if not inside:
                raise InputError(f"{file.name} holds no data file.")
            _check_size(file.name, sum(entry.file_size for entry in inside))
            for entry in sorted(inside, key=lambda entry: _natural(entry.filename)):
                yield from _members(File(f"{file.name}/{entry.filename}", archive.read(entry)), depth + 1)
        else:
            yield file
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise InputError(f"{file.name} is cut off, damaged or locked ({error}). Get a new copy.") from error


def _inflate(stream: Any, name: str) -> bytes:
    out = BytesIO()
    while piece := stream.read(1 << 24):
        _check_size(name, out.tell() + len(piece))
        out.write(piece)
    return out.getvalue()


def _check_size(name: str, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{name} takes the data past the limit of {MAX_BYTES / 2**30:.1f} GiB, a quarter of this "
            "machine's memory. Give a shorter period or fewer columns, or use a larger machine."
        )


def _natural(name: str) -> list[str]:
    """So that day2 comes before day10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
