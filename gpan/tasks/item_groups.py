"""Results by how often training had the target: a model can look good overall and never find a new item."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.metrics import ITEM_GROUPS, RARE_BELOW


def item_groups(counts: Tensor | None, items: NDArray[np.integer]) -> dict[str, NDArray[np.bool_]]:
    """For each of the ITEM_GROUPS that has some of the `items`, which those are.

    `counts` are the training events of each seen item. A number outside them is an unseen item's.
    """
    if counts is None:
        return {}
    unseen = (items < 0) | (items >= len(counts))
    rare = ~unseen & (counts.cpu().numpy().take(items, mode="clip") < RARE_BELOW - 0.5)
    groups = zip(ITEM_GROUPS, (unseen, rare, ~unseen & ~rare), strict=True)
    return {name: inside for name, inside in groups if inside.any()}
