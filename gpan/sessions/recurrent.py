"""A GRU over every prefix of a batch, without padding."""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from gpan.sessions.batch import SessionBatch


def gru_states(gru: nn.GRU, clicks: Tensor, batch: SessionBatch) -> Tensor:
    """[clicks, dim] -> [clicks, dim]: the state after each click."""
    position = batch.lengths[batch.prefix] - 1 - batch.back
    batch_sizes = position.bincount()
    # torch wants all the first clicks, then all the second ones, and so on, longer prefixes first.
    rank = batch.lengths.argsort(descending=True, stable=True).argsort()
    place = (batch_sizes.cumsum(0) - batch_sizes)[position] + rank[batch.prefix]
    packed = PackedSequence(torch.empty_like(clicks).index_copy(0, place, clicks), batch_sizes.cpu())
    with torch.autocast(clicks.device.type, enabled=False):  # rounding would add up click by click
        output: PackedSequence = gru(packed)[0]
    return output.data.index_select(0, place)
