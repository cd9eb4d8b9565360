import pytest
import torch

from gpan.training.layers import Dropout


@pytest.mark.parametrize("share", [0.01, 0.2, 0.9])
def test_every_column_loses_its_share_and_keeps_its_mean(share):
    torch.manual_seed(0)
    ones = torch.ones(200_001, 5)
    kept = Dropout(share)(ones)
    assert (kept == 0).double().mean(0).tolist() == pytest.approx([share] * 5, abs=0.003)
    assert kept.unique().tolist() == pytest.approx([0, 1 / (1 - share)], rel=1e-3)
    assert torch.equal(Dropout(share).eval()(ones), ones)
