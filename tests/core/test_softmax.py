import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from gpan.training import softmax
from gpan.training.sampling import PopularitySampler, UniformSampler
from gpan.training.softmax import SoftmaxLayout, softmax_loss


@pytest.mark.parametrize("rows_a_chunk", [1, 3, 100])
def test_the_loss_in_chunks_equals_plain_cross_entropy(monkeypatch, rows_a_chunk):
    monkeypatch.setattr(softmax, "MIN_ROWS", rows_a_chunk)
    monkeypatch.setattr(softmax, "CPU_LOGITS", 1)
    torch.manual_seed(0)
    inputs = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(7, 5), (20, 5), (7, 3)]
    ]
    queries, shared, own = inputs
    layout = SoftmaxLayout(
        torch.randint(2, (7,)), torch.randint(-20, 20, (7, 3)).clamp(min=-1), torch.rand(20)
    )
    own = own + torch.tensor([0, 0, -torch.inf])
    logits = queries @ shared.T + layout.log_weights
    left_out = (layout.duplicates[:, :, None] == torch.arange(20)).any(1)
    slow = F.cross_entropy(
        torch.cat([own, logits.masked_fill(left_out, -torch.inf)], 1), layout.targets, reduction="sum"
    )
    fast = softmax_loss(queries, shared, own, layout)
    torch.testing.assert_close(fast, slow)
    torch.testing.assert_close(
        torch.autograd.grad(fast / 3, inputs, retain_graph=True), torch.autograd.grad(slow / 3, inputs)
    )


@given(st.sets(st.integers(0, 29), min_size=1), st.integers(1, 40), st.integers(0, 99))
def test_a_uniform_sample_is_the_batch_items_then_distinct_others(own, draws, seed):
    sample = UniformSampler(30, draws)(np.array(sorted(own)), np.random.default_rng(seed))
    items = sample.items.tolist()
    assert items[: len(own)] == sorted(own)
    assert len(set(items)) == len(items) == min(30, draws + len(own))
    assert set(items) <= set(range(30))
    assert not sample.log_weights[: len(own)].any()
    assert np.exp(sample.log_weights).sum() == pytest.approx(30)


@given(st.lists(st.integers(0, 10**6), min_size=1, max_size=40), st.integers(1, 50), st.floats(0, 1))
def test_popularity_spends_every_draw_and_expects_no_item_twice(counts, draws, power):
    sampler = PopularitySampler(np.array(counts), draws, power)
    assert sampler.expected.sum() == pytest.approx(min(draws, len(counts)))
    assert sampler.expected.max() <= 1
    assert (np.diff(sampler.expected[np.argsort(counts)]) >= 0).all()
    if draws >= len(counts):
        assert sampler(np.arange(1), np.random.default_rng(0)).items.tolist() == list(range(len(counts)))


@pytest.mark.parametrize(
    "sampler", [UniformSampler(50, 20), PopularitySampler(np.arange(1, 51) ** 2, 20, 0.3)]
)
def test_every_item_counts_once_on_average(sampler):
    rng, counted = np.random.default_rng(0), np.zeros(50)
    for _ in range(6000):
        sample = sampler(np.array([3, 4, 49]), rng)
        counted[sample.items] += np.exp(sample.log_weights)
    np.testing.assert_allclose(counted / 6000, 1, atol=0.15)
