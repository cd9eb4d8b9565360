"""Times that are written as a date and a clock, in ISO's spelling or a spreadsheet's."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, datetime, time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser
from numpy.typing import NDArray

from gpan.core.errors import InputError
from gpan.ingest.parsed import Facts
from gpan.ingest.table import BadCell, Column, Flags, encode, matches

SECOND, DAY = 10**9, 86_400 * 10**9
_STAMP = (
    r"(?is)^(?P<day>.*?)(?:(?:[\sT,:_]+|\s+at\s+)(?P<hour>\d{1,2}):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?\s*(?P<half>[ap])?(?:\.?m\.?)?\s*"
    r"(?P<zone>(?:Z|UTC|GMT)?\s*(?:(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?(?: UTC)?))?$"
)
_DEFAULTS = datetime(2001, 1, 1), datetime(2003, 3, 3)
_DIGITS = re.compile(r"(\d{1,4})([-/. ]) ?(\d{1,2})[-/.,]? ?(?<!\d)(\d{1,4})\.?")


@dataclass(frozen=True)
class Times:
    values: NDArray[np.int64]
    """Nanoseconds since 1970 in UTC."""
    unusable: Flags
    notes: list[list[str]]
    """For `Facts`: how the `times` were read, and each `short day`, whose order all files must settle."""
    doubts: dict[str, int] = field(default_factory=dict)
    """The first row of each kind that may need a question."""


def parse_dates(text: Column, dates: str | None) -> Times:
    """Text as times. Days are few, so each is parsed by itself; the clock is read for all rows at once."""
    parts = pc.extract_regex(text, _STAMP)

    def part(name: str) -> Column:
        return pc.struct_field(parts, name)

    def number(name: str) -> NDArray[np.int64]:
        return np.asarray(pc.utf8_lpad(part(name), 1, "0").cast(pa.int64()))

    codes, distinct = encode(part("day"))
    texts = distinct.to_pylist()
    short = [day for day in texts if (found := _DIGITS.fullmatch(day)) and len(found[1]) < 3]
    order = dates if dates and "-first" in dates else _order(short)[0]
    days = np.array([_day(day, order) for day in texts], float)[codes]
    hour, minute, second = number("hour"), number("minute"), number("second")
    half = matches(part("half"), ".")
    bad_clock = (hour > np.where(half, 12, 23)) | (minute > 59) | (second > 60) | (number("hours") > 14)
    bad = np.isnan(days) | bad_clock
    hour = np.where(half, hour % 12 + 12 * matches(part("half"), "[pP]"), hour)
    if (offset := number("hours") * 60 + number("minutes"))[~bad].any():
        if (zoneless := matches(part("hour"), ".") & ~matches(part("zone"), r"\S") & ~bad).any():
            raise BadCell(zoneless, "has no zone, while other times have one. Give all of them a zone.")
        minute = minute - np.where(matches(part("sign"), "-"), -offset, offset)
    fraction = pc.utf8_rpad(pc.utf8_slice_codeunits(part("fraction"), 0, 9), 9, "0").cast(pa.int64())
    clock = ((hour * 60 + minute) * 60 + second) * SECOND + np.asarray(fraction)
    values = np.nan_to_num(days).astype(np.int64) * DAY + clock
    notes = [["times", f"{order} dates" if short else "dates"]]
    if not short or dates == order:
        return Times(values, bad, [] if bad.all() else notes)
    first = int((codes == texts.index(short[0])).argmax())
    return Times(values, bad, notes + [["short day", day] for day in short], {"short day": first})


def settled_order(facts: Facts) -> str | None:
    """The order of day and month that all the dates together show, if some were read in another."""
    order, doubt = _order(facts.noted("short day"))
    if doubt:
        raise InputError(f"{facts.first['short day']}{doubt}")
    ways = {way for way in facts.noted("times") if "-first" in way}
    return order if facts.noted("short day") and ways != {f"{order} dates"} else None


def _order(days: Sequence[str]) -> tuple[str, str]:
    """The order of day and month, and any doubt about it. One date that allows only one order settles it."""
    fields = [found for day in days if (found := _DIGITS.fullmatch(day))]
    pairs = [(int(f[1]), int(f[3]), f[2]) for f in fields]
    short = [f for f in fields if len(f[1]) == len(f[4]) == 2]
    sure = [a > 12 for a, b, _ in pairs if (a > 12) != (b > 12)]
    order = "day-first" if 2 * sum(sure) >= len(sure) else "month-first"
    # Year-first is usual with dashes. With other marks, the sign is more years than days of the month.
    likely = any(f[2] == "-" for f in short) or len({f[4] for f in short}) > len({f[1] for f in short})
    if likely and len(short) == len(pairs) and all(int(f[3]) <= 12 and int(f[4]) <= 31 for f in short):
        ways = "year-first, day-first or month-first"
        return order, f"could have its year first or last. Add --columns dates={ways}."
    if not sure and any(a != b and mark != "." and max(a, b) <= 12 for a, b, mark in pairs):
        return order, (
            "is among dates that could be day-first or month-first, and none settles it. "
            "Add --columns dates=day-first or --columns dates=month-first."
        )
    return order, ""


def _day(text: str, order: str) -> float:
    """Days since 1970, or NaN."""
    with suppress(ValueError, OverflowError):
        if found := _DIGITS.fullmatch(text):
            first, middle, last = found[1], found[3], found[4]
            if len(first) > 2 or order == "year-first":
                year, month, number = first, middle, last
            else:
                year, month, number = (last, middle, first) if order == "day-first" else (last, first, middle)
            day = date(parser.parserinfo().convertyear(int(year), len(year) > 2), int(month), int(number))
        else:  # dateutil fills what a text lacks from a default, so only a whole date is the same under two
            one, other = (parser.parse(text[:50], ignoretz=True, default=default) for default in _DEFAULTS)
            day = one.date() if one == other and one.time() == time() and ":" not in text else date.min
        if 1900 <= day.year <= 2200:
            return (day - date(1970, 1, 1)).days
    return np.nan
