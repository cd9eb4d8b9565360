"""The session graphs of a whole batch, built from the prefixes alone.

A node is a distinct item of one prefix. Every click of the item carries the node's row, so all of them
get the same representation, and only its last click carries the node's column, so it counts once.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from gpan.tasks.sessions.batch import SessionBatch

SELF, OUT, IN, BOTH = RELATIONS = range(4)


@dataclass(frozen=True)
class SessionGraphs:
    """The adjacency and the edge types of a batch's session graphs."""

    linked: Tensor
    """[bins, width, width]: whether the column's node is the row's neighbour, or the row's node itself."""
    relation: Tensor
    """[bins, width, width]: SELF, OUT, IN or BOTH, from the row's node, wherever `linked` holds."""

    @classmethod
    def of(cls, batch: SessionBatch) -> Self:
        same = batch.same
        out = (transitions(batch) > 0).masked_fill_(same, False)
        relation = out.long().add_(out.mT, alpha=IN)  # OUT is 1, and BOTH is their sum
        return cls((out | out.mT | same) & batch.is_node, relation)


def transitions(batch: SessionBatch) -> Tensor:
    """[bins, width, width]: how often a click of the row's item is followed by one of the column's."""
    same = batch.same.float()
    goes_on = batch.together.diagonal(1, 1, 2)[:, None, :]
    return torch.bmm(same[:, :, :-1] * goes_on, same[:, 1:, :])
