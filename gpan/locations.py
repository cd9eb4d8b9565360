"""Paths and URLs, to read from and to write to."""

import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.arrow import ArrowFSWrapper
from pyarrow import fs

from gpan.core.errors import InputError
from gpan.core.redaction import redact_url

Location = str | Path
REQUEST_BYTES = 1 << 25


def is_url(location: Location) -> bool:
    return "://" in str(location)


def is_web(location: Location) -> bool:
    return str(location).lower().startswith(("http://", "https://"))


def locate(location: Location) -> tuple[Any, str]:
    """Its fsspec file system, and its path there."""
    text = str(location)
    if bucket := re.fullmatch(r"((?:s3|gs)://[^/?]*)(.*?)(\?\w+=.*)?", text):
        # Arrow has these built in. It is given no path, which may hold spaces and wildcards.
        store, root = fs.FileSystem.from_uri(bucket[1] + (bucket[3] or ""))
        return ArrowFSWrapper(store, skip_instance_cache=True), (root + bucket[2]).rstrip("/")
    if is_url(text):
        return fsspec.core.url_to_fs(text)  # type: ignore[no-any-return]
    return fsspec.filesystem("file"), str(Path(text).expanduser().absolute())


@contextmanager
def reporting_io_errors(location: Location, verb: str = "read") -> Iterator[None]:
    """Turns each store's own errors, which may quote the whole URL, into an InputError."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        private = is_url(location) and not isinstance(error, ImportError)
        cause = type(error).__name__ if private else getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot {verb} {redact_url(location)} ({cause}). Check its name and your access."
        ) from None


def read_bytes(location: Location) -> bytes:
    with reporting_io_errors(location):
        system, path = locate(location)
        return bytes(system.cat_file(path))


def read_lines(location: Location) -> list[str]:
    """The lines of a file of ids."""
    try:
        return read_bytes(location).decode("utf-8-sig").splitlines()
    except UnicodeError as error:
        raise InputError(f"Cannot read {location} as UTF-8 text with one id a line: {error}") from error


def download(system: Any, path: str, target: Path) -> None:
    with system.open(path, "rb", block_size=0) as source, target.open("wb") as copy:
        shutil.copyfileobj(source, copy, REQUEST_BYTES)


def fetch_folder(url: str, names: Sequence[str], target: Path) -> None:
    """Download those of `names` that the folder at `url` has."""
    with reporting_io_errors(url):
        system, folder = locate(url)
        for name in names:
            with suppress(FileNotFoundError):
                download(system, f"{folder}/{name}", target / name)


def upload(files: Sequence[Path], url: str) -> None:
    """Put `files`, in this order, in the folder at `url`. An object store shows a file once it is whole."""
    with reporting_io_errors(url, "write to"):
        system, folder = locate(url)
        for file in files:
            _put(system, file, f"{folder}/{file.name}")


@contextmanager
def uploading(url: str) -> Iterator[Path]:
    """A scratch file that is stored at `url` if the block ends well."""
    check_uploads(url, is_folder=False)
    with tempfile.TemporaryDirectory() as scratch:
        yield (file := Path(scratch, "file"))
        with reporting_io_errors(url, "write to"):
            system, path = locate(url)
            _put(system, file, path)


def check_uploads(url: str, *, is_folder: bool = True) -> None:
    """Find out now, and not after the work, whether files can be stored there."""
    if is_web(url):
        raise InputError(
            f"Cannot write to {redact_url(url)}: a web address is only read. Use s3://, gs:// or a path."
        )
    with reporting_io_errors(url, "write to"), tempfile.NamedTemporaryFile(prefix=".gpan-probe-") as probe:
        system, path = locate(url)
        target = f"{path if is_folder else path.rpartition('/')[0]}/{Path(probe.name).name}"
        _put(system, Path(probe.name), target)
        system.rm_file(target)


def _put(system: Any, file: Path, path: str) -> None:
    if not isinstance(system, ArrowFSWrapper):  # a bucket has no folders to make
        system.makedirs(path.rpartition("/")[0], exist_ok=True)
    with file.open("rb") as source, system.open(path, "wb") as copy:
        shutil.copyfileobj(source, copy, REQUEST_BYTES)
