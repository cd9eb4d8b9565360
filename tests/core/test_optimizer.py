import pytest
import torch

from gpan.core.config import TrainConfig
from gpan.core.distributed_context import SINGLE_PROCESS, DistributedContext
from gpan.training.layers import SparseEmbedding
from gpan.training.optimizer import RMS_DECAY, Optimizer, RowAdam, RowRMSprop, learning_rate, update_eps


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


def test_row_rmsprop_equals_a_loop_over_the_rows_taken():
    torch.manual_seed(0)
    table = SparseEmbedding(6, 3, 1.0, sparse=True).train()
    rows, slow, past = RowRMSprop(table, 0.1, decoupled=True), table.weight.clone(), [[] for _ in range(6)]
    for taken in ([0, 2], [2, 3, 5], [0, 2]):
        grad = torch.randn(len(taken), 3)
        table.take(torch.tensor(taken)).backward(grad)
        rows.step(0.05, SINGLE_PROCESS)
        for row, own in zip(taken, grad, strict=True):
            past[row].insert(0, own.square().mean())
            weights = RMS_DECAY ** torch.arange(len(past[row]))
            slow[row] = (
                slow[row] * (1 - 0.05 * 0.1)
                - 0.05 * own / (weights @ torch.stack(past[row]) / weights.sum()).sqrt()
            )
    torch.testing.assert_close(table.weight, slow)


def test_fine_tuning_moves_a_row_as_far_in_a_huge_batch_as_in_a_large_one():
    moved = []
    for batch in (10**4, 10**7):
        holder = torch.nn.ParameterList([torch.zeros(1)])
        optimizer = Optimizer(holder, TrainConfig(), 0.0, update_eps(batch))
        (holder[0].sum() / batch).backward()
        optimizer.step(1.0, DistributedContext())
        moved.append(-holder[0].item())
    assert 0.5 < moved[0] == pytest.approx(moved[1]) and moved[0] < 0.9
