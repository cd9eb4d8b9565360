"""The rating scale: its `data.*` settings, and the rule for typos such as 999 and codes for "not rated"."""

import math
import re
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from gpan.core.config import setting
from gpan.core.errors import InputError
from gpan.events.cleaning.config import AUTO, CleaningConfig
from gpan.events.events import Events, Finding, listed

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


Values = NDArray[np.float64]
Counts = NDArray[np.int64]

MAX_GRADES = 21
"""With more distinct values a scale is continuous, and its 0 or -1 is no code."""
MAX_DROPPED_SHARE = 0.25
"""The largest share of the ratings that is dropped unless the user sets data.scale."""


def stray_ratings(table: Events, config: UserDataConfig) -> Finding | None:
    """The cleaning rule for ratings outside the stated or inferred scale."""
    if config.scale.lower() == ANY or "rating" not in table.columns:
        return None
    ratings = table.columns["rating"]
    if config.rules > 3 and not config.stated_scale() and config.rating("liked") is None:
        _refuse_amounts(table.name, ratings)
    values, counts = np.unique(ratings, return_counts=True)
    low, high = config.stated_scale() or _infer_scale(table.name, values, counts)
    if not (strays := [f"{value:g}" for value in values[(values < low) | (values > high)]]):
        return None
    rows = (ratings < low) | (ratings > high)
    which = f"{listed(strays, len(strays))} on a scale of {low:g} to {high:g}"
    return Finding(rows, f"{which}; the first is {table.first_of(rows)} (data.scale=LOW..HIGH states it)")


def _refuse_amounts(name: str, ratings: Values) -> None:
    """Hours, plays and money thin out over a long tail. A scale, or two of them, has no such tail."""
    median = np.median(ratings)
    tail = ratings[ratings > 4 * median]
    is_long = median >= 0 and len(tail) > 0.02 * len(ratings) and len(np.unique(tail)) >= 10
    if is_long and 2 * np.median(tail) < np.quantile(tail, 0.99):
        raise InputError(
            f"{name}: the ratings look like amounts, such as hours or plays: half are at most {median:g}, "
            f"and the highest is {tail.max():g}. For lists from them, add --task topn --columns rating=none. "
            "If they are ratings, add --set data.scale=any, and the lowest like as data.liked."
        )


def _infer_scale(name: str, values: Values, counts: Counts) -> tuple[float, float]:
    """The lowest and highest real grade. Raises where a value may be a grade or a code for "not rated"."""

    def raise_ambiguous(low: float, high: float) -> NoReturn:
        low = min(low, 1) if values[0] <= 0 else low  # a scale starts there, even if nobody gave that grade
        ambiguous = (values < low) | (values > high)
        names = listed([f"{value:g}" for value in values[ambiguous]], int(ambiguous.sum()))
        raise InputError(
            f"{name}: {counts[ambiguous].sum():,} of {counts.sum():,} ratings are {names}. "
            f'If that means "not rated", add --set data.scale={low:g}..{high:g}; if it is a grade, '
            f"--set data.scale={values[0]:g}..{values[-1]:g}."
        )

    inside = _without_outliers(values, counts)
    grades, frequency = values[inside], counts[inside]
    if len(grades) <= MAX_GRADES:
        kept = _count_real_grades(grades, frequency)
        grades, frequency, negative = grades[:kept], frequency[:kept], int((grades < 0).sum())
        if 0 < negative <= 2 and len(grades) - negative > 2 and grades[-1] > -2 * grades[0]:
            if grades[negative] == 0 or len(grades) - negative < 5:  # as in -1 to 3, which may be a scale
                raise_ambiguous(grades[negative], grades[-1])
            grades, frequency = grades[negative:], frequency[negative:]
        # A lowest grade is no more common than the next. Counts, of plays say, fall from 0 on.
        stands_out = len(grades) > 2 and frequency[0] - frequency[1] > 3 * frequency[:2].sum() ** 0.5
        if grades[0] == 0 and stands_out and frequency[1] <= frequency[2:].max():
            raise_ambiguous(grades[1], grades[-1])
    if frequency.sum() < (1 - MAX_DROPPED_SHARE) * counts.sum():
        raise_ambiguous(grades[0], grades[-1])
    return grades[0], grades[-1]


def _count_real_grades(grades: Values, counts: Counts) -> int:
    """How many grades the scale has. Above it stand a few ratings, after a gap or a sheer drop in numbers."""
    for kept in range(4, len(grades)):
        above, steps = counts[kept:].sum(), np.diff(grades[: kept + 1])
        if 100 * above <= (counts.sum() if steps[-1] > steps[:-1].max() else counts[kept - 1]):
            return kept
    return len(grades)


def _without_outliers(values: Values, counts: Counts) -> slice:
    """The slice of `values` on the scale, which ends at a gap wider than the scale itself."""
    share_up_to, gap = counts.cumsum() / counts.sum(), np.diff(values)

    def trimmed(first: int, last: int, depth: int) -> tuple[int, int]:
        if first == last or not depth:
            return first, last
        at = first + int(gap[first:last].argmax())
        # One value alone is a code, however common: a scale has several.
        is_low = at + 1 == last or (at > first and share_up_to[at] >= 0.5)
        low, high = trimmed(first, at, depth - 1) if is_low else trimmed(at + 1, last, depth - 1)
        # Two or three grades may be the end of a scale whose middle nobody uses, unless the gap is far wider.
        widest = (values[high] - values[low]) * (1 if high - low > 2 else 20)
        return (low, high) if 0 < widest < gap[at] else (first, last)

    first, last = trimmed(0, len(values) - 1, MAX_GRADES)
    return slice(first, last + 1)
