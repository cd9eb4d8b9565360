"""`POST /events`: gives each event a time, and stores it before the answer."""

import asyncio
import time
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import xxhash
from pydantic_core import to_json

from gpan.core.errors import InputError
from gpan.serving.server.schemas import Event, EventsRequest
from gpan.serving.server.scoring import Answer, OverloadedError
from gpan.serving.server.settings import MAX_ID_CHARACTERS
from gpan.serving.server.state import ServerState
from gpan.stream import Stream, StreamError

MAX_WAITING_BYTES = 1 << 22
SKEW_SECONDS = 5
"""How far a client's clock may run ahead."""
_EPOCH, _MICROSECOND = datetime.fromtimestamp(0, UTC), timedelta(microseconds=1)

Line = dict[str, Any]


class StreamWriter:
    """Appends a worker's lines to the stream. Those that arrive during a write share the next one."""

    def __init__(self, stream: Stream, state: ServerState) -> None:
        self._stream = stream
        self._state = state
        self._waiting = bytearray()
        self._next_write: asyncio.Task[bool] | None = None
        self._lock = asyncio.Lock()
        self._last_stamp = 0

    async def accept(self, request: EventsRequest) -> Answer:
        """Store all of a request's events, or none."""
        now = time.time_ns() // 1000
        lines = [_checked(event, number) for number, event in enumerate(request.events)]
        clamped = 0
        for line in lines:
            if line.get("time", 0) > now + SKEW_SECONDS * 10**6:
                # The stamp differs each time that it is sent, so it needs an id to count once.
                line.setdefault("id", xxhash.xxh3_64_hexdigest(to_json(sorted(line.items()))))
                del line["time"]
                clamped += 1
            if "time" not in line:
                self._last_stamp = max(now, self._last_stamp + 1)  # equal times would have no order
                line["time"] = self._last_stamp
        if lines and not await asyncio.shield(self.write(lines)):
            raise StreamError("The events' stream is down. Send them again.")
        return Answer({"accepted": len(lines), "clamped": clamped}, events=len(lines))

    def write(self, lines: Sequence[Line]) -> asyncio.Task[bool]:
        """Queue the lines. The task tells whether they were stored."""
        if len(self._waiting) > MAX_WAITING_BYTES:
            raise OverloadedError
        self._waiting += b"\n".join(map(to_json, lines)) + b"\n"
        self._next_write = self._next_write or asyncio.create_task(self._append())
        return self._next_write

    async def close(self) -> None:
        if self._next_write:
            await self._next_write
        async with self._lock:
            self._stream.close()

    async def _append(self) -> bool:
        async with self._lock:
            lines = bytes(self._waiting)
            self._waiting.clear()
            self._next_write = None
            try:
                await asyncio.to_thread(self._stream.append, lines)
            except StreamError as error:
                self._state.report(events=str(error))
                return False
            self._state.report(events=None)
            return True


def as_text(value: str | float) -> str:
    """An id, as `as_ids` spells it."""
    return value.strip() if isinstance(value, str) else str(value).removesuffix(".0")


def _checked(event: Event, number: int) -> Line:
    """The event without its empty fields, with ids as text and the time in Unix microseconds."""
    line: Line = {}
    for name, value in event.items():
        if isinstance(value, datetime):
            line[name] = ((value if value.tzinfo else value.replace(tzinfo=UTC)) - _EPOCH) // _MICROSECOND
        elif isinstance(value, str | int | float) and (text := as_text(value)):
            if len(text) > MAX_ID_CHARACTERS:
                raise InputError(f"events[{number}].{name} is over {MAX_ID_CHARACTERS} characters long.")
            line[name] = text
    if "item" not in line or not ("session" in line or "user" in line):
        raise InputError(f"events[{number}] needs an item, and a session or a user.")
    if line.get("time", 0) < 0:
        raise InputError(f"events[{number}].time is before 1970. Leave out a time that is not known.")
    return line
