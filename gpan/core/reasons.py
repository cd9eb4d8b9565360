"""The reasons for a recommendation, each under a name that a customer could be shown."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from gpan.core.dataset import Queries

REPEAT = "repeat"
EARLIER = "seen before"
AFTER = "often after"
WITH = "often with"
BEHAVIOUR = "alike in behaviour"
CONTENT = "alike in content"
TRENDING = "in fashion"
POPULAR = "popular"
NEW = "new"

Explainer = Callable[
    [Queries, NDArray[np.int64], NDArray[np.int64]], tuple[NDArray[np.object_], NDArray[np.int64]]
]
"""Takes queries, and distinct pairs as their rows and items. Gives each pair's strongest reason, and the
query's item behind that or UNKNOWN."""
