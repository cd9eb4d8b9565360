"""The `data.*` settings of models for users."""

import math
import re
from dataclasses import dataclass

from gpan.core.config import setting
from gpan.core.errors import InputError
from gpan.events.cleaning.config import AUTO, CleaningConfig

ANY = "any"
_NUMBER = r"(-?\d+(?:\.\d+)?(?:e[+-]\d+)?)"


@dataclass(frozen=True)
class UserDataConfig(CleaningConfig):
    """Adds the rating scale, the threshold for "liked", and how users' events are split and thinned."""

    sparsity: float = setting(0.0, at_least=0, below=1)
    liked: str = AUTO
    scale: str = AUTO
    split: str = setting(AUTO, choices=(AUTO, "time", "user"))

    def __post_init__(self) -> None:
        super().__post_init__()
        self.rating("liked")
        self.stated_scale()

    def rating(self, key: str) -> float | None:
        """The value of `liked` or `cut` as a number, or None where it is left to the model."""
        text = getattr(self, key)
        if text.lower() == AUTO:
            return None
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise InputError(f"data.{key} must be a rating or {AUTO}, not {text!r}.")
        return number

    def liked_from(self, low: float, high: float) -> float:
        """The lowest liked rating, where the ratings run from `low` to `high`.

        Unless it is stated, it is 4 of 5, 8 of 10, or the top quarter of a scale such as -1 to 1.
        """
        if (stated := self.rating("liked")) is not None:
            return stated
        low, high = self.stated_scale() or (low, high)
        return high * 4 / 5 if 0 <= low < high * 4 / 5 else low + 0.75 * (high - low)

    def stated_scale(self) -> tuple[float, float] | None:
        """From `1..5`, `1-5`, `1,5` or a config file's list, which arrives as its text."""
        if self.scale.lower() in (AUTO, ANY):
            return None
        ends = re.fullmatch(rf"\[?{_NUMBER}\s*(?:\.\.|-|,|:|to)\s*{_NUMBER}\]?", self.scale)
        if not ends or float(ends[1]) >= float(ends[2]):
            raise InputError(f"data.scale must be LOW..HIGH as in 1..5, {AUTO} or {ANY}, not {self.scale!r}.")
        return float(ends[1]), float(ends[2])


@dataclass(frozen=True)
class RatingDataConfig(UserDataConfig):
    """Adds the lowest predicted rating that counts as liked."""

    cut: str = AUTO

    def __post_init__(self) -> None:
        super().__post_init__()
        self.rating("cut")
