import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from gpan.core import softmax
from gpan.core.sampling import Candidates
from gpan.core.softmax import Bonus, softmax_loss


@pytest.mark.parametrize("rows_per_chunk", [1, 3, 100])
def test_the_loss_in_chunks_equals_plain_cross_entropy(monkeypatch, rows_per_chunk):
    monkeypatch.setattr(softmax, "chunk_rows", lambda *sizes: rows_per_chunk)
    torch.manual_seed(0)
    inputs = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(7, 5), (20, 5), (4,)]
    ]
    queries, items, value = inputs
    targets, row, column = torch.randint(8, (7,)), torch.tensor([0, 2, 3, 6]), torch.tensor([0, 5, 5, 7])
    fast = softmax_loss(
        queries,
        items,
        targets,
        Bonus(row, column, value),
        Candidates(torch.arange(20), torch.arange(8), 1.5 * (torch.arange(20) >= 8)),
    )
    logits = (queries @ items.T).index_put((row, column), value, accumulate=True) + 1.5 * (
        torch.arange(20) >= 8
    )
    slow = F.cross_entropy(logits, targets, reduction="sum")
    torch.testing.assert_close(fast, slow)
    torch.testing.assert_close(torch.autograd.grad(fast / 3, inputs), torch.autograd.grad(slow / 3, inputs))


@given(st.lists(st.integers(0, 29), min_size=1), st.integers(1, 40), st.integers(0, 99), st.booleans())
def test_candidates_are_the_batch_items_then_distinct_others(own, negatives, seed, as_on_a_gpu):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "is_cpu", not as_on_a_gpu, raising=False)
        sample = Candidates.draw(torch.tensor(own), 30, negatives, np.random.default_rng(seed))
    items, exact = sample.items.tolist(), len(set(own))
    assert items[:exact] == sorted(set(own))
    assert len(set(items)) == len(items) == min(30, negatives + (len(own) if as_on_a_gpu else exact))
    assert set(items) <= set(range(30))
    assert sample.items[sample.column(torch.tensor(own))].tolist() == own
    assert not sample.log_weights[:exact].any()
    assert sample.log_weights.exp().sum().item() == pytest.approx(30)


def test_every_item_counts_once_on_average():
    rng, counted = np.random.default_rng(0), torch.zeros(50)
    for _ in range(2000):
        sample = Candidates.draw(torch.tensor([3, 4, 49]), 50, 20, rng)
        counted[sample.items] += sample.log_weights.exp()
    torch.testing.assert_close(counted / 2000, torch.ones(50), rtol=0, atol=0.12)
