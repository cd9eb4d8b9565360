"""How much of a log goes to items that have only just arrived."""

import math

import numpy as np
from numpy.typing import NDArray

from gpan.core.sorting import last_indices

MAX_SEASON = 3.0
PSEUDO_EVENTS = 5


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
