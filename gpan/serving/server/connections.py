"""Keeps connections that send nothing from using up the server's files."""

import asyncio
import resource
import time
from operator import attrgetter
from typing import cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_CONNECTIONS = 4096
SPARE_FILES = 256
"""For models, stock files and metrics."""
HEADER_SECONDS = 10
"""How long a new connection may be silent, and a request's headers may take."""
CROWDED_SHARE = 0.9


def raise_file_limit() -> int:
    """Raise the limit on open files as far as is needed and allowed. Returns how many connections fit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * MAX_CONNECTIONS  # those past the limit are accepted too, to be told 503
    files = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    return min(MAX_CONNECTIONS, max(files - SPARE_FILES, files // 2))


class TimedProtocol(HttpToolsProtocol):
    """uvicorn times a connection only from an answer to the next byte. This times the wait for headers too.

    Near the limit on connections, a new one replaces the one that has kept the server waiting longest.
    """

    _timer: asyncio.TimerHandle | None = None
    _waiting_since = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if self.limit_concurrency and len(self.connections) > CROWDED_SHARE * self.limit_concurrency:
            waiting = [other for other in cast(set[TimedProtocol], self.connections) if other._timer]
            if waiting:
                min(waiting, key=attrgetter("_waiting_since"))._drop()
        self._start_timer()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if not self._timer and (self.cycle is None or self.cycle.response_complete):
            self._start_timer()

    def on_headers_complete(self) -> None:
        self._stop_timer()
        super().on_headers_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def timeout_keep_alive_handler(self) -> None:
        self._drop()  # closing would wait for ever on a client that does not read its answer

    def _start_timer(self) -> None:
        self._waiting_since = time.monotonic()
        self._timer = self.loop.call_later(HEADER_SECONDS, self._drop)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def _drop(self) -> None:
        self._stop_timer()
        self.transport.abort()
