"""Each file's events as they were parsed before, found again by its content. No pickle."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime
from functools import cache
from pathlib import Path

import pyarrow as pa
import xxhash

from gpan.core.files import home, replacing
from gpan.ingest.files import File
from gpan.ingest.ids import Ids
from gpan.ingest.parsed import Facts, Parsed
from gpan.locations import reaching

MAX_BYTES = 4 * 2**30
SETTLED_SECONDS = 2
"""A store gives times in whole seconds, so a younger file could change again and keep its time."""
_writer = ThreadPoolExecutor(1)
"""Python finishes its writes before it exits."""


def entry_of(file: File, settings: object) -> Path | None:
    """A local file is known by its bytes. A remote one is known by its listing, so that it is not fetched."""
    digest = xxhash.xxh3_128(repr((file.name, file.inside, settings)).encode() + _code())
    if file.is_local:
        with reaching(file.name), Path(file.path).open("rb", buffering=0) as content:
            while piece := content.read(1 << 20):
                digest.update(piece)
    else:
        changed = file.details.get("mtime")
        if not isinstance(changed, datetime) or time.time() - changed.timestamp() < SETTLED_SECONDS:
            return None
        digest.update(repr((file.system.storage_args, sorted(file.details.items()))).encode())
    return home() / "cache" / f"{digest.hexdigest()}.arrow"


def read(entry: Path) -> Parsed | None:
    """None where it is missing or damaged."""
    with suppress(OSError, ValueError, KeyError, TypeError, pa.ArrowException):
        batch = pa.ipc.open_file(pa.memory_map(str(entry))).get_batch(0)
        entry.touch()
        columns = {
            role: Ids(c.indices.to_numpy(), c.dictionary) if pa.types.is_dictionary(c.type) else c.to_numpy()
            for role, c in zip(batch.schema.names, batch.columns, strict=True)
        }
        return Parsed(columns, Facts(**json.loads(batch.schema.metadata[b"gpan"])))
    return None


def write(entry: Path, parsed: Parsed) -> None:
    """In the background. A full or read-only disk only costs time."""
    columns = {
        role: pa.DictionaryArray.from_arrays(c.codes, c.values, safe=False) if isinstance(c, Ids) else c
        for role, c in parsed.columns.items()
    }
    facts = asdict(parsed.facts) | {"notes": [note for note in parsed.facts.notes if note[0] != "parsed on"]}
    batch = pa.record_batch(columns, metadata={"gpan": json.dumps(facts)})

    def store() -> None:
        with replacing(entry) as scratch, pa.ipc.new_file(str(scratch), batch.schema) as writer:
            writer.write_batch(batch)

    _writer.submit(store)


def trim(in_use: set[Path]) -> None:
    """Drop the entries used longest ago. The last read's stay, or a large log would never be cached."""

    def drop() -> None:
        total, entries = 0, sorted((home() / "cache").iterdir(), key=lambda entry: -entry.stat().st_mtime_ns)
        for entry in entries:
            if (total := total + entry.stat().st_size) > MAX_BYTES and entry not in in_use:
                entry.unlink()

    _writer.submit(drop)


def wait() -> None:
    """Until all that was given to `write` is on disk."""
    _writer.submit(int).result()


@cache
def _code() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
