"""The durable stream of live events, in a folder or on a Redis or Valkey server.

It is a sequence of batches, each of some JSON lines. A batch's position is the time of its arrival in Unix
nanoseconds, so a reader can start from a time, and positions stay valid when batches are erased.
"""

import os
import re
import sqlite3
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

import pandas as pd
import pyarrow as pa
from pyarrow import json as arrow_json

from gpan.core.errors import InputError, describe_error, redact_url, redacted
from gpan.core.files import home

DATABASE, OTHERS = "gpan-events.sqlite", "_other-streams"
PASSWORD_VARIABLE = "GPAN_EVENTS_PASSWORD"
"""For a Redis URL that has none. Other users of a machine can read a command line."""
TIMEOUT_SECONDS = 2
PAGE_BATCHES, CHUNK_BYTES = 32, 1 << 22
EVENT_COLUMNS = ["item", "session", "user", "type", "time", "id"]
_SCHEMA = pa.schema(
    {name: pa.string() for name in EVENT_COLUMNS}
    | {"time": pa.int64(), "test": pa.string(), "arm": pa.string(), "shown": pa.list_(pa.string())}
)
"""A line is an event or, with `shown` and no `item`, a list that was shown in an A/B test."""

Batch = tuple[int, bytes]


class StreamError(InputError):
    """The stream cannot be read or written."""


class Stream(ABC):
    """A connection to a stream, for one thread at a time. It connects when it is used."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.name = redact_url(address)
        """The address without its password, for messages and notes."""

    @abstractmethod
    def append(self, lines: bytes) -> None:
        """Store a batch, whole or not at all."""

    @abstractmethod
    def trim(self, before: int) -> None:
        """Delete the batches before a position."""

    @abstractmethod
    def rewrite(self, batches: dict[int, bytes]) -> None:
        """Replace the lines at these positions."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _page(self, after: int) -> list[Batch]:
        """The next PAGE_BATCHES."""

    def batches(self, after: int = 0) -> Iterator[Batch]:
        while page := self._page(after):
            yield from page
            if len(page) < PAGE_BATCHES:
                return
            after = page[-1][0]

    def chunks(self, after: int = 0) -> Iterator[list[Batch]]:
        """`batches`, a few megabytes at a time: parsing and counting have a cost for each call."""
        chunk: list[Batch] = []
        size = 0
        for batch in self.batches(after):
            chunk.append(batch)
            size += len(batch[1])
            if size >= CHUNK_BYTES:
                yield chunk
                chunk, size = [], 0
        if chunk:
            yield chunk

    def log(self) -> pd.DataFrame:
        """All events as a log to train on, each once, and without the columns that none has."""
        events = events_in(pa.concat_tables([parse([]), *map(parse, self.chunks())]))
        is_repeat = events.assign(time=events["time"].where(events["id"].isna())).duplicated()
        events = events[~is_repeat].drop(columns="id")
        if events.empty:
            raise InputError(f"The stream {self.name} has no events yet.")
        events = events.dropna(axis="columns", how="all").reset_index(drop=True)
        if "session" in events and "user" in events:  # a shop's back end often knows only the user
            events["session"] = events["session"].fillna(events["user"])
        return events

    def erase(self, users: Sequence[str]) -> tuple[int, set[str]]:
        """Delete the users' lines, and those that their sessions had before they signed in.

        Where no line has a user, the ids are sessions'. Returns the number of lines, and the ids found.
        """
        sessions: set[str] = set()
        found: set[str] = set()
        has_users = False
        for chunk in self.chunks():
            lines = parse(chunk).select(["user", "session"]).to_pandas()
            own = lines[lines["user"].isin(users)]
            sessions.update(own["session"].dropna())
            found.update(own["user"])
            has_users |= lines["user"].notna().any()
        if not has_users:
            sessions = set(users)
        changed: dict[int, bytes] = {}
        count = 0
        for chunk in self.chunks():
            lines = parse(chunk).select(["user", "session"]).to_pandas()
            is_own = lines["user"].isin(users) | (lines["user"].isna() & lines["session"].isin(sessions))
            count += int(is_own.sum())
            found.update(lines["session"][is_own & (not has_users)])
            flags = iter(is_own.tolist())
            for position, batch in chunk:
                kept = b"".join(line for line in batch.splitlines(keepends=True) if not next(flags))
                if kept != batch:
                    changed[position] = kept
        if changed:
            self.rewrite(changed)
        return count, found

    @contextmanager
    def _reporting(self, *kinds: type[Exception]) -> Iterator[None]:
        try:
            yield
        except kinds as error:
            self.close()
            cause = redacted(describe_error(error))
            raise StreamError(f"Cannot use the stream {self.name}: {cause}") from None


class FolderStream(Stream):
    """A SQLite file, which gives processes atomic appends in one order. The first append creates it."""

    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self._path = Path(folder, DATABASE)
        self._connection: sqlite3.Connection | None = None
        self._inode = 0

    def append(self, lines: bytes) -> None:
        with self._reporting(OSError, sqlite3.Error):
            if not self._path.exists():
                self._create()
            position = "(SELECT max(?, coalesce(max(position), 0) + 1) FROM batches)"
            self._connected().execute(f"INSERT INTO batches VALUES ({position}, ?)", (time.time_ns(), lines))

    def trim(self, before: int) -> None:
        oldest = f"SELECT position FROM batches WHERE position < ? LIMIT {PAGE_BATCHES}"
        while self._run(f"DELETE FROM batches WHERE position IN ({oldest}) RETURNING 1", before):
            pass  # in short transactions, so that servers go on appending

    def rewrite(self, batches: dict[int, bytes]) -> None:
        for position, lines in batches.items():
            self._run("UPDATE batches SET lines = ? WHERE position = ?", lines, position)
        if all(self._run("PRAGMA wal_checkpoint(TRUNCATE)")[0][0] for _ in range(10)):
            raise StreamError(f"The journal of {self._path} has the old lines while a program reads it.")

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _page(self, after: int) -> list[Batch]:
        return self._run(f"SELECT * FROM batches WHERE position > ? ORDER BY 1 LIMIT {PAGE_BATCHES}", after)

    def _run(self, statement: str, *values: object) -> list[Any]:
        with self._reporting(OSError, sqlite3.Error):
            return self._connected().execute(statement, values).fetchall() if self._path.exists() else []

    def _connected(self) -> sqlite3.Connection:
        inode = self._path.stat().st_ino
        if not self._connection or inode != self._inode:  # what went to a deleted file would be lost
            self.close()
            self._inode = inode
            self._connection = sqlite3.connect(
                self._path, TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
            )
            self._connection.executescript("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")
        return self._connection

    def _create(self) -> None:
        """Link a finished file into place, since several workers may try at once."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".", dir=self._path.parent) as scratch:
            new = Path(scratch, DATABASE)
            new.touch(mode=0o660)
            with closing(sqlite3.connect(new)) as connection:
                connection.execute("PRAGMA journal_mode = WAL")
                connection.execute("CREATE TABLE batches (position INTEGER PRIMARY KEY, lines BLOB)")
            with suppress(FileExistsError):
                os.link(new, self._path)


class RedisStream(Stream):
    """One key of the URL's database. An entry's id, MILLISECONDS-SEQUENCE, is its position."""

    KEY = "gpan:events"
    _URL = re.compile(r"rediss?://([^/?#]*@)?[^/?#@]+(/\d*)?(\?(?!(.*&)?db=)[^@]*)?")
    """The database must be the path: `name` has no query, and the client takes a bad path for database 0."""
    _REPLACE = """
        for _, entry in ipairs(redis.call('XRANGE', KEYS[1], ARGV[1], '+')) do
            redis.call('XADD', KEYS[2], entry[1], unpack(entry[2]))
        end
        redis.call('RENAME', KEYS[2], KEYS[1])
    """

    def __init__(self, url: str) -> None:
        import redis  # a folder needs no client

        super().__init__(url)
        self._error = redis.RedisError
        timeouts = {"socket_timeout": TIMEOUT_SECONDS, "socket_connect_timeout": TIMEOUT_SECONDS}
        options: dict[str, Any] = {"password": os.environ.get(PASSWORD_VARIABLE) or None, "protocol": 2}
        with suppress(ValueError):
            if self._URL.fullmatch(url):
                self._client: Any = redis.Redis.from_url(url, **timeouts | options)
                return
        raise InputError(
            f"Write the stream's address as redis://HOST:PORT/DB, with any password in {PASSWORD_VARIABLE}."
        )

    def append(self, lines: bytes) -> None:
        with self._reporting(self._error):
            self._client.xadd(self.KEY, {"lines": lines})

    def trim(self, before: int) -> None:
        with self._reporting(self._error):
            self._client.xtrim(self.KEY, minid=self._id(before), approximate=False)

    def rewrite(self, batches: dict[int, bytes]) -> None:
        """An entry cannot be changed, so copy the stream, and swap in the copy with what came meanwhile."""
        copy = f"{self.KEY}:copy"
        position = 0
        with self._reporting(self._error):
            self._client.delete(copy)
            for chunk in self.chunks():
                pipeline = self._client.pipeline(transaction=False)
                for position, lines in chunk:
                    pipeline.xadd(copy, {"lines": batches.get(position, lines)}, self._id(position))
                pipeline.execute()
            self._client.eval(self._REPLACE, 2, self.KEY, copy, self._id(position + 1))
            with suppress(self._error):  # its journal has the old lines; a hosted server refuses this
                self._client.bgrewriteaof()

    def close(self) -> None:
        self._client.close()

    def _page(self, after: int) -> list[Batch]:
        with self._reporting(self._error):
            entries = self._client.xrange(self.KEY, self._id(after + 1), count=PAGE_BATCHES)
        ids = (entry_id.split(b"-") for entry_id, _ in entries)
        positions = (int(milliseconds) * 10**6 + int(sequence) for milliseconds, sequence in ids)
        return [(position, entry[1][b"lines"]) for position, entry in zip(positions, entries, strict=True)]

    @staticmethod
    def _id(position: int) -> str:
        return "{}-{}".format(*divmod(position, 10**6))


def is_redis(address: object) -> bool:
    return str(address).startswith(("redis://", "rediss://"))


def stream_at(path: str) -> str | None:
    """The address of the stream that a data file's path or URL is, if it is one."""
    if is_redis(path):
        return path
    return str(Path(path).parent) if Path(path).name == DATABASE else None


def open_stream(address: str | Path) -> Stream:
    if is_redis(address):
        return RedisStream(str(address))
    if "://" in str(address) or not str(address).strip():
        raise InputError(f"--events must be a local folder or a redis:// URL, not {redact_url(address)!r}.")
    return FolderStream(str(Path(address).expanduser().resolve()))


def default_folder(name: str) -> Path:
    return home() / "events" / quote(name, safe="")


def remember(name: str, stream: Stream) -> None:
    """Note, without any password, that a server of model `name` uses `stream`, for `streams_of`."""
    with suppress(OSError):  # GPAN_HOME may be read-only
        default_folder(name).mkdir(parents=True, exist_ok=True)
        if stream.name not in _remembered(name):
            with (default_folder(name) / OTHERS).open("a") as note:
                print(stream.name, file=note)


def streams_of(name: str, given: str | Path | None) -> Iterator[Stream]:
    """The model's default stream, those that its servers have used on this machine, and the `given` one."""
    addresses = [str(default_folder(name)), *_remembered(name), *([str(given)] if given else [])]
    if given and not is_redis(given) and not Path(given, DATABASE).expanduser().exists():
        raise InputError(f"There is no stream of events in {redact_url(given)}.")
    streams = {stream.name: stream for stream in map(open_stream, addresses)}
    for stream in streams.values():
        with closing(stream):
            yield stream


def _remembered(name: str) -> list[str]:
    note = default_folder(name) / OTHERS
    return list(filter(None, note.read_text().splitlines())) if note.exists() else []


def parse(batches: Sequence[Batch]) -> pa.Table:
    """A row for each line. `time` is in Unix microseconds."""
    lines = b"".join(lines for _, lines in batches)
    if not lines:
        return _SCHEMA.empty_table()
    reading = arrow_json.ReadOptions(use_threads=False, block_size=len(lines) + 1)
    parsing = arrow_json.ParseOptions(explicit_schema=_SCHEMA, unexpected_field_behavior="ignore")
    return arrow_json.read_json(pa.BufferReader(lines), reading, parsing)


def events_in(lines: pa.Table) -> pd.DataFrame:
    """The events among parsed lines, as `Recommender.with_events` takes them."""
    events: pd.DataFrame = lines.select(EVENT_COLUMNS).filter(lines["item"].is_valid()).to_pandas()
    return events.assign(time=pd.to_datetime(events["time"], unit="us", utc=True))
