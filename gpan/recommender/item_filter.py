"""Lists of allowed and excluded items, looked up once so that many calls can use them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import repeat
from typing import TYPE_CHECKING, Self, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.dataset import Vocabulary
from gpan.core.scores import Ranked, Scores, Shortlist
from gpan.recommender.answer import Unknown

if TYPE_CHECKING:
    from gpan.ranking.scoring import RankedScores

PREPARED_SHORTLISTS = 4
"""`recommend` and `similar` each have their own."""


class ItemFilter:
    """Leaves out what `exclude` names and, if there is an `allow`, whatever that does not name."""

    def __init__(self, items: Vocabulary, allow: Sequence[str] | None, exclude: Sequence[str] | None) -> None:
        self.unknown: Unknown = {}
        self.note = ""
        """A warning, if a list or a value matches no item."""
        self._size = len(items)
        self._allows_rest = allow is None
        self._catalogue = np.full(len(items), not self._allows_rest)
        self._others: dict[str, bool] = {}
        self._latest = np.zeros(0, object), np.zeros(0, bool)
        self._prepared: dict[int, tuple[Shortlist, Shortlist, Tensor]] = {}
        for name, ids in (("allow", allow), ("exclude", exclude)):
            if ids is not None:
                numbers, others = items.extend(ids)
                self._catalogue[numbers[numbers < len(items)]] = name == "exclude"
                self._others |= dict.fromkeys(others, name == "exclude")
                if len(others):
                    self.unknown[name] = others.tolist()
                if len(others) and numbers.min() >= len(items):
                    self.note = (
                        f"{name}: none of its ids is an item of the model. It has {others[0][:60]!r}, and "
                        f"the model has {items.ids[0][:60]!r}."
                    )

    @classmethod
    def of_flags(cls, items: Vocabulary, allowed: NDArray[np.bool_], *, allows_unknown: bool) -> Self:
        """Allows just the flagged items. `allows_unknown` is for those past the last flag."""
        found = cls(items, None if allows_unknown else (), None)
        found._catalogue = ~allowed
        return found

    def kept(self, items: NDArray[np.int64]) -> NDArray[np.int64]:
        """Those of some items of the catalogue that it allows."""
        return items.compress(~self._catalogue[items])

    def excluded(self, unknown: NDArray[np.object_]) -> Tensor:
        """A flag for each item of the catalogue, and then for each of the `unknown` ids."""
        if len(self._catalogue) > self._size:
            return torch.from_numpy(self._catalogue)
        ids, flags = self._latest  # a model with live events asks for the same ids again and again
        if ids is not unknown:
            others = map(self._others.get, unknown, repeat(not self._allows_rest))
            flags = np.fromiter(others, bool, len(unknown))
            self._latest = unknown, flags
        return torch.from_numpy(np.append(self._catalogue, flags) if len(flags) else self._catalogue)

    def apply(self, scores: Ranked, unknown: NDArray[np.object_]) -> Ranked:
        """`scores` without the excluded items, which are overwritten.

        A clamp to a prepared row of ceilings is vectorised, and many times as fast as filling by a mask.
        """
        if not isinstance(scores, Scores):
            return cast("RankedScores", scores).without(self.excluded(unknown).numpy())
        shortlist, ceilings = self._prepare(scores.shortlist)
        extra = scores.extra and scores.extra[~self.excluded(unknown)[scores.extra.item]]
        return Scores(scores.dense.clamp_(max=ceilings), shortlist, extra)

    def _prepare(self, shortlist: Shortlist) -> tuple[Shortlist, Tensor]:
        """`shortlist` with a filtered tail, and the highest score that each of its columns may have."""
        if id(shortlist) not in self._prepared:
            excluded = torch.from_numpy(self._catalogue)
            kept = ~excluded[shortlist.rest]
            filtered = replace(
                shortlist, rest=shortlist.rest[kept], rest_popularity=shortlist.rest_popularity[kept]
            )
            if len(self._prepared) >= PREPARED_SHORTLISTS:
                self._prepared.clear()
            self._prepared[id(shortlist)] = (
                shortlist,
                filtered,
                torch.where(excluded[shortlist.items], -torch.inf, torch.inf),
            )
        return self._prepared[id(shortlist)][1:]
