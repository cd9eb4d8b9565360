"""The contract of a model that has a part with a training of its own."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from gpan.core.distributed_context import DistributedContext


@runtime_checkable
class Pretrains(Protocol):
    """`fit` calls `pretrain` after `fit_statistics` and before the first epoch, and not when it resumes."""

    def pretrain(
        self,
        train: Any,
        context: DistributedContext,
        on_step: Callable[[int, int], None] | None,
        only: Tensor | None,
    ) -> float:
        """Train that part on the training split, which is on the CPU. Returns the seconds that it took.

        An update passes the examples that it fine-tunes on as `only`.
        """
