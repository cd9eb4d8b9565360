"""Each file's events as they were parsed before, found again by its content. No pickle."""

import json
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cache
from pathlib import Path

import pyarrow as pa
import xxhash

from gpan.core.files import atomic_write, home
from gpan.ingest.files import File
from gpan.ingest.ids import Ids
from gpan.ingest.parsed import Facts, Parsed
from gpan.locations import reporting_io_errors
from gpan.stream import stream_at

MAX_BYTES = 4 * 2**30
CHECKSUM_BYTES = 16
"""An entry is an Arrow file followed by its hash, since Arrow does not notice damage to the values."""
SETTLED_SECONDS = 2
"""A store gives times in whole seconds, so a younger file could change again and keep its time."""


def entry_of(file: File, settings: object) -> Path | None:
    """Where the file is cached, if it can be. A remote file is known by its listing, to save fetching it."""
    if stream_at(file.path):  # its newest events are in its journal
        return None
    digest = xxhash.xxh3_128(repr((file.name, file.path, file.inside, settings)).encode() + _code())
    if file.is_local:
        with reporting_io_errors(file.name), Path(file.path).open("rb", buffering=0) as content:
            while piece := content.read(1 << 20):
                digest.update(piece)
    else:
        changed = file.details.get("mtime")
        if not isinstance(changed, datetime) or time.time() - changed.timestamp() < SETTLED_SECONDS:
            return None
        digest.update(repr(sorted(file.details.items())).encode())
    return home() / "cache" / f"{digest.hexdigest()}.arrow"


def read(entry: Path) -> Parsed | None:
    """The cached events, or None where the entry is missing or damaged."""
    with suppress(OSError, ValueError, KeyError, TypeError, pa.ArrowException):
        content = pa.memory_map(str(entry)).read_buffer()
        events = content[:-CHECKSUM_BYTES]
        if content[-CHECKSUM_BYTES:].to_pybytes() != xxhash.xxh3_128_digest(events):
            return None
        batch = pa.ipc.open_file(events).get_batch(0)
        entry.touch()
        columns = {
            role: Ids(c.indices.to_numpy(), c.dictionary) if pa.types.is_dictionary(c.type) else c.to_numpy()
            for role, c in zip(batch.schema.names, batch.columns, strict=True)
        }
        facts = Facts(**json.loads(batch.schema.metadata[b"gpan"]))
        return Parsed(columns, replace(facts, counts=Counter(facts.counts), types=Counter(facts.types)))
    return None


def write(entry: Path, parsed: Parsed) -> None:
    """Store the events. A full or read-only disk only costs time."""
    columns = {
        role: pa.DictionaryArray.from_arrays(c.codes, c.values, safe=False) if isinstance(c, Ids) else c
        for role, c in parsed.columns.items()
    }
    facts = vars(parsed.facts) | {"notes": [note for note in parsed.facts.notes if note[0] != "parsed on"]}
    batch = pa.record_batch(columns, metadata={"gpan": json.dumps(facts)})
    with suppress(OSError), atomic_write(entry) as scratch:
        scratch.touch(mode=0o600)  # it holds users' histories, whose own files may be private
        with pa.ipc.new_file(str(scratch), batch.schema) as file:
            file.write_batch(batch)
        with pa.memory_map(str(scratch)) as written:
            checksum = xxhash.xxh3_128_digest(written.read_buffer())
        with scratch.open("ab") as end:
            end.write(checksum)


def trim(in_use: set[Path]) -> None:
    """Drop the entries used longest ago. The last read's stay, or a large log would never be cached."""
    with suppress(OSError):
        total = 0
        for entry in sorted((home() / "cache").iterdir(), key=lambda entry: -entry.stat().st_mtime_ns):
            total += entry.stat().st_size
            if total > MAX_BYTES and entry not in in_use:
                entry.unlink()


@cache
def _code() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
