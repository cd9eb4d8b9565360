from datetime import datetime

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpan.ingest.table import BadCell, parse_numbers
from gpan.ingest.times import parse_any, parse_times

MOMENT = pd.Timestamp("2024-03-31 14:05:09").value


def parse(*cells, dates=None):
    return parse_times(pa.array(cells), dates).values.tolist()


@pytest.mark.parametrize(
    "spelling",
    [
        *(1711893909, 1711893909000, 1711893909000000, 1711893909000000000, 1711893909.0, "1711893909,000"),
        *("1,711,893,909", "1.711.893.909,0", "1 711 893 909", "1.711893909E+09", " 1711893909 "),
        *(
            "2024-03-31T14:05:09Z",
            "2024-03-31 14:05:09",
            "2024-03-31T16:05:09+02:00",
            "2024-03-31 14:05:09 UTC",
        ),
        *("2024-03-31T08:35:09-0530", "2024-03-31 15:05:09+01", "2024/3/31 14:05:09", "2024-03-31t14:05:09z"),
        *("31/03/2024 14:05:09", "3/31/2024 2:05:09 PM", "3/31/24, 2:05:09\u202fp.m.", "31.03.2024 14:05:09"),
        *(
            "31 Mar 2024 14:05:09",
            "March 31, 2024 14:05:09",
            "31-Mar-24 14:05:09",
            "31/Mar/2024:14:05:09 +0000",
        ),
        *("Sun, 31 Mar 2024 14:05:09 GMT", 20240331140509, "20240331T140509Z"),
        datetime(2024, 3, 31, 14, 5, 9),
    ],
)
def test_spellings_of_one_moment(spelling):
    assert parse(spelling) == [MOMENT]


def test_days_without_a_clock():
    for day in ("2024-03-31", 20240331, "03 31, 2024", datetime(2024, 3, 31).date()):
        assert parse(day) == [pd.Timestamp("2024-03-31").value]


def test_no_digit_is_lost():
    exact = ("1711893909.123456789", "1711893909123.456789", "2024-03-31T14:05:09.123456789Z")
    assert [parse(cell)[0] for cell in exact] == parse(*exact) == [MOMENT + 123456789] * 3
    assert parse(1711893909.277) == [MOMENT + 277_000_000]


def test_noon_and_midnight():
    assert parse("3/31/2024 12:00 AM", "3/31/2024 12:00 PM") == parse("2024-03-31", "2024-03-31 12:00")


def test_day_or_month_first():
    february, january = parse("2024-02-01"), parse("2024-01-02")
    assert parse("01/02/2024", "13/02/2024")[:1] == parse("01/02/2024", dates="day-first") == february
    assert parse("01/02/2024", "01/13/2024")[:1] == parse("01/02/2024", dates="month-first") == january
    assert parse("01.02.2024") == parse("24-02-01", dates="year-first") == february
    assert parse("02/02/2024") == parse("2024-02-02")


@pytest.mark.parametrize(
    "cells",
    [
        ("13/01/2024", "01/14/2024"),
        *(
            ("2024-01-01", cell)
            for cell in ("2024-02-30", "2024-01-01 25:00", "March 2024", "12:30", "17", "")
        ),
        *(("2024-01-01", cell) for cell in ("2024-01-01 10:00 EST", "9999-12-31", "NULL")),
        *(("1711893909", "nan"), ("1711893909.5", "1e400"), (1711893909, -1), (1711893909, None)),
    ],
)
def test_bad_times_are_flagged_and_the_others_read(cells):
    times = parse_times(pa.array(cells))
    assert (times.unusable.tolist(), times.values[0]) == ([False, True], parse(cells[0])[0])


def test_times_with_and_without_a_zone_stop_the_read():
    with pytest.raises(BadCell, match="has no zone") as caught:
        parse("2024-01-01 10:00+02:00", "2024-01-01 10:00")
    assert caught.value.row == 1


@given(
    st.lists(st.integers(10**17, 4 * 10**18), min_size=1, max_size=8),
    st.sampled_from(
        [
            lambda n: f"{n // 10**9}.{n % 10**9:09}",
            lambda n: f"{n // 10**6}.{n % 10**6:06}",
            str,
            lambda n: pd.Timestamp(n).isoformat(),
            lambda n: pd.Timestamp(n, tz="Etc/GMT+5").isoformat(),
        ]
    ),
)
def test_the_fast_and_the_general_reader_give_back_what_was_written(times, spell):
    column = pa.array(list(map(spell, times)))
    assert parse_times(column).values.tolist() == parse_any(column).values.tolist() == times


def test_spellings_of_numbers():
    cells = ["4,5", " 4.5", "+4.50", "\u22121", "1,234.5", "1.234,5", "\uff14", "4,250"]
    assert parse_numbers(pa.array(cells)).tolist() == [4.5, 4.5, 4.5, -1, 1234.5, 1234.5, 4, 4.25]
