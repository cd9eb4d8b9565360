"""How much of a log goes to items that have only just arrived."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gpan.core.dataset import ItemFeatures
from gpan.core.sorting import last_indices

MAX_SEASON = 3.0
PSEUDO_EVENTS = 5
MIN_ARRIVALS = 0.02
"""As a share of the known items: the fewest new ones among which their part of the lists is divided."""


def new_item_offsets(arrivals: Sequence[float], known: int, features: ItemFeatures) -> NDArray[np.float32]:
    """[catalogue + 1]: what is added to the scores of the items past the `known` ones.

    New items share the part of the lists that the fit found for them: more of them get less each, but one
    alone does not get it all. `arrivals` has, from the fit: how much more a known item scored when it was
    treated as new, the number of new items, those of them that then had an event, and the season.
    """
    if_established, pool, arrived, season = arrivals
    fewest = max(arrived, MIN_ARRIVALS * known)
    shared = season + math.log(max(pool, fewest) / max(len(features) - known, fewest))
    # An item added since training has had no chance yet, so it starts no lower than a known one like it.
    added = max(shared, if_established - math.log(max(1, features.added / fewest)))
    offsets = np.zeros(len(features) + 1, np.float32)
    offsets[known:-1] = shared
    offsets[len(features) - features.added : -1] = added
    return offsets


def season_offset(items: NDArray[np.integer], span: int) -> float:
    """The logarithm of how much more of the log usually goes to new items than in its last `span` events.

    `items` are the events', oldest first. Usual is the mean over equal spans of the log's later half. New
    items come in seasons, and a fit on a quiet one would leave them no room until the next retraining.
    """
    if not (spans := span and round(len(items) / 2 / span)):
        return 0.0
    latest_first = items[::-1]
    arrived = last_indices(latest_first, int(items.max()) + 1) // span
    by_span = latest_first[: spans * span].reshape(spans, span)
    counts = np.array([(arrived[own] == number).sum() for number, own in enumerate(by_span)]) + PSEUDO_EVENTS
    return math.log(min(MAX_SEASON, max(1, counts.mean() / counts[0])))
