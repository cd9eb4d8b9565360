"""Times in any usual spelling -> nanoseconds since 1970 in UTC, with no digit lost."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser
from numpy.typing import NDArray

from gpan.ingest.numbers import NUMBER, respell
from gpan.ingest.table import BadCell, Column, as_text, encode, flags, matches, refuse

Times = NDArray[np.int64]
SECOND, DAY = 10**9, 86_400 * 10**9
COUNTED = "seconds from an unknown start"
_BAD = "is not a time. Write it as 2024-03-31 14:05:09 or as Unix time, or remove the row."

# From 1973 to 2100 the four units of Unix time do not overlap, so each value tells its own.
_EARLIEST, _LATEST = 1e8, 4.1e9
_UNITS = ("seconds", "milliseconds", "microseconds", "nanoseconds")
_SERIAL_1970, _SERIAL_2100 = 25_569, 73_051
_COMPACT = r"^((?:19|20)\d\d)(0[1-9]|1[0-2])([0-2]\d|3[01])(?:T?([01]\d|2[0-3])([0-5]\d)([0-5]\d)?)?(Z?)$"
_STAMP = (
    r"(?i)^(?P<day>.*?)(?:(?:[\sT,:_]+|\s+at\s+)(?P<hour>\d{1,2}):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?\s*(?P<half>[ap])?(?:\.?m\.?)?\s*"
    r"(?P<zone>(?:Z|UTC|GMT)?\s*(?:(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?(?: UTC)?))?$"
)
_DIGITS = re.compile(r"(\d{1,4})([-/. ]) ?(\d{1,2})[-/.,]? ?(?<!\d)(\d{1,4})\.?")


def parse_times(column: Column, dates: str | None = None) -> tuple[Times, str]:
    """The times, and how they were read. `dates` settles whether 01/02/2024 is day-first or month-first."""
    if pa.types.is_temporal(column.type) or not pa.types.is_integer(column.type) or column.null_count:
        column = column if pa.types.is_timestamp(column.type) and not column.null_count else as_text(column)
    with suppress(pa.ArrowInvalid, BadCell):
        return _uniform(column)
    return parse_any(column, dates)


def parse_any(column: Column, dates: str | None = None) -> tuple[Times, str]:
    """As `parse_times`, for a column whose every cell may be spelled in a way of its own."""
    text = respell(column)
    counted = matches(text, NUMBER)
    if _compact(text.filter(counted)) or not counted.any():
        pattern = r"\1-\2-\3 \4:\5:\6\7"
        spelled = pc.replace_substring_regex(text, _COMPACT, pattern)
        return _calendar(pc.replace_substring_regex(spelled, r" ::$|:$", ""), dates)
    times, ways = np.zeros(len(text), np.int64), []
    for rows in filter(len, (np.flatnonzero(counted), np.flatnonzero(~counted))):
        try:
            part = text.take(rows)
            times[rows], way = (
                _counts(part, bool(counted.all())) if counted[rows[0]] else _calendar(part, dates)
            )
        except BadCell as bad:
            raise BadCell(rows[bad.row], str(bad)) from None
        ways.append(way)
    return times, " and ".join(ways)


def time_kind(cells: Sequence[str]) -> str | None:
    """`date` or `unix` where most of these cells look like one."""
    spelled = [
        bool(re.search(r"\d[-/.]\d\d?[-/.]\d|[A-Za-z]{3}.*\b\d{4}\b|\b\d\d?-[A-Za-z]{3}-\d\d", c))
        for c in cells
    ]
    with suppress(BadCell):
        text = respell(pa.array(cells, pa.string()))
        if cells and matches(text, r"^(1\d{9}|[89]\d{8})(\d{3}){0,3}(\.\d+)?$").mean() > 0.5:
            return "unix"
        if cells and np.mean(spelled) > 0.5:
            _calendar(text.filter(pa.array(spelled))[:1], "any")
            return "date"
    return None


def period(times: Times) -> str:
    first, last = (
        str(np.datetime64(int(t), "ns"))[:19].replace("T", " ") for t in (times.min(), times.max())
    )
    return f"{first} to {last} UTC"


def _uniform(column: Column) -> tuple[Times, str]:
    """The fast path: the whole column is one kind that Arrow casts by itself."""
    first = as_text(column[:1])[0].as_py()
    if pa.types.is_timestamp(column.type) or re.match(r"\d{4}-", first):
        zoned = re.search(r":\d\d.*(Z|[+-]\d\d:?(\d\d)?)$", first)
        times = column.cast(pa.timestamp("ns", "UTC" if zoned else None)).cast(pa.int64())
        return np.asarray(times), "dates"
    if re.match(_COMPACT, first) or "E" in first:
        raise BadCell(0, _BAD)
    return _counts(column if pa.types.is_integer(column.type) or "." in first else _integers(column), True)


def _integers(text: Column) -> Column:
    try:
        return text.cast(pa.int64())
    except pa.ArrowInvalid:  # whole seconds among fractional ones
        return text


def _compact(text: Column) -> bool:
    return bool(len(text) and matches(text[:1], _COMPACT).all() and matches(text, _COMPACT).mean() > 0.9)


def _counts(column: Column, alone: bool) -> tuple[Times, str]:
    """Unix times, a spreadsheet's day numbers, or (if `alone` in their column) a count from any start."""
    whole = pa.types.is_integer(column.type)
    size = np.asarray(column.cast(pa.int64() if whole else pa.float64()))
    low, high = size.min(), size.max()
    if not np.isfinite([low, high]).all():
        refuse(~np.isfinite(size), _BAD)
    if not whole and matches(column[:100], r"^\d(\.\d{0,5})?E\+\d\d$").all():
        raise BadCell(0, "was rounded by a spreadsheet, so the order is lost. Export the column as text.")

    def scaled(part: Column, digits: int) -> Times:
        if whole:
            return np.asarray(np.asarray(part.cast(pa.int64())) * 10**digits)
        exact = pc.cast(part, pa.decimal128(38, digits), safe=False)
        exact = exact.combine_chunks() if isinstance(exact, pa.ChunkedArray) else exact
        return np.frombuffer(exact.buffers()[1], np.int64)[: 2 * len(exact) : 2].copy()

    if low >= _SERIAL_1970 and high < _SERIAL_2100:  # a double holds such a time to about a microsecond
        return np.rint((size - _SERIAL_1970) * 86_400_000).astype(np.int64) * 10**6, "spreadsheet days"
    if alone and max(-low, high) < _EARLIEST:
        return scaled(column, 9), COUNTED
    times, found, names = np.zeros(len(size), np.int64), np.zeros(len(size), bool), []
    for power, name in enumerate(_UNITS):
        least, most = _EARLIEST * 1000**power, _LATEST * 1000**power
        if least <= low and high < most:
            return scaled(column, 9 - 3 * power), f"Unix {name}"
        if low < most and high >= least and (rows := (size >= least) & (size < most)).any():
            times[rows], found = scaled(column.filter(rows), 9 - 3 * power), found | rows
            names.append(name)
    if 0 < found.mean() < 0.5:
        refuse(found, "is a Unix time among much smaller numbers. Correct or remove the row.")
    refuse(~found, "is not a Unix time between 1973 and 2099. Correct or remove the row.")
    return times, f"Unix {' and '.join(names)}"


def _calendar(text: Column, dates: str | None) -> tuple[Times, str]:
    """Days are few, so each distinct one is parsed by itself; the clock is read for all rows at once."""
    parts = pc.extract_regex(text, _STAMP)
    refuse(flags(parts.is_null()), _BAD)

    def part(name: str) -> Column:
        return pc.struct_field(parts, name)

    def number(name: str) -> Times:
        return np.asarray(pc.utf8_lpad(part(name), 1, "0").cast(pa.int64()))

    codes, distinct = encode(part("day"))
    try:
        days, way = _days(distinct.to_pylist(), dates)
    except BadCell as bad:
        raise BadCell(int((codes == bad.row).argmax()), str(bad)) from None
    hour, minute, second, half = (
        number("hour"),
        number("minute"),
        number("second"),
        matches(part("half"), "."),
    )
    refuse((hour > np.where(half, 12, 23)) | (minute > 59) | (second > 60) | (number("hours") > 14), _BAD)
    hour = np.where(half, hour % 12 + 12 * matches(part("half"), "[pP]"), hour)
    zoned, timed = matches(part("zone"), r"\S"), matches(part("hour"), ".")
    if zoned.any() and (offset := number("hours") * 60 + number("minutes")).any():
        refuse(timed & ~zoned, "has no zone, while other times have one. Give all of them a zone.")
        minute = minute - np.where(matches(part("sign"), "-"), -offset, offset)
    fraction = pc.utf8_rpad(pc.utf8_slice_codeunits(part("fraction"), 0, 9), 9, "0").cast(pa.int64())
    return days[codes] * DAY + ((hour * 60 + minute) * 60 + second) * SECOND + np.asarray(fraction), way


def _days(texts: Sequence[str], dates: str | None) -> tuple[Times, str]:
    """Days since 1970. One date that can only be day-first, or only month-first, settles all the others."""
    fields = [_DIGITS.fullmatch(text) for text in texts]
    pairs = {row: (int(f[1]), int(f[3]), f[2]) for row, f in enumerate(fields) if f and len(f[1]) < 3}
    if dates not in ("day-first", "month-first"):
        sure = [a > 12 for a, b, _ in pairs.values() if (a > 12) != (b > 12)]
        unsure = [row for row, (a, b, mark) in pairs.items() if a != b and mark != "." and max(a, b) <= 12]
        if unsure and not sure and dates is None:
            raise BadCell(
                unsure[0],
                "could be day-first or month-first, and no date in the data settles it. "
                "Add --columns dates=day-first or --columns dates=month-first.",
            )
        dates = "day-first" if 2 * sum(sure) >= len(sure) else "month-first"
    days = np.zeros(len(texts), np.int64)
    for row, (text, found) in enumerate(zip(texts, fields, strict=True)):
        try:
            day = _numeric_day(found, dates) if found else _named_day(text)
        except (ValueError, OverflowError):
            mixed = f"is not a {dates} date, as the others are. Correct or remove the row."
            raise BadCell(row, mixed if row in pairs else _BAD) from None
        if not 1900 <= day.year <= 2200:
            raise BadCell(row, "is not between the years 1900 and 2200. Correct or remove the row.")
        days[row] = (day - date(1970, 1, 1)).days
    return days, f"{dates} dates" if pairs else "dates"


def _numeric_day(found: re.Match[str], dates: str) -> date:
    first, second, third = int(found[1]), int(found[3]), int(found[4])
    if len(found[1]) > 2:
        return date(first, second, third)
    year = parser.parserinfo().convertyear(third, len(found[4]) > 2)
    return date(year, second, first) if dates == "day-first" else date(year, first, second)


def _named_day(text: str) -> date:
    """dateutil fills what a text lacks from a default, so only a whole date is the same under two."""
    one, other = (parser.parse(text, default=datetime(n, n % 10, n % 10)) for n in (2001, 2003))
    if one != other or one.time() != datetime.min.time() or one.tzinfo:
        raise ValueError(text)
    return one.date()
