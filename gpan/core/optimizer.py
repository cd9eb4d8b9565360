"""Adam for a network and its embedding tables, of which a step may use only some rows."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from gpan.core.config import TrainConfig
from gpan.core.group import Group

BETAS, EPS = (0.9, 0.999), 1e-8
WARM_UP = 0.03
STEP_EPOCHS = 3


class Table(nn.Module):
    """An embedding table. A `sparse` one stays out of autograd and DDP: only rows taken are updated."""

    def __init__(self, rows: int, dim: int, std: float, *, sparse: bool) -> None:
        super().__init__()
        self.sparse = sparse
        self.weight = nn.Parameter(torch.empty(rows, dim).normal_(std=std), requires_grad=not sparse)
        self.taken: tuple[Tensor, Tensor] | None = None

    def take(self, rows: Tensor) -> Tensor:
        """[n] -> [n, dim]. When sparse: once a step, distinct rows, and the same ones on every worker."""
        values = self.weight.index_select(0, rows)
        if self.sparse and self.training:
            self.taken = rows, values.requires_grad_()
        return values


class RowAdam:
    """Adam on the rows that a step took. Each row counts its own steps, as if it were its own tensor."""

    def __init__(self, table: Table, weight_decay: float, *, decoupled: bool) -> None:
        self.table, self.weight_decay, self.decoupled = table, weight_decay, decoupled
        self.state = {
            "exp_avg": torch.zeros_like(table.weight),
            "exp_avg_sq": torch.zeros_like(table.weight),
            "step": table.weight.new_zeros(len(table.weight), 1),
        }

    @torch.no_grad()
    def step(self, lr: float, group: Group) -> None:
        assert self.table.taken is not None, "a sparse table must be read through take() in every step"
        (rows, values), self.table.taken = self.table.taken, None
        grad = torch.zeros_like(values) if values.grad is None else values.grad
        if group.size > 1:
            group.sum_(grad).div_(group.size)  # DDP averages too
        if self.decoupled:
            values.mul_(1 - lr * self.weight_decay)
        else:
            grad.add_(values, alpha=self.weight_decay)
        mean, square, step = updated = [state.index_select(0, rows) for state in self.state.values()]
        mean.lerp_(grad, 1 - BETAS[0])
        square.mul_(BETAS[1]).addcmul_(grad, grad, value=1 - BETAS[1])
        step.add_(1)
        for state, new in zip(self.state.values(), updated, strict=True):
            state.index_copy_(0, rows, new)
        spread = square.div_(1 - BETAS[1] ** step).sqrt_().add_(EPS)
        values.addcdiv_(mean.mul_(-lr / (1 - BETAS[0] ** step)), spread)
        self.table.weight.index_copy_(0, rows, values)


class Optimizer:
    """All of a model's parameters. Tables learn at `train.table_rate` times the network's rate."""

    def __init__(self, model: nn.Module, config: TrainConfig, weight_decay: float) -> None:
        decoupled = config.optimizer == "adamw"
        tables = {f"{name}.weight": m for name, m in model.named_modules() if isinstance(m, Table)}
        self._table_rate = config.table_rate
        self._rows = {
            name: RowAdam(table, weight_decay, decoupled=decoupled)
            for name, table in tables.items()
            if table.sparse
        }
        self._dense = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._adam = torch.optim.Adam(
            [{"params": [p for n, p in self._dense.items() if (n in tables) == t]} for t in (False, True)],
            betas=BETAS,
            eps=EPS,
            weight_decay=weight_decay,
            decoupled_weight_decay=decoupled,
            fused=True,
        )

    def step(self, lr: float, group: Group) -> None:
        network, tables = self._adam.param_groups
        network["lr"], tables["lr"] = lr, lr * self._table_rate
        self._adam.step()
        self._adam.zero_grad()
        for rows in self._rows.values():
            rows.step(lr * self._table_rate, group)

    def state(self) -> dict[str, Tensor]:
        """The live moments and step counts, as `parameter/kind`."""
        states = {name: self._adam.state[p] for name, p in self._dense.items()}
        states |= {name: rows.state for name, rows in self._rows.items()}
        return {f"{name}/{kind}": tensor for name, state in states.items() for kind, tensor in state.items()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for key, tensor in state.items():
            name, kind = key.split("/")
            if name in self._rows:
                self._rows[name].state[kind].copy_(tensor)
            else:
                parameter = self._dense[name]
                self._adam.state[parameter][kind] = tensor.to(parameter.device, copy=True)


def learning_rate(config: TrainConfig, step: int, steps_per_epoch: int) -> float:
    """`linear`: a short warm-up, then down to `lr * lr_decay`. `step`: times `lr_decay` every 3 epochs."""
    if config.schedule == "step":
        return config.lr * config.lr_decay ** (step // steps_per_epoch // STEP_EPOCHS)
    steps = config.epochs * steps_per_epoch
    warm = min(1.0, (step + 1) / (WARM_UP * steps))
    return config.lr * warm * (1 - (1 - config.lr_decay) * step / max(1, steps - 1))
