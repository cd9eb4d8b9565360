"""A checkpoint as Ray carries it. Ray shares NumPy arrays between processes, where it copies tensors."""

import pickle

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpan.distributed.checkpoint_channel import Message
from gpan.training.checkpoint import Checkpoint


def pack(checkpoint: Checkpoint) -> Message:
    """The message shares memory with the checkpoint."""
    tensors = checkpoint.tensors()
    layout = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
    return pickle.dumps((checkpoint.history, layout)), [_bytes_of(tensor) for tensor in tensors.values()]


def unpack(message: Message) -> Checkpoint:
    """A checkpoint with tensors of its own, since Ray's arrays are read-only."""
    history, layout = pickle.loads(message[0])
    tensors = {name: torch.empty(shape, dtype=dtype) for name, (shape, dtype) in layout.items()}
    for tensor, content in zip(tensors.values(), message[1], strict=True):
        _bytes_of(tensor)[:] = content
    return Checkpoint.of(history, tensors)


def _bytes_of(tensor: Tensor) -> NDArray[np.uint8]:
    """Bytes, because NumPy lacks some of torch's types."""
    flat = tensor.detach().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()
