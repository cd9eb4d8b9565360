"""The session graphs of a whole batch, built from the prefixes alone.

A node is a distinct item of one prefix. Every click of the item carries the node's row, so all of them
get the same representation, and only its last click carries the node's column, so it counts once.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from gpan.sessions.batch import SessionBatch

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
        out = (transitions(batch) > 0) & ~batch.same
        relation = out.byte() * OUT + out.mT.byte() * IN
        return cls(((relation > 0) | batch.same) & node_columns(batch), relation.long())


def transitions(batch: SessionBatch) -> Tensor:
    """[bins, width, width]: how often a click of the row's item is followed by one of the column's."""
    same = batch.same.float()
    goes_on = batch.together.diagonal(1, 1, 2)[:, None, :]
    return torch.bmm(same[:, :, :-1] * goes_on, same[:, 1:, :])


def node_columns(batch: SessionBatch) -> Tensor:
    """[bins, 1, width]: whether the column is the one that stands for its node."""
    return ~batch.same.triu(1).any(2)[:, None, :]
