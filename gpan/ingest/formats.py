"""Each kind of file, told by its content and never by its name, as a Table."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from io import BytesIO, TextIOWrapper
from itertools import islice
from typing import Any

import pandas as pd
import pyarrow as pa
from bs4 import UnicodeDammit
from pyarrow import parquet
from python_calamine import CalamineError, CalamineWorkbook

from gpan.core.errors import InputError
from gpan.ingest.delimited import BATCH, HEAD_ROWS, find_layout, read_delimited, read_rows
from gpan.ingest.files import File, is_workbook
from gpan.ingest.names import Choice
from gpan.ingest.table import Column, Table

_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
"""Numbers stay as they were written: an id of 20 digits, a time with nine decimals."""


def read_table(file: File, choice: Choice, limit: int | None = None) -> Table:
    """With a `limit`, the table may stop after that many rows."""
    if file.content.startswith(b"PAR1"):
        return _parquet(file.name, file.take(), choice, limit)
    if is_workbook(file.content):
        return _workbook(file.name, file.take(), choice)
    content, assumed = _utf8(file.take(), choice.encoding)
    start = content[:4096].decode(errors="ignore").lstrip()
    if "\0" in start:
        raise InputError(
            f"{file.name} has NUL bytes, so it is not text, Parquet or a workbook. Save it as CSV in UTF-8."
        )
    read = _json if re.match(r"\{|\[\s*[{\]]", start) else read_delimited
    return replace(read(file.name, content, choice, limit), assumed=assumed)


def _utf8(content: bytes, encoding: str | None) -> tuple[bytes, str | None]:
    """`content` as UTF-8, and the code page that had to be assumed for that."""
    if encoding:  # a stray byte then costs only its own cell, and an id with one is refused
        return content.decode(encoding, "replace").removeprefix("\ufeff").encode(), None
    if content.isascii():  # which is UTF-8 as it stands, and spares two copies of a large file
        return content, None
    text = UnicodeDammit(content, user_encodings=["utf-8", "cp1252", "latin-1"])
    used = text.original_encoding or ""
    return (text.unicode_markup or "").encode(), None if used.startswith("utf") else used


def read_frame(frame: pd.DataFrame, choice: Choice) -> Table:
    named = any(name is not None and name not in frame.columns for name in frame.index.names)
    if named or (isinstance(frame.index, pd.DatetimeIndex) and frame.index.name is None):
        frame = frame.reset_index(allow_duplicates=True)
    columns = [_column(frame.iloc[:, number]) for number in range(frame.shape[1])]
    header = None if all(isinstance(name, int) for name in frame.columns) else list(map(str, frame.columns))
    return _unnested(Table("the DataFrame", header, columns, range(1, len(frame) + 1), "row"), choice)


def _column(values: "pd.Series[Any]") -> Column:
    if isinstance(values.dtype, pd.PeriodDtype):  # Arrow would keep only a period's number
        values = values.dt.start_time
    try:
        column = pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # mixed kinds, or integers past 64 bits
        column = pa.array(list(map(_text, values)), pa.string())
    return column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])


def _text(value: object) -> str:
    if isinstance(value, str):  # JSON can spell half an emoji, which UTF-8 cannot
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if value is None or value is pd.NA or value != value:
        return ""
    if isinstance(value, float) and abs(value) >= 1e15:
        return f"{value:.16E}"  # a spreadsheet keeps 15 digits, so this must not pass for a whole id
    return str(value).removesuffix(".0")


def _parquet(name: str, content: bytes, choice: Choice, limit: int | None) -> Table:
    try:
        file = parquet.ParquetFile(pa.BufferReader(content))
        read = file.read_row_group(0)[:limit] if limit and file.num_row_groups else file.read()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{name} is cut off or damaged ({error}). Get a new copy.") from error
    return _unnested(Table(name, read.column_names, read.columns, range(1, len(read) + 1), "row"), choice)


def _workbook(name: str, content: bytes, choice: Choice) -> Table:
    try:
        book = CalamineWorkbook.from_filelike(BytesIO(content))
        tabs = (book.get_sheet_by_name(title, load_merged_cells=False) for title in book.sheet_names)
        sheets = {tab.name: tab.to_python(skip_empty_area=False) for tab in tabs}
    except CalamineError as error:
        raise InputError(f"{name} is cut off, damaged or locked ({error}). Save it again.") from error
    heads = {title: [list(map(_text, row)) for row in rows[:HEAD_ROWS]] for title, rows in sheets.items()}
    layouts = {title: find_layout(head, choice) for title, head in heads.items()}
    merit = {title: (layout.roles, layout.width > 1) for title, layout in layouts.items()}
    best, *rivals = [title for title in sheets if merit[title] == max(merit.values())]
    if rivals and layouts[best].width > 1:
        raise InputError(
            f"{name} has several sheets that could hold the events: {', '.join([best, *rivals])}. "
            "Save the ones that you mean as files of their own."
        )
    rows = ((number, list(map(_text, row))) for number, row in enumerate(sheets[best], 1))
    return read_rows(f"{name}, sheet {best}" if len(sheets) > 1 else name, rows, layouts[best], "row")


def _json(name: str, content: bytes, choice: Choice, limit: int | None) -> Table:
    def decoded(text: str, line: int) -> Any:
        try:
            return _JSON.decode(text)
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(
                f"{name}, line {line + getattr(error, 'lineno', 1) - 1}: the JSON is cut off or damaged "
                f"({getattr(error, 'msg', 'nested too deeply')}). Each line must be one whole object."
            ) from error

    if content[:4096].lstrip().startswith(b"["):
        return _records(name, enumerate(decoded(content.decode(), 1), 1), "record", choice)
    lines = islice(enumerate(TextIOWrapper(BytesIO(content), encoding="utf-8"), 1), limit)
    return _records(
        name, ((n, decoded(line.rstrip(), n)) for n, line in lines if line.strip()), "line", choice
    )


def _unnested(table: Table, choice: Choice) -> Table:
    """`table`, or its events where a row holds a list of them."""
    header = table.header or []
    nested = [pa.types.is_nested(column.type) for column in table.columns]
    flat = {choice.role(name) for name, deep in zip(header, nested, strict=False) if not deep}
    if not header or not any(nested) or "item" in flat:
        return table
    batches = pa.table(list(table.columns), names=header).to_batches(BATCH)
    records = (record for batch in batches for record in batch.to_pylist())
    return replace(_records(table.name, enumerate(records, 1), table.unit, choice), remarks=table.remarks)


def _records(name: str, records: Iterable[tuple[int, Any]], unit: str, choice: Choice) -> Table:
    def events() -> Iterator[tuple[int, dict[str, Any]]]:
        for line, record in records:
            if not isinstance(record, dict):
                raise InputError(f"{name}, {unit} {line}: an event must be an object with named fields.")
            for event in _events(record, choice, f"{name}, {unit} {line}"):
                yield line, event

    lines: list[int] = []
    chunks: dict[str, list[Column]] = {}
    rest = events()
    while batch := list(islice(rest, BATCH)):
        for key in dict.fromkeys(key for _, event in batch for key in event):
            chunks.setdefault(key, [pa.nulls(len(lines), pa.string())])
        for key, chunk in chunks.items():
            chunk.append(pa.array([_text(event.get(key)) for _, event in batch], pa.string()))
        lines.extend(line for line, _ in batch)
    return Table(name, list(chunks), [pa.chunked_array(chunk) for chunk in chunks.values()], lines, unit)


def _events(record: dict[str, Any], choice: Choice, place: str) -> list[dict[str, Any]]:
    """The record itself, or one for each entry of its list of events. An inner object's keys get a dot."""
    flat: dict[str, Any] = {}
    lists: dict[str, list[Any]] = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": cell for inner, cell in value.items()}
        elif isinstance(value, list):
            lists[key] = value
        else:
            flat[key] = value
    if not lists or "item" in map(choice.role, flat):
        return [flat]
    holders = [
        key
        for key, entries in lists.items()
        if any("item" in map(choice.role, entry if isinstance(entry, dict) else [key]) for entry in entries)
    ]
    if len(holders) > 1:
        raise InputError(
            f"{place}: {' and '.join(holders)} each hold items. Export one list, with a type on each event."
        )
    if not holders:
        return [flat]
    entries = lists[holders[0]]
    if any(isinstance(entry, dict) for entry in entries):
        return [flat | (entry if isinstance(entry, dict) else {}) for entry in entries]
    beside = {key: values for key, values in lists.items() if len(values) == len(entries)}
    return [flat | {key: values[n] for key, values in beside.items()} for n in range(len(entries))]
