"""The fast path for delimited text: one row a line, and as many cells in each."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pyarrow as pa
from pyarrow import csv

from gpan.ingest.table import Column, joined

PIECE = 1 << 22
"""Bytes parsed at a time. A piece's text is soon freed, so the next one needs no fresh memory."""


def read_regular(content: bytes, mark: str, skip: int, width: int) -> list[Column] | None:
    """The columns below the first `skip` lines, or None if the file is not that regular."""
    names, edges = [str(n) for n in range(width)], [0]
    while edges[-1] < len(content):
        edges.append(content.find(b"\n", edges[-1] + PIECE) + 1 or len(content))

    def read(span: tuple[int, int]) -> list[Column]:
        start, end = span
        table = csv.read_csv(
            pa.py_buffer(content)[start:end],
            csv.ReadOptions(
                use_threads=False, block_size=2 * PIECE, skip_rows=0 if start else skip, column_names=names
            ),
            csv.ParseOptions(delimiter=mark, ignore_empty_lines=False),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
        if content.find(b'"', start, end) >= 0:
            _check_quotes(content[start:end], mark, len(table) + (0 if start else skip))
        return [_narrowed(column.combine_chunks()) for column in table.columns]

    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        try:
            pieces = list(pool.map(read, pairwise(edges))) if width else []
        except ValueError:
            return None
    return [joined(chunks) for chunks in zip(*pieces, strict=True)]


def _check_quotes(piece: bytes, mark: str, rows: int) -> None:
    """A quote that spans lines could swallow rows, and Arrow misses one that follows a space."""
    ends = piece.count(b"\n") + (not piece.endswith(b"\n"))
    if ends != rows or piece.count(b'"', piece.rfind(b"\n", 0, -1) + 1) % 2 or f'{mark} "'.encode() in piece:
        raise ValueError


def _narrowed(text: Column) -> Column:
    """`text` as integers if they spell exactly the same, which `007` does not. They are far faster."""
    try:
        text[:100].cast(pa.int64())
        numbers = text.cast(pa.int64())
    except pa.ArrowInvalid:
        return text
    _, offsets, letters = text.buffers()
    starts = np.frombuffer(offsets, np.int32, len(text) + 1)
    signed_or_zero = np.flatnonzero(np.frombuffer(letters, np.uint8).take(starts[:-1]) <= ord("0"))
    return text if (starts[signed_or_zero + 1] - starts[signed_or_zero] > 1).any() else numbers
