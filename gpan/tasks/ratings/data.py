"""Ratings as models see them."""

from dataclasses import dataclass

from torch import Tensor

from gpan.core.dataset import UNKNOWN, Split


@dataclass(frozen=True)
class Ratings(Split):
    """Rating examples, sorted by user and then item. Outside training, either may be UNKNOWN."""

    user: Tensor
    item: Tensor
    rating: Tensor
    liked: Tensor
    day: Tensor
    """Days since 1970 (UTC), or all 0 where the data has no times."""
    origin: Tensor | None = None
    """[ratings, 3], outside training: each one's place, user and item as the source numbers them."""
    position: Tensor | None = None
    """In training: each one's place in the order that the log is split in."""
    time: Tensor | None = None
    """In training, where the data has times: nanoseconds."""

    numbered = ("user", "item")

    def __len__(self) -> int:
        return len(self.rating)

    def has_unseen_item(self, trained_items: int) -> Tensor:
        """For each example, whether training lacks its item, though an item table may list it."""
        return (self.item == UNKNOWN) | (self.item >= trained_items)

    def time_order(self) -> Tensor:
        return super().time_order() if self.position is None else self.position
