"""A file's cells before they mean anything, and the way from a cell back to its line."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Column = Any
"""An Arrow array. Those of a table come in chunks."""
SAMPLE = 200


class BadCell(ValueError):
    """A cell that cannot be read. Whoever knows the column and the line makes an InputError of it."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(problem)
        self.row = int(row)


def refuse(bad: NDArray[np.bool_], problem: str) -> None:
    if bad.any():
        raise BadCell(int(bad.argmax()), problem)


@dataclass(frozen=True)
class Table:
    name: str
    header: Sequence[str] | None
    columns: Sequence[Column]
    lines: Sequence[int]
    """Where each row starts in the file."""
    unit: str = "line"
    remarks: int = 0
    """Titles and comments that were passed over."""
    assumed: str | None = None
    """The code page that the text was read in, where it was no Unicode and the user named none."""

    def __len__(self) -> int:
        return len(self.lines)

    def place(self, row: int) -> str:
        return f"{self.name}, {self.unit} {self.lines[row]}"

    def label(self, column: int) -> str:
        name = self.header[column].strip() if self.header else ""
        return name or f"column {column + 1}"

    def sample(self, column: int) -> list[str]:
        """The first filled cells of a column."""
        return [cell for cell in tidy(self.columns[column][:SAMPLE]).to_pylist() if cell]


def as_text(column: Column) -> Column:
    """Any column as text, with "" for a gap. 7.0 is "7": a gap turns a frame's integers into floats."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_floating(column.type):
        exact = 2.0 ** (24 if column.type == pa.float32() else 53)
        whole = pc.and_(pc.equal(pc.floor(column), column), pc.less(pc.abs(column), exact))
        integers = pc.if_else(whole, column, 0).cast(pa.int64()).cast(pa.string())
        others = pc.if_else(pc.is_nan(column), "", column.cast(pa.string()))
        column = pc.if_else(whole, integers, others)
    elif pa.types.is_decimal(column.type):
        with suppress(pa.ArrowInvalid):  # warehouses give whole numbers nine or more decimals
            column = column.cast(pa.decimal256(76, 0))
    elif pa.types.is_binary(column.type) or pa.types.is_fixed_size_binary(column.type):
        with suppress(pa.ArrowInvalid):  # older writers store text so, and others store raw ids
            return as_text(column.cast(pa.string()))
        column = pa.chunked_array([[(cell or b"").hex() for cell in column.to_pylist()]], pa.string())
    elif pa.types.is_nested(column.type) or isinstance(column.type, pa.BaseExtensionType):
        column = pa.chunked_array([[None if c is None else str(c) for c in column.to_pylist()]], pa.string())
    if column.type not in (pa.string(), pa.large_string()):
        column = column.cast(pa.string())
    return column.fill_null("") if column.null_count else column


def tidy(column: Column) -> Column:
    return pc.utf8_trim_whitespace(as_text(column))


def matches(text: Column, pattern: str) -> NDArray[np.bool_]:
    return flags(pc.match_substring_regex(text, pattern))


def flags(column: Column) -> NDArray[np.bool_]:
    return np.asarray(column.to_numpy(zero_copy_only=False), dtype=bool)


def encode(column: Column) -> tuple[NDArray[np.int32], Column]:
    """Each cell's number, and the distinct cells in order of first appearance."""
    coded = pc.dictionary_encode(column)
    pieces = coded.chunks if isinstance(coded, pa.ChunkedArray) else [coded]
    if not len(coded):
        return np.zeros(0, np.int32), pa.array([], column.type)
    return np.concatenate([piece.indices.to_numpy() for piece in pieces]), pieces[-1].dictionary


def joined(chunks: Sequence[Column]) -> Column:
    """One column of them all: text, unless they are of one kind."""
    if len({chunk.type for chunk in chunks}) > 1:
        chunks = [as_text(chunk).cast(pa.string()) for chunk in chunks]
    return pa.chunked_array(chunks)
