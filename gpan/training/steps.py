"""One training step, and the three ways to run it: as it comes, fed from far ahead, or as a CUDA graph."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self, cast

import torch
from torch import Tensor

from gpan.core.config import RunConfig
from gpan.core.dataset import Tensors
from gpan.core.distributed_context import DistributedContext
from gpan.core.errors import InputError
from gpan.core.model import Model
from gpan.training.optimizer import Optimizer

AHEAD = 8
"""Batches that are ready before a GPU needs them."""
ALIGNMENT = 256
"""Of each tensor in a parcel, in bytes."""
WARM_UP_STEPS = 2
"""Plain steps of each shape before it is captured, in which the libraries allocate what they need."""


@dataclass(frozen=True)
class Step(Tensors):
    """All that differs from one step to the next."""

    batch: Tensors
    rate: Tensor
    """The learning rate."""
    scale: Tensor
    """Turns this worker's summed loss into its part of the batch's mean."""


@dataclass(frozen=True)
class Parcel:
    """A step's tensors on the host as one run of bytes, which reaches a device in a single copy."""

    step: Step
    content: Tensor
    shapes: Hashable

    @classmethod
    def of(cls, step: Step, *, pinned: bool) -> Self:
        tensors = [tensor for tensor in step.tensors() if tensor.is_cpu]
        content = torch.empty(sum(map(_room, tensors)), dtype=torch.uint8, pin_memory=pinned)
        for tensor, place in zip(tensors, _places(content, tensors), strict=True):
            place.copy_(tensor)
        return cls(step, content, tuple(tensor.shape for tensor in tensors))

    def viewing(self, content: Tensor) -> Step:
        """The step whose tensors lie in `content`, and so change with it."""
        places = _places(content, (tensor for tensor in self.step.tensors() if tensor.is_cpu))
        return self.step.map(lambda tensor: next(places) if tensor.is_cpu else tensor)


@dataclass
class _Slot:
    """Where the steps of one shape arrive on the device."""

    content: Tensor
    step: Step
    uses: int = 0
    graph: torch.cuda.CUDAGraph | None = None


class Stepper:
    """Takes gradient steps, and adds up their losses on the device."""

    def __init__(self, model: Model[Any], optimizer: Optimizer, context: DistributedContext) -> None:
        self.total = torch.zeros((), dtype=torch.float64, device=context.device)
        self._optimizer, self._context, self._config = optimizer, context, model.config
        self._loss = context.data_parallel(model)
        self._is_fixed = model.has_fixed_steps
        self._uses_bf16 = uses_bf16(model.config, context.device)
        self._captures = model.config.train.capture and context.device.type == "cuda"
        if self._captures and not (self._is_fixed and context.size == 1):
            raise InputError("train.capture needs one worker, and gpan, sasrec or a graph model for lists.")
        self._slots: dict[Hashable, _Slot] = {}
        self._pool = torch.cuda.graph_pool_handle() if self._captures else None

    def run(self, steps: Iterator[Step]) -> Iterator[None]:
        """Take each of the `steps`, which are on the host, and yield after it."""
        device = self._context.device
        if self._is_fixed and device.type != "cpu":
            parcels = (Parcel.of(step, pinned=device.type == "cuda") for step in steps)
            return map(self._take_parcel, _made_ahead(parcels))
        return map(self._take, (step.to(device) for step in steps))

    def _take(self, step: Step) -> None:
        with _onednn_products(self._is_fixed and self._config.train.precision == "auto"):
            with torch.autocast(self._context.device.type, torch.bfloat16, enabled=self._uses_bf16):
                loss = self._loss(step.batch)
            (loss * step.scale).backward()
        self._optimizer.step(step.rate, self._context)
        self.total += loss.detach()

    def _take_parcel(self, parcel: Parcel) -> None:
        if not (slot := self._slots.get(parcel.shapes)):
            content = torch.empty_like(parcel.content, device=self._context.device, pin_memory=False)
            slot = self._slots[parcel.shapes] = _Slot(content, parcel.viewing(content))
        slot.content.copy_(parcel.content, non_blocking=True)
        if self._captures and slot.uses == WARM_UP_STEPS:
            slot.graph = torch.cuda.CUDAGraph()
            # The other thread pins memory meanwhile. No tensor outlives a step, so all graphs share a pool.
            with torch.cuda.graph(slot.graph, self._pool, capture_error_mode="thread_local"):
                self._take(slot.step)
        slot.uses += 1
        if slot.graph:
            slot.graph.replay()
        else:
            self._take(slot.step)


def uses_bf16(config: RunConfig, device: torch.device) -> bool:
    """Whether to train in bf16. `auto` needs hardware support: emulation is far slower than fp32."""
    if (precision := config.train.precision) != "auto":
        return precision == "bf16"
    if getattr(config.model, "dim", 0) < config.train.min_bf16_dim:
        return False
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return _cpu_has_bf16()


def _cpu_has_bf16() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@contextmanager
def _onednn_products(is_wanted: bool) -> Iterator[None]:
    """Allowing bf16 inside a product hands it to oneDNN, which on AMD's CPUs is twice as fast as MKL."""
    products = cast(Any, torch.backends.mkldnn).matmul
    before = products.fp32_precision
    products.fp32_precision = "bf16" if is_wanted and _cpu_has_bf16() else before
    try:
        yield
    finally:
        products.fp32_precision = before


def _made_ahead(parcels: Iterator[Parcel]) -> Iterator[Parcel]:
    """The `parcels` in their order, made by another thread."""
    with ThreadPoolExecutor(1) as thread:
        coming: deque[Future[Parcel | None]] = deque(thread.submit(next, parcels, None) for _ in range(AHEAD))
        while parcel := coming.popleft().result():
            coming.append(thread.submit(next, parcels, None))
            yield parcel


def _room(tensor: Tensor) -> int:
    return -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT


def _places(content: Tensor, tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """For each of the `tensors` in turn, a view of `content` with its shape and type."""
    start = 0
    for tensor in tensors:
        yield content[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        start += _room(tensor)
