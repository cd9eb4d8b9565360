"""Ratings that are not on the scale: slips such as 999, and codes for "not rated"."""

import numpy as np
from numpy.typing import NDArray

from gpan.cleaning.events import EventTable, Finding, listed
from gpan.core.errors import InputError
from gpan.ratings.config import ANY, RatingDataConfig

MOST_GRADES = 21
"""With more distinct values a scale is continuous, and its 0 or -1 is no code."""


def stray_ratings(table: EventTable, config: RatingDataConfig) -> Finding | None:
    if config.scale.lower() == ANY:
        return None
    ratings = table.rows["rating"].to_numpy()
    values, counts = np.unique(ratings, return_counts=True)
    low, high = config.stated_scale() or _usual_scale(table.name, values, counts)
    inside = (values >= low) & (values <= high)
    if inside.sum() == 1:
        within = "" if inside.all() else f" from {low:g} to {high:g}"
        raise InputError(
            f"{table.name}: every rating{within} is {values[inside][0]:g}, so there is nothing to predict. "
            "Check the rating column (--columns rating=NAME), or train gpan, which reads the rows as clicks."
        )
    if inside.all():
        return None
    rows, strays = (ratings < low) | (ratings > high), [f"{value:g}" for value in values[~inside]]
    which = f"{listed(strays, len(strays))} on a scale of {low:g} to {high:g}"
    return Finding(rows, f"{which}; the first is {table.first_of(rows)} (data.scale=LOW..HIGH states it)")


def _usual_scale(name: str, values: NDArray[np.float64], counts: NDArray[np.int64]) -> tuple[float, float]:
    inside = _without_far_values(values, counts)
    values, counts = values[inside], counts[inside]
    if len(values) > MOST_GRADES:
        return values[0], values[-1]
    if len(values) > 3 and values[0] < 0 <= values[1] and values[-1] > -2 * values[0]:  # -1 beside 1 to 5
        values, counts = values[1:], counts[1:]
    # A lowest grade is about as common as the next. Counts, of plays say, fall from 0 on.
    if (
        len(values) > 2
        and values[0] == 0
        and 2 * counts[1] + 10 < counts[0]
        and counts[1] <= counts[2:].max()
    ):
        low, high = min(1, values[1]), values[-1]
        raise InputError(
            f"{name}: {counts[0]:,} of {counts.sum():,} ratings are 0, and only {counts[1]:,} are "
            f'{values[1]:g}. If 0 means "not rated", add --set data.scale={low:g}..{high:g}; if it is the '
            f"lowest grade, --set data.scale=0..{high:g}."
        )
    return values[0], values[-1]


def _without_far_values(values: NDArray[np.float64], counts: NDArray[np.int64]) -> slice:
    """The scale ends at a gap that is wider than the scale itself, which is on the side of most ratings."""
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

    first, last = trimmed(0, len(values) - 1, MOST_GRADES)
    return slice(first, last + 1)
