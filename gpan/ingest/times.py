"""Times in any usual spelling -> nanoseconds since 1970 in UTC, with no digit lost."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, datetime, time
from time import time_ns

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser
from numpy.typing import NDArray

from gpan.core.errors import InputError
from gpan.events.events import DAY, SECOND
from gpan.ingest.parsed import Facts
from gpan.ingest.table import (
    NUMERAL,
    BadCell,
    Column,
    Flags,
    as_text,
    encode,
    flags,
    is_missing,
    matches,
    respell,
)

_STAMP = (
    r"(?is)^(?P<day>.*?)(?:(?:[\sT,:_]+|\s+at\s+)(?P<hour>\d{1,2}):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?\s*(?P<half>[ap])?(?:\.?m\.?)?\s*"
    r"(?P<zone>(?:Z|UTC|GMT)?\s*(?:(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?(?: UTC)?))?$"
)
_DEFAULTS = datetime(2001, 1, 1), datetime(2003, 3, 3)
_DIGITS = re.compile(r"(\d{1,4})([-/. ]) ?(\d{1,2})[-/.,]? ?(?<!\d)(\d{1,4})\.?")
COUNTED = "seconds from an unknown start"
# From 1973 to 2100 the four units of Unix time do not overlap, so each value tells its own.
_EARLIEST, _LATEST = 1e8, 4.1e9
_UNIX = {
    f"Unix {prefix}seconds": (_EARLIEST * 1000**n, _LATEST * 1000**n, 9 - 3 * n)
    for n, prefix in enumerate(("", "milli", "micro", "nano"))
}
"""By unit: its least value, its limit, and the digits that it lacks to nanoseconds."""
_SERIAL_1970, _SERIAL_2100 = 25_569, 73_051
_COMPACT_DAY = r"((?:19|20)\d\d)(0[1-9]|1[0-2])([0-2]\d|3[01])"
_COMPACT = rf"^{_COMPACT_DAY}(?:[T_ ]?([01]\d|2[0-3])([0-5]\d)?([0-5]\d)?)?(Z?)(?:\.0)?$"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_LOOKS = {
    "unix": re.compile(r"(1\d|[89])\d{8}(\d{3}){0,3}([.,]\d+)?$"),
    "date": re.compile(
        rf"(?i){_COMPACT_DAY}$"
        rf"|(\w+,? )?(\d{{4}}[-/.]\d\d?[-/.]\d\d?|(\d\d?[-/.]\d\d?[-/.]|\d\d?[-/ ]{_MONTH}[-/ ,]+"
        rf"|{_MONTH} \d\d?,? )\d\d(\d\d)?)([\sT,:].*)?$"
    ),
}


@dataclass(frozen=True)
class Times:
    values: NDArray[np.int64]
    """Nanoseconds since 1970 in UTC."""
    unusable: Flags
    notes: list[list[str]]
    """For `Facts`: how the `times` were read, and each `short day`, whose order all files must settle."""
    doubts: dict[str, int] = field(default_factory=dict)
    """The first row of each kind that may need a question."""


def parse_times(column: Column, dates: str | None = None) -> Times:
    """Any column as times. `dates` settles whether 01/02/2024 is day-first or month-first."""
    if not (pa.types.is_integer(column.type) or pa.types.is_timestamp(column.type)):
        column = as_text(column)
    with suppress(pa.ArrowInvalid):
        return _uniform(column)
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):  # most often, only gaps were in the way
        return _uniform(pc.if_else(is_missing(column), None, column))
    return parse_any(column, dates)


def parse_any(column: Column, dates: str | None = None) -> Times:
    """As `parse_times`, for a column whose every cell may be spelled in a way of its own."""
    text = respell(column)
    counted = matches(text, NUMERAL)
    if not counted.any() or matches(text.filter(counted), _COMPACT).mean() > 0.9:
        text = pc.replace_substring_regex(text, _COMPACT, r"\1-\2-\3 \4:\5:\6\7")
        text = pc.replace_substring_regex(text, r"( \d\d)::(Z?)$", r"\1:00\2")
        return _parse_dates(pc.replace_substring_regex(text, r"(?: ::|:)(Z?)$", r"\1"), dates)
    spelt = _parse_dates(pc.if_else(counted, "", text), dates)
    numbers = _counts(pc.if_else(counted, text, None), int((~spelt.unusable).sum()))
    values, unusable = np.where(counted, numbers.values, spelt.values), numbers.unusable & spelt.unusable
    return Times(values, unusable, numbers.notes + spelt.notes, numbers.doubts | spelt.doubts)


def settled_counts(
    times: NDArray[np.int64], facts: Facts, label: str, dates: str | None
) -> tuple[NDArray[np.int64], list[str]]:
    """Small numbers are a spreadsheet's days, or seconds from any start. Returns the times and that way."""
    if facts.noted("times") != [COUNTED]:
        raise InputError(
            f"{facts.first[COUNTED]}is a small number, where other rows have dates. Make them alike."
        )
    low, high, today = times.min() / SECOND, times.max() / SECOND, _SERIAL_1970 + time_ns() / DAY
    if dates == "seconds" or not (low >= _SERIAL_1970 and high < _SERIAL_2100):
        return times, [COUNTED]
    # Seconds of the day can lie in this range too, but are no finer than milliseconds, nor called dates.
    finer_than_ms = bool((times % (SECOND // 1000)).any())
    if dates != "spreadsheet" and not (high < today + 366 and (finer_than_ms or "date" in label.lower())):
        raise InputError(
            f"{facts.first[COUNTED]}could be a spreadsheet's day or a number of seconds. "
            "Add --columns dates=spreadsheet or --columns dates=seconds."
        )
    return np.rint((times - _SERIAL_1970 * SECOND) * 0.0864).astype(np.int64) * 10**6, ["spreadsheet days"]


def time_kind(cells: Sequence[str]) -> str | None:
    """`date` or `unix` where most of these cells look like one."""
    share = {kind: sum(len(c) < 50 and bool(look.match(c)) for c in cells) for kind, look in _LOOKS.items()}
    return next((kind for kind, count in share.items() if 2 * count > len(cells)), None)


def same_days(days: Sequence[str], times: Sequence[str]) -> bool:
    """Whether the first times fall on the days beside them, in some zone."""
    with suppress(BadCell):
        day, instant = (parse_times(pa.array(cells[:3])).values for cells in (days, times))
        return len(day) == len(instant) and bool((abs(instant - day - DAY // 2) <= DAY).all())
    return False


def _uniform(column: Column) -> Times:
    """The fast path: the whole column is one kind that Arrow casts by itself."""
    first = "".join(as_text(column[:1000].drop_null()[:1]).to_pylist())
    if pa.types.is_timestamp(column.type) or re.match(r"\d{4}-", first):
        zoned = re.search(r":\d\d.*(Z|[+-]\d\d:?(\d\d)?)$", first)
        if first.endswith(" UTC"):  # as BigQuery writes it
            column = pc.replace_substring(column, " UTC", "")
        times = column.cast(pa.timestamp("ns", "UTC" if zoned else None)).cast(pa.int64())
        return Times(np.asarray(times.fill_null(0)), flags(times.is_null()), [["times", "dates"]])
    if re.match(_COMPACT, first) or "E" in first or not first:
        raise pa.ArrowInvalid
    with suppress(pa.ArrowInvalid):
        column[:100].cast(pa.int64())
        column = column.cast(pa.int64())
    return _counts(column, 0)


def _counts(column: Column, dated: int) -> Times:
    """Unix times; or, where most rows (with the `dated` others) are none, seconds from any start."""
    whole = pa.types.is_integer(column.type)
    size = column if whole else column.cast(pa.float64())
    if not whole and matches(column.drop_null()[:100], r"^\d(\.\d{0,6})?[eE]\+\d\d$").all():
        problem = "was rounded by a spreadsheet, so the order is lost. Export the column as text."
        raise BadCell(flags(column.is_valid()), problem)

    def scaled(part: Column, digits: int) -> NDArray[np.int64]:
        if whole:
            return np.asarray(np.asarray(part) * 10**digits)
        exact = pc.cast(part, pa.decimal128(38, digits), safe=False)
        return np.frombuffer(exact.buffers()[1], np.int64)[: 2 * len(exact) : 2].copy()

    low, high = pc.min_max(size).as_py().values()
    ranges = _UNIX
    for way, (least, most, digits) in ranges.items():
        if not column.null_count and least <= low and high < most:
            return Times(scaled(column, digits), np.zeros(len(column), bool), [["times", way]])
    size = np.asarray(size.to_numpy(zero_copy_only=False), float)
    if (abs(size) < _EARLIEST).sum() > (abs(size) >= _EARLIEST).sum() + dated:
        ranges = {COUNTED: (-_EARLIEST, _EARLIEST, 9)}
    found = Times(np.zeros(len(size), np.int64), np.ones(len(size), bool), [])
    for way, (least, most, digits) in ranges.items():
        if (rows := (size >= least) & (size < most)).any():
            found.values[rows], found.unusable[rows] = scaled(column.filter(rows), digits), False
            found.notes.append(["times", way])
            found.doubts.update({COUNTED: int(rows.argmax())} if way == COUNTED else {})
    return found


def _parse_dates(text: Column, dates: str | None) -> Times:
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
