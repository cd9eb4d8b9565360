"""Paths and URLs, to read from and to write to."""

import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec
import yaml
from fsspec.implementations.arrow import ArrowFSWrapper
from pyarrow import fs

from gpan.core.errors import InputError, redact_url

Location = str | Path
REQUEST_BYTES = 1 << 25
MAX_MOVE_BYTES = 5 * 2**30
"""The largest object that S3 can rename."""
_STORE_CODE = re.compile(r"(?:AWS Error |Status\()([A-Z_]+(?: \(HTTP status \d+\))?)")
"""S3's or Google's name for an error, such as ACCESS_DENIED, within Arrow's message."""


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
        cause = _cause_at_url(error) if is_url(location) else _cause_on_disk(error, location)
        raise InputError(
            f"Cannot {verb} {redact_url(location)} ({cause}). Check its name and your access."
        ) from None


def _cause_on_disk(error: Exception, location: Location) -> str:
    """The system's words, and the path that failed if it is another, such as a subfolder."""
    if not isinstance(error, OSError) or not error.strerror:
        return str(error)
    is_other = error.filename and error.filename != str(Path(location).expanduser().absolute())
    return f"{error.strerror}: {error.filename}" if is_other else error.strerror


def _cause_at_url(error: Exception) -> str:
    """The parts of a store's error that cannot hold the URL, and so no password."""
    if isinstance(error, ImportError):
        return str(error)
    if code := _STORE_CODE.search(str(error)):
        return code[1]
    if status := getattr(error, "status", None):
        return f"HTTP status {status}"
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return f"{type(error).__name__}: {os.strerror(error.errno)}"
    return type(error).__name__


def read_bytes(location: Location) -> bytes:
    with reporting_io_errors(location):
        system, path = locate(location)
        return bytes(system.cat_file(path))


def download(system: Any, path: str, target: Path) -> None:
    if is_web(path):  # `open` would call the file missing, whatever the server's answer
        system.get_file(path, str(target))
        return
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
    """Put `files`, in this order, in the folder at `url`. Each shows only once it is whole."""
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
    """Upload under a hidden name, and rename: a stream that is cut short still stores what it has got."""
    folder = path.rpartition("/")[0]
    if not isinstance(system, ArrowFSWrapper):  # a bucket has no folders to make
        system.makedirs(folder, exist_ok=True)
    elif file.stat().st_size > MAX_MOVE_BYTES:
        fs.copy_files(str(file), path, destination_filesystem=system.fs)  # Ctrl-C waits for this one call
        return
    hidden = f"{folder}/.gpan-upload-{uuid.uuid4().hex}"
    try:
        with file.open("rb") as source, system.open(hidden, "wb") as copy:
            shutil.copyfileobj(source, copy, REQUEST_BYTES)
        system.mv(hidden, path)
    except BaseException:
        with suppress(OSError):
            system.rm_file(hidden)
        raise


def read_yaml(
    path: Location, what: str, maps: str = "keys such as train.lr to their values", *, as_text: bool = False
) -> dict[Any, Any]:
    """A YAML mapping, in a file that messages call `what`. With `as_text`, no value's type is guessed."""
    raw = read_bytes(path)
    try:
        content = yaml.load(raw, _TextLoader if as_text else _UniqueKeyLoader)
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"The {what} {path} is not valid YAML: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"The {what} {path} must map {maps}.")
    return content


class _UniqueKeyLoader(yaml.SafeLoader):
    """A YAML loader that rejects duplicate keys; by default the later one would silently win."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [str(key.value) for key, _ in node.value]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"the key {repeated[0]} is given twice.")
        return super().construct_mapping(node, deep)


class _TextLoader(_UniqueKeyLoader):
    """Leaves numbers, dates and `no` as they are written."""


for _tag in ("int", "float", "bool", "timestamp"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)
