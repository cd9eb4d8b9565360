"""A file's cells before they have a role: as text, as numbers and as lists."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Column = Any
"""An Arrow array."""
Flags = NDArray[np.bool_]
SAMPLE, BATCH_ROWS = 200, 100_000
_MARKS = (
    "null,(null),<null>,[null],#null!,none,(none),nil,<nil>,nan,nat,undefined,(not set),n/a,#n/a,<na>,\\n,-,"
    "00000000-0000-0000-0000-000000000000,__hive_default_partition__"
)
MARKS = pa.array(["", *_MARKS.split(",")])
"""What databases and trackers write for "missing", in lower case. `NA` and `0` are ids."""
NUMERAL = r"^-?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?$"
_GROUPED = {
    ",": r"^-?\d{1,3}((,\d{3}){2,}(\.\d+)?|,\d{3}\.\d+)$",
    ".": r"^-?\d{1,3}((\.\d{3}){2,}(,\d+)?|\.\d{3},\d+)$",
    " ": r"^-?\d{1,3}( \d{3})+([.,]\d+)?$",
    "'": r"^-?\d{1,3}('\d{3})+([.,]\d+)?$",
}


class BadCell(ValueError):
    """A cell that stops the read. Whoever knows the column and the line makes an InputError of it."""

    def __init__(self, rows: Flags, problem: str) -> None:
        super().__init__(problem)
        self.row = int(rows.argmax())


@dataclass(frozen=True)
class Batch:
    columns: Sequence[Column]
    lines: Sequence[int]
    """Where each row starts in the file."""
    broken: Sequence[int] = ()
    """The lines of rows that were left out for their number of cells."""
    remarks: int = 0
    """Titles, comments and empty rows that were left out."""


@dataclass(frozen=True)
class Table:
    name: str
    header: Sequence[str] | None
    first_rows: Sequence[Column]
    """By column. A column of lists has their entries."""
    read: Callable[[Sequence[int]], Iterator[Batch]]
    """The whole file, once, with only these columns."""
    unit: str = "line"
    lists: frozenset[int] = frozenset()
    """The columns whose cells are lists."""
    notes: Mapping[str, str] | None = None

    def label(self, column: int) -> str:
        return (self.header[column].strip() if self.header else "") or f"column {column + 1}"

    def sample(self, column: int) -> list[str]:
        """The first filled cells of a column."""
        text = tidy(self.first_rows[column][:SAMPLE])
        return list(text.filter(~is_missing(text)).to_pylist())


def as_text(column: Column) -> Column:
    """Any column as text, with "" for a gap. 7.0 is "7": a gap turns a frame's integers into floats."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if column.type == pa.float16():
        column = pa.array(column.to_numpy(zero_copy_only=False).astype(str).astype(float))
    if pa.types.is_floating(column.type):
        exact = 2.0 ** (24 if column.type == pa.float32() else 53)
        whole = pc.and_(pc.equal(pc.floor(column), column), pc.less(pc.abs(column), exact))
        integers = pc.if_else(whole, column, 0).cast(pa.int64()).cast(pa.string())
        column = pc.if_else(whole, integers, pc.if_else(pc.is_nan(column), "", column.cast(pa.string())))
    elif pa.types.is_decimal(column.type):
        with suppress(pa.ArrowInvalid):  # warehouses give whole numbers nine or more decimals
            column = column.cast(pa.decimal256(76, 0))
    try:
        column = column.cast(pa.string())
    except pa.ArrowException:  # raw ids in a binary column, and nested or special types
        cells = column.to_pylist()
        column = pa.array([c.hex() if isinstance(c, bytes) else c and str(c) for c in cells], pa.string())
    return column.fill_null("") if column.null_count else column


def tidy(column: Column) -> Column:
    return pc.utf8_trim_whitespace(as_text(column))


def is_list(column: Column) -> bool:
    return isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_missing(text: Column) -> Flags:
    return flags(pc.is_in(pc.ascii_lower(text), MARKS))


def matches(text: Column, pattern: str) -> Flags:
    return flags(pc.match_substring_regex(text, pattern))


def flags(column: Column) -> Flags:
    return np.asarray(column.to_numpy(zero_copy_only=False), dtype=bool)


def list_lengths(lists: Column) -> NDArray[np.int64]:
    return np.asarray(pc.list_value_length(lists).fill_null(0), np.int64)


def is_filled(cells: Column) -> Flags:
    return list_lengths(cells) > 0 if is_list(cells) else ~is_missing(tidy(cells))


def encode(column: Column) -> tuple[NDArray[np.int32], Column]:
    """Each cell's number, and the distinct cells in order of first appearance."""
    coded = pc.dictionary_encode(column, null_encoding="encode")
    return coded.indices.to_numpy(), coded.dictionary


def respell(column: Column) -> Column:
    """Numbers with a decimal point, plain digits and no grouping. Other cells keep their meaning."""
    text = pc.utf8_ltrim(pc.replace_substring(pc.utf8_normalize(tidy(column), "NFKC"), "\u2212", "-"), "+")
    for mark, pattern in _GROUPED.items():
        text = pc.if_else(pc.match_substring_regex(text, pattern), pc.replace_substring(text, mark, ""), text)
    comma = matches(text, r"^-?\d*,\d+([eE][+-]?\d+)?$")
    if comma.any() and matches(text, r"^-?[1-9]\d{0,2},\d{3}$")[comma].all():
        raise BadCell(
            comma, "has a comma that may mark thousands or decimals. Write it with a point or without."
        )
    return pc.if_else(comma, pc.replace_substring(text, ",", "."), text)


def without_thousands_points(text: Column, is_price: bool) -> Column:
    """`1.600` as `1600` where the other cells show that the point marks thousands.

    If they show neither that nor decimals, a price is refused, since few have three decimals.
    """
    doubtful = matches(text, r"^-?[1-9]\d{0,2}\.\d{3}$")
    if not doubtful.any():
        return text
    grouped = matches(text, _GROUPED["."])
    if (matches(text, r"^-?[\d,]*\.\d+$") & ~doubtful).any():
        return text
    has_comma = matches(text, r"^-?\d+,\d\d?$").any()
    # Whoever writes 1.600 for 1.6 also writes 900.000.
    has_padding = matches(text, r"^[1-9]\d*$").any() and matches(text, "0$")[doubtful].any()
    if grouped.any() or has_comma or has_padding or (is_price and matches(text, r"^\d{3}$").any()):
        return pc.if_else(doubtful, pc.replace_substring(text, ".", ""), text)
    if is_price:
        raise BadCell(
            doubtful, "has a point that may mark thousands or decimals. Leave it out, or add a decimal."
        )
    return text


def parse_numbers(column: Column) -> NDArray[np.float64]:
    """NaN where a cell is no number."""
    try:
        # Through text, so that a float32's 4.1 is 4.1 too.
        values = (as_text(column) if column.type != pa.float64() else column).cast(pa.float64())
    except pa.ArrowInvalid:
        text = respell(column)
        values = pc.if_else(matches(text, NUMERAL), text, "nan").cast(pa.float64())
    return np.asarray(values.to_numpy(zero_copy_only=False), dtype=np.float64)
