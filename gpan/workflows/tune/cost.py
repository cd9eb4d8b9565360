"""What a config costs to train, beside another one.

It is estimated and not timed, so that a search makes the same choices on a busy machine as on an idle one.
"""

import math
from collections.abc import Mapping

from gpan.core.config import Value

EXPONENTS = {
    "train.epochs": 1.0,
    "train.passes": 1.0,
    "model.dim": 0.5,
    "model.layers": 0.4,
    "train.negatives": 0.3,
    "model.window": 0.5,
}
"""Training time grows about as these powers of the keys."""


def relative_cost(params: Mapping[str, Value], start: Mapping[str, Value]) -> float:
    """The time that `params` take, where the `start` takes 1. A key that is 0 on a side does not count."""
    return math.prod(
        (float(params[key]) / float(start[key])) ** exponent
        for key, exponent in EXPONENTS.items()
        if all(isinstance(side.get(key), int | float) and float(side[key]) > 0 for side in (params, start))
    )
