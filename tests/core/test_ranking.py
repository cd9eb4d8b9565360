import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpan.core.errors import TrainingError
from gpan.core.ranking import top_k


@given(st.integers(1, 4000), st.integers(1, 25), st.sampled_from([1, 3, 50, 10**6]), st.integers(0, 99))
def test_top_k_equals_a_stable_sort(items, k, levels, seed):
    generator = torch.Generator().manual_seed(seed)
    scores = torch.randint(-levels, levels, (5, items), generator=generator) / 7
    chance = torch.rand(5, items, generator=generator)
    scores = scores.where(chance > 0.1, -scores).where(chance < 0.9, -torch.inf)  # also gives -0.0
    values, order = scores.sort(dim=1, descending=True, stable=True)
    best, chosen = top_k(scores, k)
    assert torch.equal(chosen, order[:, :k])
    assert torch.equal(best, values[:, :k])
    best, chosen = top_k(scores[:1], k)  # a single row has a path of its own
    assert torch.equal(chosen, order[:1, :k])
    assert torch.equal(best, values[:1, :k])


@pytest.mark.parametrize(("items", "place"), [(10, 3), (5000, 100), (5000, 4999)])
@pytest.mark.parametrize("rows", [1, 2])
def test_a_nan_anywhere_is_an_error(items, place, rows):
    scores = torch.rand(rows, items)
    scores[-1, place] = -torch.nan
    with pytest.raises(TrainingError):
        top_k(scores, 5)


def test_scores_may_be_a_transposed_view():
    scores = torch.randn(5000, 8, generator=torch.Generator().manual_seed(0)).T
    assert top_k(scores, 20)[1].equal(scores.topk(20).indices)
