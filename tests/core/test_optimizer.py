import pytest
import torch

from gpan.core.config import TrainConfig
from gpan.core.distributed_context import DistributedContext
from gpan.core.embedding import SparseEmbedding
from gpan.core.optimizer import RowAdam, learning_rate


@pytest.mark.parametrize("decoupled", [True, False])
def test_row_adam_equals_torch_adam_on_each_row_alone(decoupled):
    torch.manual_seed(0)
    table = SparseEmbedding(6, 3, 1.0, sparse=True)
    untouched = table.weight[5].clone()
    twins = [row.clone().requires_grad_() for row in table.weight]
    fast = RowAdam(table, 0.1, decoupled=decoupled)
    slow = torch.optim.Adam(twins, lr=0.05, weight_decay=0.1, decoupled_weight_decay=decoupled)
    for _ in range(20):
        rows, pull = torch.randperm(5)[:2], torch.randn(2, 3)
        (table.take(rows) - pull).square().sum().backward()
        (torch.stack([twins[row] for row in rows]) - pull).square().sum().backward()
        fast.step(0.05, DistributedContext())
        slow.step()
        slow.zero_grad()
    torch.testing.assert_close(table.weight.data, torch.stack(twins).data)
    assert torch.equal(table.weight[5], untouched)
    assert table.weight.grad is None


def test_the_rate_falls_by_lr_decay_under_each_schedule():
    linear = TrainConfig(lr=1.0, lr_decay=0.2, epochs=4)
    rates = [learning_rate(linear, step, 100) for step in range(400)]
    assert rates[0] < 0.1 < 0.95 < max(rates) <= 1
    assert rates[-1] == pytest.approx(0.2)
    stepped = TrainConfig(lr=1.0, lr_decay=0.1, schedule="step", epochs=9)
    assert [learning_rate(stepped, step, 10) for step in (0, 29, 30, 60)] == pytest.approx([1, 1, 0.1, 0.01])
