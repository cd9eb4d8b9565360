"""Times that are written as a date and a clock, in ISO's spelling or a spreadsheet's."""

import re
from collections.abc import Sequence
from datetime import date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser
from numpy.typing import NDArray

from gpan.ingest.table import BadCell, Column, encode, flags, matches, refuse

Times = NDArray[np.int64]
SECOND, DAY = 10**9, 86_400 * 10**9
BAD_TIME = "is not a time. Write it as 2024-03-31 14:05:09 or as Unix time, or remove the row."
_STAMP = (
    r"(?i)^(?P<day>.*?)(?:(?:[\sT,:_]+|\s+at\s+)(?P<hour>\d{1,2}):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?\s*(?P<half>[ap])?(?:\.?m\.?)?\s*"
    r"(?P<zone>(?:Z|UTC|GMT)?\s*(?:(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?(?: UTC)?))?$"
)
_DIGITS = re.compile(r"(\d{1,4})([-/. ]) ?(\d{1,2})[-/.,]? ?(?<!\d)(\d{1,4})\.?")


def parse_dates(text: Column, dates: str | None) -> tuple[Times, str]:
    """Days are few, so each distinct one is parsed by itself; the clock is read for all rows at once."""
    parts = pc.extract_regex(text, _STAMP)
    refuse(flags(parts.is_null()), BAD_TIME)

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
    refuse((hour > np.where(half, 12, 23)) | (minute > 59) | (second > 60) | (number("hours") > 14), BAD_TIME)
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
    if dates is None:
        short = [f for f in fields if f and len(f[1]) == len(f[4]) == 2]
        # Year-first is usual with dashes. With other marks, the sign is more years than days of the month.
        likely = any(f[2] == "-" for f in short) or len({f[4] for f in short}) > len({f[1] for f in short})
        if likely and len(short) == len(pairs) and all(int(f[3]) <= 12 and int(f[4]) <= 31 for f in short):
            raise BadCell(
                min(pairs),
                "could have its year first or last. "
                "Add --columns dates=year-first, day-first or month-first.",
            )
        sure = [a > 12 for a, b, _ in pairs.values() if (a > 12) != (b > 12)]
        unsure = [row for row, (a, b, mark) in pairs.items() if a != b and mark != "." and max(a, b) <= 12]
        if unsure and not sure:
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
            raise BadCell(row, mixed if row in pairs else BAD_TIME) from None
        if not 1900 <= day.year <= 2200:
            raise BadCell(row, "is not between the years 1900 and 2200. Correct or remove the row.")
        days[row] = (day - date(1970, 1, 1)).days
    return days, f"{dates} dates" if pairs else "dates"


def _numeric_day(found: re.Match[str], dates: str) -> date:
    first, second, third = int(found[1]), int(found[3]), int(found[4])
    if len(found[1]) > 2:
        return date(first, second, third)
    if dates == "year-first":
        return date(parser.parserinfo().convertyear(first), second, third)
    year = parser.parserinfo().convertyear(third, len(found[4]) > 2)
    return date(year, second, first) if dates == "day-first" else date(year, first, second)


def _named_day(text: str) -> date:
    """dateutil fills what a text lacks from a default, so only a whole date is the same under two."""
    one, other = (
        parser.parse(text, ignoretz=True, default=datetime(n, n % 10, n % 10)) for n in (2001, 2003)
    )
    if one != other or one.time() != datetime.min.time() or ":" in text:
        raise ValueError(text)
    return one.date()
