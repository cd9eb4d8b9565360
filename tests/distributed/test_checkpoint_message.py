"""A checkpoint survives the form in which Ray carries it."""

import torch

from gpan.distributed.ddp import pack, unpack
from gpan.training.checkpoint import Checkpoint, Epoch, History


def test_every_kind_of_tensor_comes_back_equal_and_in_memory_of_its_own():
    weights = {
        "transposed": torch.rand(3, 5).T,
        "slice": torch.arange(9)[4:],
        "scalar": torch.tensor(0.5),
        "empty": torch.zeros(0, 4, dtype=torch.int32),
        "flags": torch.tensor([True, False]),
        "half:width": torch.rand(3).bfloat16(),
    }
    epoch = Epoch(1, {"train/loss": 2.0}, 10, 0.1)
    sent = Checkpoint(History((epoch,), epoch, False), weights, {"scalar/step": torch.ones(())}, {})
    received = unpack(pack(sent))
    assert received.history == sent.history
    torch.testing.assert_close(received.tensors(), sent.tensors(), rtol=0, atol=0)
    received.weights["scalar"].zero_()
    assert weights["scalar"] == 0.5
