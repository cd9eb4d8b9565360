"""Passes checkpoints and progress between DDP workers and the driver, so that they need no shared disk."""

import asyncio
from contextlib import suppress
from io import BytesIO
from tempfile import TemporaryFile
from typing import IO

PART_BYTES = 1 << 20
"""A checkpoint travels in parts, since Ray's object store keeps all the memory that it has once used."""


class CheckpointChannel:
    """A Ray actor. It holds the latest checkpoint as an opaque file, and so starts without importing torch.

    Killing it tells the workers to stop.
    """

    def __init__(self) -> None:
        self._latest: IO[bytes] = BytesIO()
        self._arriving: IO[bytes] = BytesIO()
        self._steps = (0, 0)
        self._messages: asyncio.Queue[bool | Exception] = asyncio.Queue()
        self._may_continue = asyncio.Event()

    async def get_part(self, start: int) -> bytes:
        """Of the latest checkpoint, from which workers resume at the start and after a worker failure."""
        self._latest.seek(start)
        return self._latest.read(PART_BYTES)

    async def put_part(self, start: int, part: bytes, size: int) -> None:
        """A checkpoint becomes the latest once it is whole."""
        if not start:
            self._arriving = TemporaryFile()  # noqa: SIM115
        self._arriving.write(part)
        if start + len(part) == size:
            self._latest = self._arriving

    async def report_steps(self, done: int, total: int) -> None:
        self._steps = done, total

    async def end_epoch(self) -> None:
        """Tell the driver of a new checkpoint, and block until the driver calls `resume_training`."""
        self._may_continue.clear()
        self._messages.put_nowait(True)
        await self._may_continue.wait()

    async def fail(self, error: Exception) -> None:
        self._messages.put_nowait(error)

    async def resume_training(self) -> None:
        self._may_continue.set()

    async def read(self, seconds: float) -> tuple[bool | Exception, tuple[int, int]]:
        """Whether an epoch ends within `seconds`, or an error; and the steps done and planned."""
        with suppress(TimeoutError):
            return await asyncio.wait_for(self._messages.get(), seconds), self._steps
        return False, self._steps
