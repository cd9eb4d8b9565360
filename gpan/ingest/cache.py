"""Events that were read before, found again by the content of their files. Arrow files, no pickle."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from gpan.core.files import home, replacing

MAX_BYTES, MAX_ENTRIES = 4 * 2**30, 32


def key(contents: Sequence[bytes], settings: object) -> str:
    """A digest of the very bytes that are then parsed, and of the code that parses them."""
    digest = hashlib.sha256(json.dumps(settings).encode())
    for content in [*contents, *(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))]:
        digest.update(len(content).to_bytes(8, "little"))
        digest.update(content)
    return digest.hexdigest()[:32]


def read(key: str) -> tuple[pd.DataFrame, dict[str, Any]] | None:
    """None where the entry is missing or damaged."""
    path = _path(key)
    with suppress(OSError, ValueError, KeyError, TypeError, pa.ArrowException):
        with pa.OSFile(str(path)) as file:
            table = pa.ipc.open_file(file).read_all()
        table.validate(full=True)
        path.touch()
        return table.to_pandas(ignore_metadata=True), json.loads(table.schema.metadata[b"gpan"])
    return None


def write(key: str, frame: pd.DataFrame, facts: Mapping[str, Any]) -> None:
    """Keep `frame`, and drop the entries used longest ago. A full or read-only disk only costs time."""
    table = pa.Table.from_pandas(frame).replace_schema_metadata({"gpan": json.dumps(facts)})
    if table.nbytes > MAX_BYTES:
        return
    with suppress(OSError):
        with replacing(_path(key)) as scratch, pa.ipc.new_file(str(scratch), table.schema) as writer:
            writer.write_table(table)
        entries = sorted(
            ((p.stat(), p) for p in _path(key).parent.iterdir()), key=lambda e: -e[0].st_mtime_ns
        )
        total = 0
        for number, (status, path) in enumerate(entries):
            total += status.st_size
            if total > MAX_BYTES or number >= MAX_ENTRIES:
                path.unlink()


def _path(key: str) -> Path:
    return home() / "cache" / f"{key}.arrow"
