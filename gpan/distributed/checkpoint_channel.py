"""The line between DDP workers and the process that started them, so that they need no disk in common."""

import asyncio
from contextlib import suppress


class CheckpointChannel:
    """A Ray actor. It holds checkpoints as opaque bytes, and so starts without importing torch.

    Killing it tells the workers to stop.
    """

    def __init__(self, checkpoint: bytes | None) -> None:
        self._checkpoint = checkpoint
        self._steps = (0, 0)
        self._letters: asyncio.Queue[bytes | Exception] = asyncio.Queue()
        self._go_on = asyncio.Event()

    async def latest(self) -> bytes | None:
        """Where workers start, and start again after losing one of their number."""
        return self._checkpoint

    async def count(self, done: int, total: int) -> None:
        self._steps = done, total

    async def send(self, checkpoint: bytes) -> None:
        """Returns when the reader wants another epoch."""
        self._checkpoint = checkpoint
        self._go_on.clear()
        self._letters.put_nowait(checkpoint)
        await self._go_on.wait()

    async def fail(self, error: Exception) -> None:
        self._letters.put_nowait(error)

    async def resume_training(self) -> None:
        self._go_on.set()

    async def read(self, seconds: float) -> tuple[bytes | Exception | None, tuple[int, int]]:
        """The next letter, if one comes in time, and the steps done and planned."""
        with suppress(TimeoutError):
            return await asyncio.wait_for(self._letters.get(), seconds), self._steps
        return None, self._steps
