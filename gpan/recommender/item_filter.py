"""Lists of allowed and excluded items, looked up once so that many calls can use them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpan.core.dataset import Vocabulary
from gpan.core.ids import as_ids


class ItemFilter:
    """Leaves out what `exclude` names and, if there is an `allow`, whatever that does not name."""

    def __init__(self, items: Vocabulary, allow: Iterable[Any] | None, exclude: Iterable[Any] | None) -> None:
        self._allows_rest = allow is None
        self._catalogue = np.full(len(items), not self._allows_rest)
        self._others: dict[str, bool] = {}
        for name, ids in (("allow", allow), ("exclude", exclude)):
            if ids is not None:
                numbers, others = items.extend(as_ids(ids, name))
                self._catalogue[numbers[numbers < len(items)]] = name == "exclude"
                self._others |= dict.fromkeys(others, name == "exclude")

    def excluded(self, unknown: NDArray[np.object_]) -> NDArray[np.bool_]:
        """A flag for each item of the catalogue, and then for each of the `unknown` ids."""
        flags = [self._others.get(item, not self._allows_rest) for item in unknown]
        return np.concatenate([self._catalogue, np.array(flags, dtype=bool)])
