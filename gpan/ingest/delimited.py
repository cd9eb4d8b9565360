"""Rows of cells: which separator, which row is the header, and the columns below it."""

import csv
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from io import BytesIO, StringIO, TextIOWrapper
from itertools import islice

import pyarrow as pa

from gpan.core.errors import InputError
from gpan.ingest.names import Choice
from gpan.ingest.regular import read_regular
from gpan.ingest.table import Table
from gpan.ingest.times import is_time

SEPARATORS = ("\t", ";", ",", "|", "::", " ")
"""A tie goes to the earlier: a file with decimal commas splits evenly at its commas too."""
HEAD_ROWS, HEAD_BYTES, BATCH = 100, 1 << 20, 50_000
_GAPS = ("null", "na", "n/a", "nan", "nat", "none", "\\n")
Row = tuple[int, list[str]]
"""The line on which it starts, and its cells."""

csv.field_size_limit(1 << 27)  # a review's text can pass the default of 128 KiB


@dataclass(frozen=True)
class Layout:
    header: list[str] | None
    start: int
    """How many rows come before the first event."""
    width: int
    roles: int
    """How many roles the header's names cover."""
    even: float
    """The share of the first rows that have `width` cells."""
    titles: int


def find_layout(rows: Sequence[list[str]], choice: Choice) -> Layout:
    """The header is the first row that names the most roles; whatever stands above it is a title."""
    filled = [n for n, row in enumerate(rows) if _filled(row)]
    if not filled:
        return Layout(None, len(rows), 0, 0, 0, 0)
    width = Counter(len(rows[n]) for n in reversed(filled)).most_common(1)[0][0]
    places = [int(given) - 1 for given in choice.named.values() if given.isdigit()]
    sure = {n for n in filled if any(map(is_time, rows[n])) or _is_event(rows[n], rows[n + 1 :], places)}
    events = [n for n in filled if n in sure and _filled(rows[n]) == len(rows[n]) == width > 2]
    above = [n for n in filled if n not in sure and (len(events) < 2 or n < events[1])]
    roles = Counter({n: len({choice.role(cell[:100]) for cell in rows[n]} - {None}) for n in above})
    top = max(filled, key=roles.__getitem__)
    if roles[top] < 2:
        top = next((n for n in filled if _filled(rows[n]) >= min(2, width)), filled[0])
    below = [rows[n] for n in filled if n > top]
    named = roles[top] >= 2 or (top not in sure and _is_header(rows[top], below, roles[top], places, choice))
    width = len(rows[top]) if named else width
    even = sum(len(row) == width for row in below) / max(1, len(below))
    header = [cell.strip() for cell in rows[top]] if named else None
    return Layout(header, top + named, width, roles[top] if named else 0, even, filled.index(top))


def read_delimited(name: str, content: bytes, choice: Choice, limit: int | None = None) -> Table:
    """`content` is UTF-8. With a `limit`, only that many rows are read."""
    head = content[:HEAD_BYTES].decode(errors="ignore")
    layouts = {}
    for mark in SEPARATORS:
        lines = StringIO(head.replace("::", "\t") if mark == "::" else head, newline="")
        reader = csv.reader(lines, delimiter=mark.replace("::", "\t"), skipinitialspace=True)
        layouts[mark] = find_layout(list(islice(reader, HEAD_ROWS)), choice)
    splitting = [mark for mark in SEPARATORS[:-1] if layouts[mark].width > 1]
    # Spaces separate only where nothing else does: names and dates have spaces of their own.
    if not splitting and (layouts[" "].roles > 1 or layouts[" "].width > 2 or len(choice.named) > 1):
        splitting = [" "]
    mark = max(splitting, key=lambda mark: (layouts[mark].roles, layouts[mark].even), default=",")
    layout = layouts[mark]
    if mark == "::":
        content, mark = content.replace(b"::", b"\t"), "\t"
    above = islice(split_rows(name, content, mark), layout.start + 1)
    one_a_line = all(line == number for number, (line, _) in enumerate(above, 1))
    if limit is None and one_a_line and (columns := read_regular(content, mark, layout.start, layout.width)):
        below = range(layout.start + 1, layout.start + 1 + len(columns[0]))
        return Table(name, layout.header, columns, below, remarks=layout.titles)
    return read_rows(name, islice(split_rows(name, content, mark), limit), layout)


def split_rows(name: str, content: bytes, mark: str) -> Iterator[Row]:
    source: list[str] = []

    def lines() -> Iterator[str]:
        for text in TextIOWrapper(BytesIO(content), encoding="utf-8", newline=""):
            source.append(text)
            yield text

    line = 1
    try:
        for cells in csv.reader(lines(), delimiter=mark, skipinitialspace=True):
            if len(source) > 1:
                _check_quote(source, len(cells), mark)
            yield line, cells
            line += len(source)
            source.clear()
    except csv.Error:
        raise InputError(
            f"{name}, line {line}: a quote is opened and not closed. Close or remove it."
        ) from None


def read_rows(name: str, rows: Iterable[Row], layout: Layout, unit: str = "line") -> Table:
    lines, remarks, width = array("q"), layout.titles, layout.width
    chunks: list[list[pa.Array]] = [[] for _ in range(width)]
    rest = islice(rows, layout.start, None)
    while batch := list(islice(rest, BATCH)):
        kept = []
        for line, cells in batch:
            if len(cells) != width and not _filled(cells):
                continue
            if len(cells) != width and cells[0].startswith("#"):
                remarks += 1
                continue
            if len(cells) != width and (_filled(cells[width:]) or _lacks(cells, layout)):
                raise InputError(
                    f"{name}, {unit} {line}: expected {width} cells and found {len(cells)}. The row is cut "
                    "off, is no event, or has a separator inside a value that needs quotes."
                )
            kept.append(cells + [""] * (width - len(cells)))
            lines.append(line)
        for number, chunk in enumerate(chunks):
            chunk.append(pa.array([cells[number] for cells in kept], pa.string()))
    columns = [pa.chunked_array(chunk, pa.string()) for chunk in chunks]
    return Table(name, layout.header, columns, lines, unit, remarks)


def _lacks(cells: list[str], layout: Layout) -> bool:
    """Whether a short row lacks more than the cells under a header's trailing separators."""
    return len(cells) < layout.width and (not layout.header or bool(_filled(layout.header[len(cells) :])))


def _check_quote(lines: list[str], width: int, mark: str) -> None:
    """A row of several lines must close its quotes properly, and hold prose and not further rows."""
    next(csv.reader(lines, delimiter=mark, skipinitialspace=True, strict=True))
    if all(line.count(mark) == width - 1 > 0 and f"{mark} " not in line for line in lines):
        raise csv.Error


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_event(row: list[str], below: Sequence[list[str]], places: Sequence[int]) -> bool:
    """Whether a row has, in a column that the user gave by number, what no header has.

    That is a number, a mark for a gap, or a cell that a later event has too.
    """
    for place in (place for place in places if 0 <= place < len(row) and row[place].strip()):
        cell = row[place]
        again = (other for other in below if other[place : place + 1] == [cell])
        if _is_value(cell) or cell.strip().lower() in _GAPS or any(other[1:] != row[1:] for other in again):
            return True
    return False


def _is_header(
    row: list[str], below: Sequence[list[str]], roles: int, places: Sequence[int], choice: Choice
) -> bool:
    """Whether a first row with hardly a known name is a header: it has words where the next has values."""
    if any(map(_is_value, row)) or roles or not below:
        return bool(roles) and not any(map(_is_value, row))
    if places:  # an id may be a word in one row and a number in the next; a time or a rating may not
        first, *rest = (["".join(cells[n : n + 1]).strip() for n in places] for cells in (row, *below))
        typed = any(map(is_time, below[0])) or ("rating" in choice.named and any(map(_is_value, below[0])))
        words = not re.search(r"\d", "".join(first))
        return all(first) and (typed or (words and all(re.search(r"\d", c) for cells in rest for c in cells)))
    return len(row) > 1 and any(map(_is_value, below[0]))


def _is_value(cell: str) -> bool:
    return bool(re.fullmatch(r"\s*-?\d[\d.,]*\s*", cell)) or is_time(cell)
