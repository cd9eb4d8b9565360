"""Each kind of file, told by its content and never by its name, as a Table."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from io import StringIO, TextIOWrapper
from itertools import accumulate, chain, islice
from typing import Any, TextIO
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from bs4 import UnicodeDammit
from pyarrow import parquet
from python_calamine import CalamineWorkbook

from gpan.core.errors import InputError
from gpan.core.memory import memory_limit
from gpan.ingest.delimited import HEAD_ROWS, block, find_layout, read_delimited, table_of
from gpan.ingest.names import Choice
from gpan.ingest.table import BATCH_ROWS, SAMPLE, Batch, Column, Table, is_list, list_lengths

HEAD_BYTES, ARROW_VALUES = 1 << 20, 1 << 20
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
"""Numbers stay as they were written: an id of 20 digits, a time with nine decimals."""


def read_table(name: str, stream: Any, choice: Choice) -> Table:
    """The table in one unpacked file. `stream` must be able to `peek` HEAD_BYTES."""
    head = stream.peek(HEAD_BYTES)[:HEAD_BYTES]
    if head.startswith(b"PAR1"):
        return _parquet(name, parquet.ParquetFile(stream))
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return _workbook(name, CalamineWorkbook.from_filelike(stream), choice)
    if re.match(rb"(\xef\xbb\xbf)?\s*<(\?xml|rss|feed)\s", head):
        stream.read(len(head) - len(head.lstrip()))  # XML allows nothing before its declaration
        return _of_records(name, enumerate(_feed_items(name, stream), 1), "item")
    end = len(head)
    while len(head) == HEAD_BYTES and end > 2 and not head[end - 2 : end].isascii():  # no half character
        end -= 2
    usual = ["utf-8", "cp1252", "latin-1"]
    encoding = choice.encoding or UnicodeDammit(head[:end], user_encodings=usual).original_encoding
    text = TextIOWrapper(stream, encoding, errors="replace", newline="\n" if b"\n" in head else "\r")
    start = text.read(4096).removeprefix("\ufeff")
    if "\0" in start:
        raise InputError(
            f"{name} has NUL bytes, so it is not text, Parquet, a workbook or an archive that gpan reads. "
            "Save it as CSV in UTF-8, or leave it out with --columns files=PATTERN."
        )
    if re.match(r"\s*(\{|\[\s*[{\]])", start):
        table = _json(name, start, text)
    else:
        table = read_delimited(name, text, start + block(name, text, HEAD_BYTES), choice)
    return replace(table, notes={"encoding": str(encoding)})


def read_frame(frame: pd.DataFrame) -> Table:
    named = any(name is not None and name not in frame.columns for name in frame.index.names)
    if named or (isinstance(frame.index, pd.DatetimeIndex) and frame.index.name is None):
        frame = frame.reset_index(allow_duplicates=True, names=None if named else "datetime")
    names = list(map(str, frame.columns))
    whole = pa.table([arrow_column(frame.iloc[:, n]) for n in range(len(names))], names=names)
    table = _arrow("the DataFrame", whole[:SAMPLE], lambda _: [whole])
    return replace(table, header=None) if all(isinstance(name, int) for name in frame.columns) else table


def arrow_column(values: "pd.Series[Any]") -> Column:
    if isinstance(values.dtype, pd.PeriodDtype):  # Arrow would keep only a period's number
        values = values.dt.start_time
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # mixed kinds, or integers past 64 bits
        return pa.array(list(map(_text, values)), pa.string())


def _text(value: object) -> str:
    if isinstance(value, str):  # JSON can spell half an emoji, which UTF-8 cannot
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if value is None or value is pd.NA or (isinstance(value, float) and value != value):
        return ""
    if isinstance(value, float) and abs(value) >= 1e15:
        return f"{value:.16E}"  # a spreadsheet keeps 15 digits, so this must not pass for a whole id
    return str(value).removesuffix(".0")


def _parquet(name: str, file: parquet.ParquetFile) -> Table:
    first = pa.Table.from_batches(islice(file.iter_batches(SAMPLE), 1), file.schema_arrow)
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    # A row may hold a long list, so a batch is sized by its values.
    lengths = (g.column(n).num_values // (g.num_rows or 1) for g in groups for n in range(g.num_columns))
    rows = 1 + ARROW_VALUES // max([1, *lengths])
    return _arrow(name, first, lambda names: file.iter_batches(rows, columns=names))


def _arrow(name: str, first: pa.Table, tables: Any) -> Table:
    """Arrow data as a Table. `tables` yields its rows in parts, given the top-level columns to keep."""
    leaves = [
        (n, *leaf)
        for n, field in enumerate(first.schema)
        for leaf in _leaves(field.name, first[n].combine_chunks())
    ]

    def read(columns: Sequence[int]) -> Iterator[Batch]:
        tops, row = list(dict.fromkeys(first.column_names[leaves[n][0]] for n in columns)), 1
        for table in tables(tops):
            own = [pa.chunked_array(table[table.column_names.index(top)]).combine_chunks() for top in tops]
            found = dict(chain.from_iterable(map(_leaves, tops, own)))
            yield Batch([found[leaves[n][1]] for n in columns], range(row, row + len(table)))
            row += len(table)

    return _nested(name, [leaf[1:] for leaf in leaves], read, "row")


def _leaves(name: str, column: Column) -> Iterator[tuple[str, Column]]:
    """An inner field's name gets a dot. A list of objects becomes a list for each of their fields."""
    if pa.types.is_struct(column.type):
        for field, inner in zip(column.type, column.flatten(), strict=True):
            yield from _leaves(f"{name}.{field.name}", inner)
    elif is_list(column) and pa.types.is_struct(column.type.value_type):
        offsets = np.append(0, list_lengths(column).cumsum())
        for path, values in _leaves(name, column.flatten()):
            yield path, pa.LargeListArray.from_arrays(offsets, values)
    else:
        yield name, column


def _nested(name: str, leaves: Sequence[tuple[str, Column]], read: Any, unit: str) -> Table:
    header, columns = zip(*leaves, strict=True) if leaves else ((), ())
    lists = frozenset(n for n, column in enumerate(columns) if is_list(column))
    entries = [pc.list_flatten(c, recursive=True) if is_list(c) else c for c in columns]
    return Table(name, header, entries, read, unit, lists)


def _workbook(name: str, book: CalamineWorkbook, choice: Choice) -> Table:
    tabs = (book.get_sheet_by_name(title, load_merged_cells=False) for title in book.sheet_names)
    sheets = {
        tab.name: [list(map(_text, row)) for row in tab.to_python(skip_empty_area=False)] for tab in tabs
    }
    layouts = {title: find_layout(rows[:HEAD_ROWS], choice) for title, rows in sheets.items()}
    score = {title: (layout.score[0], layout.width > 1) for title, layout in layouts.items()}
    best, *rivals = [title for title in sheets if score[title] == max(score.values())]
    if rivals and layouts[best].width > 1:
        raise InputError(
            f"{name} has several sheets that could be the one to read: {', '.join([best, *rivals])}. "
            "Save the ones that you mean as files of their own."
        )
    rows, others = list(enumerate(sheets[best], 1))[layouts[best].start :], sorted(sheets.keys() - {best})
    table = table_of(f"{name}, sheet {best}" if others else name, rows, layouts[best], "row")
    return replace(table, notes={"other sheets": ", ".join(others)} if others else None)


def _feed_items(name: str, stream: Any) -> Iterator[Any]:
    """The items of an RSS or Atom feed. Expat bounds the expansion of entities, and loads no outer ones."""
    found = False
    try:
        for _, element in ElementTree.iterparse(stream):
            if element.tag.rpartition("}")[2] in ("item", "entry") and len(element):
                found = True
                yield _fields(element)
                element.clear()
    except (ElementTree.ParseError, ValueError, LookupError, RecursionError) as error:
        raise InputError(f"{name} is XML that cannot be read ({error}). Export it again.") from None
    if not found:
        raise InputError(f"{name} is XML without the <item> or <entry> of a product feed. Save it as CSV.")


def _fields(element: ElementTree.Element) -> Any:
    """An element as JSON would hold it. Tags lose their namespace, and a repeated one is a list."""
    fields: dict[str, list[Any]] = {}
    for child in element:
        fields.setdefault(child.tag.rpartition("}")[2], []).append(_fields(child))
    if not fields or (element.text or "").strip():  # a description may hold markup
        return " ".join(element.itertext())
    return {tag: values if len(values) > 1 else values[0] for tag, values in fields.items()}


def _json(name: str, start: str, text: TextIO) -> Table:
    decode = ast.literal_eval if re.match(r"[\s\[]*\{'", start) else _JSON.decode  # as Python prints a dict

    def decoded(content: str, line: int) -> Any:
        try:
            return decode(content)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return line

    records: Iterator[tuple[int, Any]]
    if is_whole := re.match(r"\s*(\[|\{\s*\n)", start):  # an array, or an object over several lines
        content = start + text.read(most := memory_limit() // 32)
        if len(content) >= most or not isinstance(document := decoded(content, 1), list | dict):
            raise InputError(
                f"{name} is JSON that is cut off, damaged, over {most / 2**20:,.0f} MiB, or objects "
                "that are each spread over several lines. Write one object a line."
            )
        records = enumerate(document if isinstance(document, list) else [document], 1)
    else:
        blocks = chain([start + block(name, text, 1)], iter(lambda: block(name, text), ""))
        lines = enumerate(chain.from_iterable(StringIO(part, newline="") for part in blocks), 1)
        records = ((n, decoded(line, n)) for n, line in lines if line.strip())
    return _of_records(name, records, "record" if is_whole else "line")


def _of_records(name: str, records: Iterator[tuple[int, Any]], unit: str) -> Table:
    """Numbered objects as a Table. A record that is no object is a broken row."""
    first = list(islice(records, BATCH_ROWS // 10))
    flat = [_flattened(record) for _, record in first if isinstance(record, dict)]
    if first and not flat:
        raise InputError(
            f"{name}, line {first[0][0]}: the JSON is cut off, damaged or spread over several lines. "
            "Write one object a line, or one array of them."
        )
    depths: dict[str, int] = {}
    for key, value in chain.from_iterable(record.items() for record in flat):
        depths[key] = max(depths.get(key, 0), _depth(value))

    def column(rows: Sequence[dict[str, Any]], key: str) -> Column:
        return _texts([row.get(key) for row in rows], depths[key])

    def read(columns: Sequence[int]) -> Iterator[Batch]:
        rest = chain(first, records)
        while some := list(islice(rest, BATCH_ROWS)):
            rows = {line: _flattened(record) for line, record in some if isinstance(record, dict)}
            found = [column(list(rows.values()), list(depths)[n]) for n in columns]
            yield Batch(found, list(rows), [line for line, _ in some if line not in rows])

    samples = [(key, column([row for row in flat if row.get(key)][:SAMPLE], key)) for key in depths]
    return _nested(name, samples, read, unit)


def _depth(value: object) -> int:
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0


def _texts(cells: list[Any], depth: int) -> Column:
    """JSON's values as text, in lists of that depth. A value that is no list is a list of one."""
    if not depth:
        return pa.array(list(map(_text, cells)), pa.string())
    lists = [cell if isinstance(cell, list) else [cell] * (cell is not None) for cell in cells]
    return pa.ListArray.from_arrays([0, *accumulate(map(len, lists))], _texts([*chain(*lists)], depth - 1))


def _flattened(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """As `_leaves`, for one JSON object."""
    flat: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat |= _flattened(value, f"{prefix}{key}.")
        elif isinstance(value, list) and any(isinstance(entry, dict) for entry in value):
            entries = [_flattened(e, f"{prefix}{key}.") if isinstance(e, dict) else {} for e in value]
            flat |= {inner: [e.get(inner) for e in entries] for inner in dict.fromkeys(chain(*entries))}
        elif value != []:
            flat[f"{prefix}{key}"] = list(map(_text, value)) if isinstance(value, list) else value
    return flat
