"""Adam for a network and its embedding tables, of which a step may use only some rows."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from gpan.core.config import TrainConfig
from gpan.core.distributed_context import DistributedContext
from gpan.training.layers import SparseEmbedding

BETAS, EPS = (0.9, 0.999), 1e-8
UPDATE_EPS, UPDATE_EPS_BATCH = 1e-4, 4096
MOMENTS = ("exp_avg", "exp_avg_sq", "step")
RMS_DECAY = 0.99
WARM_UP = 0.03
STEP_EPOCHS = 3
Rate = float | Tensor


class RowOptimizer(ABC):
    """Updates the rows of a table that a step took. Each row counts its own steps."""

    state: dict[str, Tensor]

    def __init__(
        self, table: SparseEmbedding, weight_decay: float, *, decoupled: bool, eps: float = EPS
    ) -> None:
        self.table, self.weight_decay, self.decoupled, self.eps = table, weight_decay, decoupled, eps
        self.state = self._initial_state()

    @torch.no_grad()
    def step(self, lr: Rate, context: DistributedContext) -> None:
        assert self.table.taken is not None, "a sparse table must be read through take() in every step"
        (rows, values), self.table.taken = self.table.taken, None
        grad = torch.zeros_like(values) if values.grad is None else values.grad
        # Repeats of the last row fill up a padded batch. They take its gradient, so that all write the same.
        grad = grad.index_select(0, rows.diff(prepend=rows[:1]).ne(0).cumsum(0))
        if context.size > 1:
            context.sum_(grad).div_(context.size)  # DDP averages too
        if self.decoupled:
            values.mul_(1 - lr * self.weight_decay)
        else:
            grad.add_(values, alpha=self.weight_decay)
        taken = [state.index_select(0, rows) for state in self.state.values()]
        self._update(values, grad, lr, *taken)
        for state, new in zip((*self.state.values(), self.table.weight), (*taken, values), strict=True):
            state.index_copy_(0, rows, new)

    @abstractmethod
    def _initial_state(self) -> dict[str, Tensor]: ...

    @abstractmethod
    def _update(self, values: Tensor, grad: Tensor, lr: Rate, *state: Tensor) -> None:
        """Change the rows' `values` and `state` in place."""


class RowAdam(RowOptimizer):
    def _initial_state(self) -> dict[str, Tensor]:
        return _moments(self.table.weight, (len(self.table.weight), 1))

    def _update(self, values: Tensor, grad: Tensor, lr: Rate, *state: Tensor) -> None:
        mean, square, step = state
        mean.lerp_(grad, 1 - BETAS[0])
        square.mul_(BETAS[1]).addcmul_(grad, grad, value=1 - BETAS[1])
        step.add_(1)
        denominator = square.div(1 - BETAS[1] ** step).sqrt_().add_(self.eps)
        values.addcdiv_(mean.mul(-lr / (1 - BETAS[0] ** step)), denominator)


class RowRMSprop(RowOptimizer):
    """RMSprop with one bias-corrected mean square for a whole row, so its state is two numbers a row."""

    def _initial_state(self) -> dict[str, Tensor]:
        return {kind: self.table.weight.new_zeros(len(self.table.weight)) for kind in MOMENTS[1:]}

    def _update(self, values: Tensor, grad: Tensor, lr: Rate, *state: Tensor) -> None:
        square, step = state
        square.lerp_(grad.norm(dim=1).square_() / grad.shape[1], 1 - RMS_DECAY)
        step.add_(1)
        denominator = square.div(1 - RMS_DECAY**step).sqrt_().add_(self.eps)
        values.addcmul_(grad, (-lr / denominator)[:, None])


class Optimizer:
    """All of a model's parameters. Tables learn at `train.table_rate` times the network's rate."""

    def __init__(self, model: nn.Module, config: TrainConfig, weight_decay: float, eps: float = EPS) -> None:
        self._table_rate, self._weight_decay = config.table_rate, weight_decay
        self._decoupled, self._eps = config.optimizer != "adam", eps
        self._tables = {
            f"{name}.weight": m for name, m in model.named_modules() if isinstance(m, SparseEmbedding)
        }
        row_optimizer = RowRMSprop if config.optimizer == "rmsprop" else RowAdam
        self._rows = {
            name: row_optimizer(table, weight_decay, decoupled=self._decoupled, eps=eps)
            for name, table in self._tables.items()
            if table.sparse
        }
        self._dense = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._state = {name: _moments(p, ()) for name, p in self._dense.items()}
        self._state |= {name: rows.state for name, rows in self._rows.items()}

    @torch.no_grad()
    def step(self, lr: Rate, context: DistributedContext) -> None:
        grads = {name: p.grad for name, p in self._dense.items() if p.grad is not None}
        for is_table, rate in ((False, lr), (True, lr * self._table_rate)):
            if names := [name for name in grads if (name in self._tables) == is_table]:
                means, squares, steps = ([self._state[name][kind] for name in names] for kind in MOMENTS)
                # torch.optim.Adam would import the compiler, which takes seconds in every worker.
                adam(
                    [self._dense[name] for name in names],
                    [grads[name] for name in names],
                    means,
                    squares,
                    [],
                    steps,
                    fused=True,
                    amsgrad=False,
                    maximize=False,
                    beta1=BETAS[0],
                    beta2=BETAS[1],
                    eps=self._eps,
                    lr=rate,
                    weight_decay=self._weight_decay,
                    decoupled_weight_decay=self._decoupled,
                )
        for parameter in self._dense.values():
            parameter.grad = None
        for rows in self._rows.values():
            rows.step(lr * self._table_rate, context)

    def state(self) -> dict[str, Tensor]:
        """The live moments and step counts, as `parameter/kind`."""
        return {f"{name}/{kind}": t for name, state in self._state.items() for kind, t in state.items()}

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        for key, tensor in self.state().items():
            tensor.copy_(saved[key])


def _moments(parameter: Tensor, steps: tuple[int, ...]) -> dict[str, Tensor]:
    zeros = torch.zeros_like(parameter), torch.zeros_like(parameter), parameter.new_zeros(steps)
    return dict(zip(MOMENTS, zeros, strict=True))


def update_eps(batch: float) -> float:
    """Adam's epsilon in fine-tuning. Without moments yet, it would take full steps on tiny gradients.

    A row's gradient is a mean over the `batch`, so for a huge one, as a graph's, the epsilon shrinks with it.
    """
    return max(EPS, UPDATE_EPS * min(1, UPDATE_EPS_BATCH / batch))


def learning_rate(config: TrainConfig, step: int, steps_per_epoch: int) -> float:
    """`linear`: a short warm-up, then down to `lr * lr_decay`. `step`: times `lr_decay` every 3 epochs."""
    if config.schedule == "step":
        return config.lr * config.lr_decay ** (step // steps_per_epoch // STEP_EPOCHS)
    steps = config.epochs * steps_per_epoch
    warm_up = min(1.0, (step + 1) / (WARM_UP * steps))
    return config.lr * warm_up * (1 - (1 - config.lr_decay) * step / max(1, steps - 1))
