import torch

from gpan.core.dataset import Vocabulary
from gpan.models.sequence.gpan import GPAN
from gpan.training.trainer import build_model
from gpan.training.warm_start import warm_start
from tests.toys import small


def test_rows_follow_their_ids_and_what_is_new_stays_fresh():
    earlier = build_model(GPAN, small(seed=1), {"items": 3})
    model, fresh = (build_model(GPAN, small(model__layers=2), {"items": 3}) for _ in range(2))
    warm_start(model, {"items": Vocabulary("cxa")}, earlier, {"items": Vocabulary("abc")})
    rows = [earlier.items.weight[2], fresh.items.weight[1], earlier.items.weight[0]]
    assert torch.equal(model.items.weight, torch.stack(rows))
    assert torch.equal(model.blocks[0].qkv.weight, earlier.blocks[0].qkv.weight)
    assert torch.equal(model.blocks[1].qkv.weight, fresh.blocks[1].qkv.weight)
