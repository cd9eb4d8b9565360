import pytest
import torch

import gpan.core.ranking as item_matrix


@pytest.mark.parametrize("onednn", sorted({False, item_matrix.HAS_ONEDNN}))
@pytest.mark.parametrize(("items", "dim"), [(1, 1), (7000, 48), (77, 5)])
def test_every_chunk_gets_the_plain_product(monkeypatch, onednn, items, dim):
    monkeypatch.setattr(item_matrix, "HAS_ONEDNN", onednn)
    generator = torch.Generator().manual_seed(0)
    vectors = torch.randn(items, dim, generator=generator)
    matrix = item_matrix.ItemMatrix(vectors)
    for rows in (3, 100, 1):
        queries = torch.randn(dim, rows, generator=generator).T
        found = matrix.multiply(queries, torch.empty(rows, items))
        torch.testing.assert_close(found, (queries.double() @ vectors.double().T).float(), atol=1e-4, rtol=0)


def test_equal_items_tie():
    vectors = torch.randn(1, 48, generator=torch.Generator().manual_seed(0)).repeat(6147, 1)
    queries = vectors[:97] * torch.arange(97)[:, None]
    scores = item_matrix.ItemMatrix(vectors).multiply(queries, torch.empty(97, len(vectors)))
    assert (scores == scores[:, :1]).all()
