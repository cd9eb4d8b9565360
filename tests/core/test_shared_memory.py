import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gpan.core.shared_memory as shared_memory

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")


@pytest.fixture
def workers(monkeypatch):
    """Three reducers with tiny slots, and their sockets."""
    monkeypatch.setattr(shared_memory, "SLOT_BYTES", 64)
    first, second = socket.socketpair(), socket.socketpair()
    with first[0], first[1], second[0], second[1]:
        peers = [[first[0], second[0]], [first[1]], [second[1]]]
        yield [shared_memory.SharedMemoryReducer(rank, 3, own) for rank, own in enumerate(peers)], peers


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
@pytest.mark.parametrize("shape", [(), (0,), (101, 7)])
def test_every_worker_gets_the_sum_in_the_order_of_rank(workers, dtype, shape):
    tensors = (100 * torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))).to(dtype)
    expected = tensors[0] + tensors[1] + tensors[2]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(shared_memory.SharedMemoryReducer.sum_, workers[0], tensors))
    assert all(tensor.equal(expected) for tensor in tensors)


@pytest.mark.parametrize(("dead", "waiting"), [(0, 1), (1, 0)])
def test_nobody_waits_for_a_dead_worker(workers, dead, waiting):
    reducers, peers = workers
    for connection in peers[dead]:
        connection.close()
    with pytest.raises(ConnectionError):
        reducers[waiting].sum_(torch.ones(3))
