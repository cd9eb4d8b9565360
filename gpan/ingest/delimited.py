"""Rows of cells: which separator, which row is the header, and the columns below it."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from io import StringIO
from itertools import chain, islice, pairwise
from typing import Any, TextIO

import pyarrow as pa
from pyarrow import csv as arrow_csv

from gpan.core.errors import InputError
from gpan.core.memory import memory_limit
from gpan.ingest.files import natural
from gpan.ingest.names import Choice
from gpan.ingest.table import BATCH_ROWS, SAMPLE, Batch, Table
from gpan.ingest.times import time_kind

SEPARATORS = ("\t", ";", ",", "|", "::", " ")
"""A tie goes to the earlier: a file with decimal commas splits evenly at its commas too."""
HEAD_ROWS, WIDEST, BLOCK, LONGEST_LINE = 100, 5000, 1 << 24, 1 << 22
Row = tuple[int, list[str]]
"""The line on which it starts, and its cells."""

csv.field_size_limit(LONGEST_LINE)  # a review's text can pass the default of 128 KiB


@dataclass(frozen=True)
class Layout:
    header: list[str] | None
    start: int
    """How many rows come before the first event."""
    width: int
    score: tuple[int, float] = 0, 0
    """How many roles the header names, and the share of the rows below it that have `width` cells."""
    is_sequence: bool = False
    """Whether the last column takes all further cells of a line."""


def find_layout(rows: Sequence[list[str]], choice: Choice) -> Layout:
    """The header is the row that names the most roles, above the second event. Rows above it are titles."""
    filled = {n: row for n, row in enumerate(rows) if any(map(str.strip, row))}
    widths = Counter(len(row) for row in reversed(filled.values()))
    if not widths:
        return Layout(None, len(rows), 0)
    width = widths.most_common(1)[0][0]
    places = choice.places()
    timed = [n for n, row in filled.items() if any(time_kind([cell.strip()]) for cell in row[:100])]
    events = [n for n in timed if len(rows[n]) == width > 2 and all(rows[n])]
    second_event = events[1] if len(events) > 1 else len(rows)
    above = [n for n in filled if n not in timed and n < second_event]
    if places:  # then words in the other columns, or words that come again, are data
        roles = Counter({n: 2 for n in above[:20] if _names_columns(rows[n], rows[n + 1 :], places, choice)})
    else:
        roles = Counter({n: len({choice.role(c[:100]) for c in rows[n][:WIDEST]} - {None}) for n in above})
    top = max(filled, key=roles.__getitem__)
    if roles[top] < 2:
        top = next((n for n, row in filled.items() if sum(map(bool, row)) >= min(2, width)), top)
    has_header = roles[top] > 0 or not (places or width == 1 or re.search(r"\d", "".join(rows[top])))
    width = len(rows[top]) if has_header else width
    below = [row for n, row in filled.items() if n >= top + has_header]
    regular = sum(len(row) == width for row in below) / max(1, len(below))
    score = roles[top], regular
    if has_header:
        return Layout([cell.strip() for cell in rows[top]], top + 1, width, score)
    last = max(places, default=1)
    told = choice.named.get("items") == str(last + 1) and max(widths) > last + 1
    ragged = not places and not timed and len(widths) > 2
    if told or (ragged and all(natural(a[0]) < natural(b[0]) for a, b in pairwise(below))):
        return Layout(None, min(filled), last + 1, score, is_sequence=True)
    if ragged and regular <= 0.5:  # sequences, whose first cell may be an item as well as an id
        return Layout(None, min(filled), 1, score, is_sequence=True)
    return Layout(None, top, width, score)


def read_delimited(name: str, text: TextIO, head: str, choice: Choice) -> Table:
    """The table in `text`, whose first `block` has been read as `head`."""
    if re.match(r"\s*\d+:\s*[\r\n]", head):
        raise InputError(
            f"{name} has a block of rows for each item, under a line with its id, as the Netflix Prize's "
            "files do. Write the item on every row."
        )
    marks = [mark for mark in SEPARATORS if mark in head or mark in (",", " ")]
    firsts = {m: list(islice(_split(name, _lines(head), m, 1, strict=False), HEAD_ROWS)) for m in marks}
    layouts = {mark: find_layout([cells for _, cells in rows], choice) for mark, rows in firsts.items()}
    splitting = [mark for mark in marks if mark != " " and layouts[mark].width > 1]
    # Spaces separate only where nothing else does: names and dates have spaces of their own.
    if not splitting and (layouts[" "].score[0] > 1 or not layouts[" "].header) and layouts[" "].width > 1:
        splitting = [" "]
    mark = max(splitting, key=lambda mark: layouts[mark].score, default=",")
    layout, rows = layouts[mark], firsts[mark][layouts[mark].start :]

    def read(columns: Sequence[int]) -> Iterator[Batch]:
        line = rows[0][0] if rows else 1 + HEAD_ROWS
        rest = head[sum(map(len, islice(_lines(head), line - 1))) :]
        yield Batch([], [], remarks=layout.start - bool(layout.header))
        while part := rest or block(name, text):
            rest, batch = "", _regular(part, mark, layout, columns, line)
            if batch:
                line += len(batch.lines)
                yield batch
                continue
            lines = list(_lines(part))
            # A row that the block cuts in two is finished from `text`.
            split = _split(name, chain(lines, iter(text.readline, "")), mark, line, until=line + len(lines))
            line = yield from batches_of(split, layout, columns, line)

    return replace(table_of(name, rows, layout), read=read)


def table_of(name: str, rows: Sequence[Row], layout: Layout, unit: str = "line") -> Table:
    """The table of `rows`, which are those below the header."""
    width = min(layout.width, WIDEST)
    first = next(batches_of(rows[:SAMPLE], layout, range(width), 1), None)
    samples = first.columns if first else [pa.array([], pa.string())] * width
    lists = frozenset([layout.width - 1] * layout.is_sequence)
    samples = [column.flatten() if n in lists and first else column for n, column in enumerate(samples)]
    return Table(
        name, layout.header, samples, lambda columns: batches_of(rows, layout, columns, 1), unit, lists
    )


def block(name: str, text: TextIO, size: int | None = None) -> str:
    """The next `size` characters, and the rest of their last line.

    By default as many as memory allows: every core may hold a block, and tiny rows take far more once parsed.
    """
    size = size or min(BLOCK, max(BLOCK // 16, memory_limit() // (256 * pa.cpu_count())))
    part, end = text.read(size), text.readline(LONGEST_LINE)
    if len(end) == LONGEST_LINE:
        raise InputError(f"{name} has a line of over {LONGEST_LINE:,} characters, so it is no table.")
    return part + end


def batches_of(rows: Iterable[Row], layout: Layout, columns: Sequence[int], line: int) -> Any:
    """The general reader. It returns the line after the last row's."""
    rest, width = iter(rows), layout.width
    named = max((n + 1 for n, name in enumerate(layout.header or ()) if name), default=width)
    while some := list(islice(rest, BATCH_ROWS)):
        kept: list[Any] = []
        lines, broken = [], []
        for number, cells in some:
            if not any(map(str.strip, cells)) or (len(cells) != width and cells[0].startswith("#")):
                continue
            if layout.is_sequence and len(cells) >= width - 1:
                kept.append([*cells[: width - 1], list(filter(None, cells[width - 1 :]))])
            elif len(cells) >= named and not any(map(str.strip, cells[width:])):
                kept.append(cells + [""] * (width - len(cells)))
            else:
                broken.append(number)
                continue
            lines.append(number)
        kinds = [
            pa.list_(pa.string()) if layout.is_sequence and n == width - 1 else pa.string() for n in columns
        ]
        found = [pa.array([cells[n] for cells in kept], kind) for n, kind in zip(columns, kinds, strict=True)]
        yield Batch(found, lines, broken, len(some) - len(lines) - len(broken))
        line = number + 1 + len(re.findall("\r\n|\r|\n", "".join(cells)))
    return line


def _regular(part: str, mark: str, layout: Layout, columns: Sequence[int], line: int) -> Batch | None:
    """The fast reader, for a block with one row a line and as many cells in each."""
    content = (part.replace("::", "\t") if mark == "::" else part).encode()
    names, mark = [str(n) for n in range(layout.width)], mark.replace("::", "\t")
    wanted = dict.fromkeys(map(str, columns), pa.string())
    with suppress(pa.ArrowInvalid):
        table = arrow_csv.read_csv(
            pa.py_buffer(content),
            arrow_csv.ReadOptions(column_names=names, block_size=LONGEST_LINE),
            arrow_csv.ParseOptions(delimiter=mark, ignore_empty_lines=False),
            arrow_csv.ConvertOptions(column_types=wanted, include_columns=list(wanted), check_utf8=False),
        )
        # A quote that spans lines could swallow rows, and Arrow misses one that follows a space.
        doubtful = b'"' in content and (
            content.count(b"\n") + (not content.endswith(b"\n")) != len(table)
            or content.count(b'"', content.rfind(b"\n", 0, -1) + 1) % 2
            or f'{mark} "'.encode() in content
        )
        if not (doubtful or layout.is_sequence):
            return Batch([c.combine_chunks() for c in table.columns], range(line, line + len(table)))
    return None


def _lines(text: str) -> Iterator[str]:
    return iter(StringIO(text, newline=""))


def _split(
    name: str, lines: Iterable[str], mark: str, line: int, *, until: float = float("inf"), strict: bool = True
) -> Iterator[Row]:
    """The rows that start before the line `until`."""
    source: list[str] = []

    def remembered() -> Iterator[str]:
        for text in lines:
            source.append(text.replace("::", "\t") if mark == "::" else text)
            yield source[-1]

    dialect: dict[str, Any] = {"delimiter": mark.replace("::", "\t"), "skipinitialspace": True}
    reader = csv.reader(remembered(), **dialect)
    try:
        while line < until and (cells := next(reader, None)) is not None:
            if strict and len(source) > 1:  # it must close its quotes, and hold prose and not further rows
                next(csv.reader(source, **dialect, strict=True))
                if all(text.count(mark) == len(cells) - 1 > 0 and f"{mark} " not in text for text in source):
                    raise csv.Error
            yield line, cells
            line += len(source)
            source.clear()
    except csv.Error:
        if strict:
            raise InputError(
                f"{name}, line {line}: a quote is opened and not closed. Close or remove it."
            ) from None


def _names_columns(row: list[str], below: Sequence[list[str]], places: Sequence[int], choice: Choice) -> bool:
    """Whether a row is the header of the columns that the user gave by number."""
    own, *rest = (["".join(cells[n : n + 1]).strip() for n in places] for cells in (row, *filter(any, below)))
    numeric = [all(re.search(r"\d", cell) for cell in column[:5]) for column in zip(*rest, strict=True)]
    words = all(own) and not re.search(r"\d", "".join(own))
    has_time = any(time_kind([cell]) for cells in below[:1] for cell in cells)
    typed = has_time or "time" in choice.named or "rating" in choice.named
    over_numbers = bool(rest) and (any(numeric) if typed else all(numeric))
    return words and (all(map(choice.role, own)) or over_numbers)
