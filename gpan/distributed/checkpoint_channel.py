"""Passes checkpoints and progress between DDP workers and the driver, so that they need no shared disk."""

import asyncio
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

Message = tuple[bytes, list[NDArray[np.uint8]]]
"""A checkpoint: what describes it, and the bytes of each tensor."""


class CheckpointChannel:
    """A Ray actor. It holds checkpoints as opaque messages, and so starts without importing torch.

    Killing it tells the workers to stop.
    """

    def __init__(self, checkpoint: Message | None) -> None:
        self._checkpoint = checkpoint
        self._steps = (0, 0)
        self._messages: asyncio.Queue[Message | Exception] = asyncio.Queue()
        self._may_continue = asyncio.Event()

    async def latest(self) -> Message | None:
        """The checkpoint that workers resume from, at the start and after a worker failure."""
        return self._checkpoint

    async def report_steps(self, done: int, total: int) -> None:
        self._steps = done, total

    async def send(self, checkpoint: Message) -> None:
        """Queue a checkpoint for the driver, and block until the driver calls `resume_training`."""
        self._checkpoint = checkpoint
        self._may_continue.clear()
        self._messages.put_nowait(checkpoint)
        await self._may_continue.wait()

    async def fail(self, error: Exception) -> None:
        self._messages.put_nowait(error)

    async def resume_training(self) -> None:
        self._may_continue.set()

    async def read(self, seconds: float) -> tuple[Message | Exception | None, tuple[int, int]]:
        """The next checkpoint or error (None after `seconds`), and the steps done and planned."""
        with suppress(TimeoutError):
            return await asyncio.wait_for(self._messages.get(), seconds), self._steps
        return None, self._steps
