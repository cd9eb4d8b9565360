"""An array with a row for each item, of which some rows can change without a copy of the others."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gpan.core.sorting import union
from gpan.ranking.events import Integers

MAX_COPIED_ROWS = 20_000
"""A shorter table is simply copied, and is then quicker to read."""
MAX_PATCHED_SHARE = 0.25


@dataclass(frozen=True)
class Patched:
    """A shared `base`, and the rows that have changed since. The last row stands for all items past it."""

    base: NDArray[Any]
    changed: Integers = field(default_factory=lambda: np.zeros(0, np.int64))
    """Ascending."""
    rows: NDArray[Any] | None = None
    """Those of the `changed` items."""
    scale: NDArray[Any] | None = None
    """[columns]: what the rows of `base` are multiplied by."""

    def __getitem__(self, items: Integers) -> NDArray[Any]:
        found = self.base.take(items, 0, mode="clip")
        if self.scale is not None:
            found *= self.scale
        if self.rows is not None:
            at = self.changed.searchsorted(items)
            is_changed = self.changed.take(at, mode="clip") == items
            found[is_changed] = self.rows[at[is_changed]]
        return found

    @property
    def parts(self) -> tuple[NDArray[Any], Integers, NDArray[Any]]:
        """A table without a scale, as the kernels take it."""
        return self.base, self.changed, self.base[:0] if self.rows is None else self.rows

    def whole(self, size: int) -> NDArray[Any]:
        """The first so many rows. The array may be its own: do not change it."""
        is_base = self.rows is None and self.scale is None and size == len(self.base)
        return self.base if is_base else self[np.arange(size)]

    def with_rows(self, items: Integers, rows: NDArray[Any], scale: NDArray[Any] | None = None) -> Self:
        """With these `rows` for the ascending `items`, and all others multiplied by `scale`."""
        changed = union(self.changed, items)
        is_copied = len(self.base) <= max(MAX_COPIED_ROWS, len(changed) / MAX_PATCHED_SHARE)
        if is_copied:
            changed = np.arange(max(len(self.base), changed.max(initial=0) + 2))
        found = self[changed]
        if scale is not None:
            found *= scale
        found[items if is_copied else changed.searchsorted(items)] = rows
        if is_copied:
            return type(self)(found)
        if self.scale is not None:
            scale = self.scale if scale is None else self.scale * scale
        return type(self)(self.base, changed, found if len(changed) else None, scale)
