"""An all-reduce through shared memory, for CPU workers on one machine.

Gloo takes about 3 ms for a megabyte, a sixth of a training step, and its threads compete with the workers for
their cores. Here the workers meet over Unix sockets, which also tell at once when one of them has died.
"""

import mmap
import os
import socket
import tempfile
from contextlib import ExitStack, suppress
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.constants import default_pg_timeout

SLOT_BYTES = 1 << 21
"""What a worker passes in one round. A larger tensor takes several."""


class SharedMemoryReducer:
    """Each worker writes its own slot, and after a barrier adds up everyone's in the order of rank."""

    def __init__(self, rank: int, size: int, peers: list[socket.socket]) -> None:
        """`peers` are rank 0's connections to all the others, or another's one connection to rank 0."""
        self._rank, self._peers, length = rank, peers, 2 * size * SLOT_BYTES
        if rank:
            (descriptor,) = socket.recv_fds(peers[0], 1, 1)[1]
        else:  # an anonymous file: no crash leaves it behind, and a container's small /dev/shm is no limit
            os.ftruncate(descriptor := os.memfd_create("gpan-all-reduce"), length)
            for peer in peers:
                socket.send_fds(peer, [b"."], [descriptor])
        memory = torch.frombuffer(mmap.mmap(descriptor, length), dtype=torch.uint8)
        os.close(descriptor)
        # Two sets of slots take turns, so a fast worker never overwrites what a slow one still reads.
        self._sets = list(memory.view(2, size, -1))
        for peer in peers:
            peer.settimeout(default_pg_timeout.total_seconds())

    @classmethod
    def connect(cls, rank: int, size: int) -> Self | None:
        """Called by all workers at once. All get None unless all are on rank 0's machine, under Linux."""
        own, address, reached = socket.socket(socket.AF_UNIX), [""], False
        with ExitStack() as stack:
            if rank == 0 and hasattr(os, "memfd_create"):
                with suppress(OSError):  # only this user may enter the folder
                    own.bind(path := f"{stack.enter_context(tempfile.TemporaryDirectory())}/socket")
                    own.listen(size)
                    address, reached = [path], True
            dist.broadcast_object_list(address)
            if rank and address[0]:
                with suppress(OSError):
                    own.connect(address[0])
                    reached = True
            dist.all_reduce(count := torch.tensor(int(reached)))
        if count == size and rank:
            return cls(rank, size, [own])
        with own:
            return cls(rank, size, [own.accept()[0] for _ in range(size - 1)]) if count == size else None

    def sum_(self, tensor: Tensor) -> None:
        """Add up a contiguous `tensor` over the workers, in place. All get the same bits."""
        for piece in tensor.view(-1).split(SLOT_BYTES // tensor.element_size()):
            self._sets.reverse()
            slots = self._sets[0].view(tensor.dtype)[:, : len(piece)]
            slots[self._rank].copy_(piece)
            self._barrier()
            torch.add(slots[0], slots[1], out=piece)
            for rank in range(2, len(slots)):
                piece.add_(slots[rank])

    def _barrier(self) -> None:
        """Everyone reports to rank 0, which answers when all have."""
        if self._rank:
            self._peers[0].sendall(b".")
        if not all(peer.recv(1) for peer in self._peers):
            raise ConnectionError("Another worker of this run has ended.")
        if not self._rank:
            for peer in self._peers:
                peer.sendall(b".")
