"""Count statistics of each item: its trend, and the items clicked around it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from gpan.core.dataset import Queries, Tensors

TREND_SPAN, PAIR_SPAN = 0.1, 0.25
"""The share of the log over which a click's weight falls by a factor of e."""


@dataclass(frozen=True)
class ClickStatistics(Tensors):
    """Each item's trend, and its most co-clicked items in CSR layout."""

    trend: Tensor
    """[items]: the logarithm of how much more an item is clicked lately than over the whole log."""
    first: Tensor
    """[items + 1]: item i's pairs are `first[i]:first[i + 1]`."""
    partner: Tensor
    """[pairs]"""
    shares: Tensor
    """[pairs, 2]: the partner's share of the clicks near the item, lately, and of the clicks after it."""

    @classmethod
    def of(cls, sessions: Queries, items: int) -> Self:
        """`sessions` are whole, and oldest first."""
        session, item, _ = sessions.host_entries()
        age, clicks = np.linspace(1, 0, len(item)), np.bincount(item, minlength=items)
        recency = np.exp(-age / TREND_SPAN)
        trend = (np.bincount(item, recency, items) + 0.5) / (clicks * recency.mean() + 0.5)

        from gpan.sessions.co_clicks import co_clicks  # loading a model does not need SciPy

        blocks = co_clicks(session, item, np.exp(-age / PAIR_SPAN), items)
        return cls(
            torch.from_numpy(np.log(trend)).float(),
            torch.from_numpy(np.concatenate([[0], *(np.diff(b.indptr) for b in blocks)]).cumsum()),
            torch.from_numpy(np.concatenate([b.indices for b in blocks])).int(),
            torch.cat([torch.view_as_real(torch.from_numpy(b.data)).half() for b in blocks]),
        )
