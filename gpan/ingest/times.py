"""Times in any usual spelling -> nanoseconds since 1970 in UTC, with no digit lost."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpan.ingest.dates import BAD_TIME, Times, parse_dates
from gpan.ingest.numbers import NUMBER, respell
from gpan.ingest.table import BadCell, Column, as_text, flags, matches, refuse

COUNTED = "seconds from an unknown start"


# From 1973 to 2100 the four units of Unix time do not overlap, so each value tells its own.
_EARLIEST, _LATEST = 1e8, 4.1e9
_UNITS = ("seconds", "milliseconds", "microseconds", "nanoseconds")
_SERIAL_1970, _SERIAL_2100 = 25_569, 73_051
_COMPACT_DAY = r"((?:19|20)\d\d)(0[1-9]|1[0-2])([0-2]\d|3[01])"
_COMPACT = rf"^{_COMPACT_DAY}(?:[T_ ]?([01]\d|2[0-3])([0-5]\d)?([0-5]\d)?)?(Z?)(?:\.0)?$"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_LOOKS = {
    "unix": re.compile(r"(1\d|[89])\d{8}(\d{3}){0,3}([.,]\d+)?$"),
    "date": re.compile(
        rf"{_COMPACT_DAY}$"
        rf"|(\w+,? )?(\d{{4}}[-/.]\d\d?[-/.]\d\d?|(\d\d?[-/.]\d\d?[-/.]|\d\d?[-/ ]{_MONTH}[-/ ,]+"
        rf"|{_MONTH} \d\d?,? )\d\d(\d\d)?)([\sT,:].*)?$",
        re.IGNORECASE,
    ),
}


def parse_times(column: Column, dates: str | None = None) -> tuple[Times, str]:
    """The times, and how they were read. `dates` settles whether 01/02/2024 is day-first or month-first."""
    if column.null_count or not (pa.types.is_integer(column.type) or pa.types.is_timestamp(column.type)):
        column = as_text(column)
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
        spelled = pc.replace_substring_regex(spelled, r"( \d\d)::(Z?)$", r"\1:00\2")
        return parse_dates(pc.replace_substring_regex(spelled, r"(?: ::|:)(Z?)$", r"\1"), dates)
    times, ways = np.zeros(len(text), np.int64), []
    for rows in filter(len, (np.flatnonzero(counted), np.flatnonzero(~counted))):
        try:
            part = text.take(rows)
            times[rows], way = (
                _counts(part, bool(counted.all())) if counted[rows[0]] else parse_dates(part, dates)
            )
        except BadCell as bad:
            raise BadCell(rows[bad.row], str(bad)) from None
        ways.append(way)
    return times, " and ".join(ways)


def time_kind(cells: Sequence[str]) -> str | None:
    """`date` or `unix` where most of these cells look like one."""
    kinds = (
        kind for kind, look in _LOOKS.items() if 2 * sum(bool(look.match(c)) for c in cells) > len(cells)
    )
    return next(kinds, None)


def is_time(cell: str) -> bool:
    return len(cell) < 50 and time_kind([cell.strip()]) is not None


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
        raise BadCell(0, BAD_TIME)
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
    size = column.cast(pa.int64() if whole else pa.float64())
    low, high = pc.min_max(size).as_py().values()
    if not whole:
        refuse(~flags(pc.is_finite(size)), BAD_TIME)
    if not whole and matches(column[:100], r"^\d(\.\d{0,6})?[eE]\+\d\d$").all():
        raise BadCell(0, "was rounded by a spreadsheet, so the order is lost. Export the column as text.")

    def scaled(part: Column, digits: int) -> Times:
        if whole:
            times: Times = np.concatenate([piece.to_numpy() for piece in part.cast(pa.int64()).chunks])
            times *= 10**digits
            return times
        exact = pc.cast(part, pa.decimal128(38, digits), safe=False)
        exact = exact.combine_chunks()
        return np.frombuffer(exact.buffers()[1], np.int64)[: 2 * len(exact) : 2].copy()

    if low >= _SERIAL_1970 and high < _SERIAL_2100:  # a double holds such a time to about a microsecond
        return np.rint((np.asarray(size) - _SERIAL_1970) * 86_400_000).astype(
            np.int64
        ) * 10**6, "spreadsheet days"
    if alone and max(-low, high) < _EARLIEST:
        return scaled(column, 9), COUNTED
    limits = [(_EARLIEST * 1000**power, _LATEST * 1000**power) for power in range(len(_UNITS))]
    for power, (least, most) in enumerate(limits):
        if least <= low and high < most:
            return scaled(column, 9 - 3 * power), f"Unix {_UNITS[power]}"
    size, times, found, names = np.asarray(size), np.zeros(len(size), np.int64), np.zeros(len(size), bool), []
    for power, (least, most) in enumerate(limits):
        if (rows := (size >= least) & (size < most)).any():
            times[rows], found = scaled(column.filter(rows), 9 - 3 * power), found | rows
            names.append(_UNITS[power])
    if 0 < found.mean() < 0.5:
        refuse(found, "is a Unix time among much smaller numbers. Correct or remove the row.")
    refuse(~found, "is not a Unix time between 1973 and 2099. Correct or remove the row.")
    return times, f"Unix {' and '.join(names)}"
