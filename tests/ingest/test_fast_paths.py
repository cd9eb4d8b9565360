"""Each fast path beside a slow, obvious twin."""

import csv
from io import StringIO
from unittest.mock import patch

import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from gpan.ingest import regular
from gpan.ingest.delimited import read_delimited
from gpan.ingest.ids import parse_ids
from gpan.ingest.names import Choice
from gpan.ingest.table import tidy

CELLS = st.one_of(st.integers(-3, 30).map(str), st.text('07x-é ,"', max_size=4), st.just("two\nlines"))


@settings(max_examples=150)
@given(st.lists(st.tuples(CELLS, CELLS, CELLS), min_size=1, max_size=12), st.sampled_from(["\n", "\r\n"]))
def test_any_csv_is_read_back_in_pieces_of_any_size(rows, end):
    writer = csv.writer(out := StringIO(), lineterminator=end)
    writer.writerow(["session", "item", "note"])
    starts = []
    for row in rows:
        starts.append(out.getvalue().count("\n") + 1)
        writer.writerow(row)
    with patch.object(regular, "PIECE", 24):
        fast = read_delimited("log", out.getvalue().encode(), Choice())
    slow = read_delimited("log", out.getvalue().encode(), Choice(), limit=100)
    for table in (fast, slow):
        cells = zip(*(tidy(column).to_pylist() for column in table.columns), strict=True)
        assert list(cells) == [tuple(cell.strip() for cell in row) for row in rows]
        assert list(table.lines) == starts


def test_a_regular_file_takes_the_fast_path():
    columns = regular.read_regular(b'a,b,c\n1,007,"x,y"\n0,7,z\n', ",", 1, 3)
    assert [column.to_pylist() for column in columns] == [[1, 0], ["007", "7"], ["x,y", "z"]]


@given(st.lists(st.lists(st.integers(-4, 4) | st.integers(-(2**63), 2**63 - 1), min_size=1), min_size=1))
def test_integer_ids_are_their_text(chunks):
    ids = parse_ids(pa.chunked_array(chunks, pa.int64()))
    assert ids.to_pylist() == [str(n) for chunk in chunks for n in chunk]
    assert sorted(ids.dictionary.to_pylist()) == sorted(set(ids.to_pylist()))
