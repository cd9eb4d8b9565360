"""Each fast path beside a slow, obvious twin."""

import csv
from io import StringIO
from unittest.mock import patch

import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from gpan.ingest import delimited
from gpan.ingest.ids import Ids
from gpan.ingest.names import Choice
from gpan.ingest.table import as_text, tidy

CELLS = st.one_of(st.integers(-3, 30).map(str), st.text('07x-é ,"', max_size=4), st.just("two\nlines"))


def read_back(content, size):
    """Each row with its line, from blocks of about `size` characters."""
    text, whole = StringIO(content, newline=""), delimited.block
    with patch.object(delimited, "block", lambda name, text: whole(name, text, size)):
        table = delimited.read_delimited("log", text, whole("log", text, 60), Choice())
        batches = list(table.read([0, 1, 2]))
    cells = (zip(b.lines, *(tidy(column).to_pylist() for column in b.columns), strict=True) for b in batches)
    return [row for rows in cells for row in rows if any(row[1:])]


@settings(max_examples=200)
@given(
    st.lists(st.tuples(CELLS, CELLS, CELLS), min_size=1, max_size=12),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(1, 60),
)
def test_any_csv_is_read_back_in_blocks_of_any_size(rows, end, size):
    writer, expected = csv.writer(out := StringIO(), lineterminator=end), []
    writer.writerow(["session", "item", "note"])
    for row in rows:
        expected.append((out.getvalue().count("\n") + 1, *(cell.strip() for cell in row)))
        writer.writerow(row)
    expected = [row for row in expected if any(row[1:])]
    assert read_back(out.getvalue(), size) == expected
    with patch.object(delimited, "_regular", lambda *_: None):
        assert read_back(out.getvalue(), size) == expected


def test_a_regular_file_takes_the_fast_path():
    batch = delimited._regular('1,007,"x,y"\n0,7,z\n', ",", delimited.Layout(None, 0, 3), [2, 1], 1)
    assert [column.to_pylist() for column in batch.columns] == [["x,y", "z"], ["007", "7"]]


NUMBERS = st.integers(-4, 4) | st.integers(-(2**63), 2**63 - 1)


@given(
    st.lists(
        st.lists(NUMBERS, min_size=1) | st.lists(st.text("07-+x", min_size=1, max_size=3), min_size=1),
        min_size=1,
    )
)
def test_ids_are_their_text_however_they_are_held(chunks):
    ids = Ids.joined([Ids.parse(pa.array(chunk), marks_are_ids=True)[0] for chunk in chunks])
    texts = [str(n) for chunk in chunks for n in chunk]
    assert as_text(ids.values).take(ids.codes).to_pylist() == texts
    assert sorted(as_text(ids.values).to_pylist()) == sorted(set(texts))
