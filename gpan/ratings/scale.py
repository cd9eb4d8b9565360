"""Ratings that are not on the scale: slips such as 999, and codes for "not rated"."""

from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from gpan.core.errors import InputError
from gpan.core.event_table import EventTable, Finding, listed
from gpan.ratings.config import ANY, RatingDataConfig

Values = NDArray[np.float64]
Counts = NDArray[np.int64]

MOST_GRADES = 21
"""With more distinct values a scale is continuous, and its 0 or -1 is no code."""
MOST_DROPPED = 0.25
"""A larger share is dropped only on the user's word."""


def stray_ratings(table: EventTable, config: RatingDataConfig) -> Finding | None:
    if config.scale.lower() == ANY:
        return None
    ratings = table.columns["rating"]
    values, counts = np.unique(ratings, return_counts=True)
    low, high = config.stated_scale() or _usual_scale(table.name, values, counts)
    if not (strays := [f"{value:g}" for value in values[(values < low) | (values > high)]]):
        return None
    rows = (ratings < low) | (ratings > high)
    which = f"{listed(strays, len(strays))} on a scale of {low:g} to {high:g}"
    return Finding(rows, f"{which}; the first is {table.first_of(rows)} (data.scale=LOW..HIGH states it)")


def _usual_scale(name: str, values: Values, counts: Counts) -> tuple[float, float]:
    def ask(low: float, high: float) -> NoReturn:
        low = min(low, 1) if values[0] <= 0 else low  # a scale starts there, even if nobody gave that grade
        doubtful = (values < low) | (values > high)
        names = listed([f"{value:g}" for value in values[doubtful]], int(doubtful.sum()))
        raise InputError(
            f"{name}: {counts[doubtful].sum():,} of {counts.sum():,} ratings are {names}. "
            f'If that means "not rated", add --set data.scale={low:g}..{high:g}; if it is a grade, '
            f"--set data.scale={values[0]:g}..{values[-1]:g}."
        )

    inside = _without_far_values(values, counts)
    grades, often = values[inside], counts[inside]
    if len(grades) <= MOST_GRADES:
        kept = _without_slips(grades, often)
        grades, often, negative = grades[:kept], often[:kept], int((grades < 0).sum())
        if 0 < negative <= 2 and len(grades) - negative > 2 and grades[-1] > -2 * grades[0]:
            if grades[negative] == 0 or len(grades) - negative < 5:  # as in -1 to 3, which may be a scale
                ask(grades[negative], grades[-1])
            grades, often = grades[negative:], often[negative:]
        # A lowest grade is no more common than the next. Counts, of plays say, fall from 0 on.
        stands_out = len(grades) > 2 and often[0] - often[1] > 3 * often[:2].sum() ** 0.5
        if grades[0] == 0 and stands_out and often[1] <= often[2:].max():
            ask(grades[1], grades[-1])
    if often.sum() < (1 - MOST_DROPPED) * counts.sum():
        ask(grades[0], grades[-1])
    return grades[0], grades[-1]


def _without_slips(grades: Values, counts: Counts) -> int:
    """How many grades the scale has. Above it stand a few ratings, after a gap or a sheer drop in numbers."""
    for kept in range(4, len(grades)):
        above, steps = counts[kept:].sum(), np.diff(grades[: kept + 1])
        if 100 * above <= (counts.sum() if steps[-1] > steps[:-1].max() else counts[kept - 1]):
            return kept
    return len(grades)


def _without_far_values(values: Values, counts: Counts) -> slice:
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
