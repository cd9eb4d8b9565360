"""Events that were read before, found again by the content of their files. Arrow files, no pickle."""

import hashlib
import json
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from gpan.core.files import home, replacing

MAX_BYTES, MAX_ENTRIES = 4 * 2**30, 32
_PIECE = 1 << 24
_WRITER = "gpan-cache"


def key(contents: Sequence[bytes], settings: object) -> str:
    """A digest of the very bytes that are then parsed, and of the code that parses them."""
    digest = hashlib.sha256(json.dumps(settings).encode())
    code = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    pieces = [
        memoryview(c)[at : at + _PIECE] for c in (*contents, *code) for at in range(0, len(c) + 1, _PIECE)
    ]
    with ThreadPoolExecutor() as pool:
        digest.update(b"".join(pool.map(lambda piece: hashlib.sha256(piece).digest(), pieces)))
    return digest.hexdigest()[:32]


def read(key: str) -> tuple[pa.Table, dict[str, Any]] | None:
    """None where the entry is missing or damaged."""
    wait()
    path = _path(key)
    with suppress(OSError, ValueError, KeyError, TypeError, pa.ArrowException):
        with pa.OSFile(str(path)) as file:
            table = pa.ipc.open_file(file).read_all()
        table.validate(full=True)
        path.touch()
        return table, json.loads(table.schema.metadata[b"gpan"])
    return None


def write(key: str, table: pa.Table, facts: Mapping[str, Any]) -> None:
    """Keep `table`, while the caller goes on with it. Python finishes the write before it exits."""
    if table.nbytes <= MAX_BYTES:
        described = table.replace_schema_metadata({"gpan": json.dumps(facts)})
        threading.Thread(target=_store, args=(_path(key), described), name=_WRITER, daemon=False).start()


def wait() -> None:
    """Until everything that `write` was given is on disk."""
    for thread in threading.enumerate():
        if thread.name == _WRITER and thread.is_alive():
            thread.join()


def _store(path: Path, table: pa.Table) -> None:
    """Then drop the entries used longest ago. A full or read-only disk only costs time."""
    with suppress(OSError):
        with replacing(path) as scratch, pa.ipc.new_file(str(scratch), table.schema) as writer:
            writer.write_table(table)
        total, entries = 0, sorted(path.parent.iterdir(), key=lambda entry: -entry.stat().st_mtime_ns)
        for number, entry in enumerate(entries):
            total += entry.stat().st_size
            if total > MAX_BYTES or number >= MAX_ENTRIES:
                entry.unlink()


def _path(key: str) -> Path:
    return home() / "cache" / f"{key}.arrow"
