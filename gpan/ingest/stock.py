"""A file of items to allow or exclude -> their ids. The model's own ids tell which column holds them."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from io import BufferedReader, BytesIO

from gpan.core.dataset import Vocabulary
from gpan.core.errors import InputError, redact_url
from gpan.core.ids import as_ids
from gpan.ingest.files import members
from gpan.ingest.formats import HEAD_BYTES, read_table
from gpan.ingest.ids import check_zeros, count_known, id_texts
from gpan.ingest.item_rows import TableChoice, is_id_name
from gpan.ingest.names import plain, usual
from gpan.ingest.parse import reporting_damage
from gpan.ingest.table import MARKS, BadCell, Column, Table, as_text, is_list
from gpan.items.table import TRUTHS, folded
from gpan.locations import read_bytes

_STOCK_COLUMN = re.compile(
    r"qty|quantity|stock|availab|inventory|onhand|soldout|bestand|^(units|menge|anzahl)$"
)
_SOLD_OUT = re.compile(r"out.?of.?stock|sold.?out|unavailable|ausverkauft")
_NONE_LEFT = re.compile(rf"-.*|0+([.,]0+)?|{_SOLD_OUT.pattern}")
_REMEDY = "Write one id a line, or a table whose ids are in a column named sku."


class _StockChoice(TableChoice):
    """Also knows the headings of stock levels, and the empty one of a frame's index."""

    def role(self, name: str) -> str | None:
        return super().role(name) or ("other" if not name or _STOCK_COLUMN.search(plain(name)) else None)


def read_stock(file: str, known: Vocabulary) -> list[str]:
    """The ids in a list or a table. Unless it has none at all, some must be `known`."""
    name = redact_url(file)
    with reporting_damage(name):
        found = members(name, BufferedReader(BytesIO(read_bytes(file))), None)
        parts = [(member, stream.read()) for member, stream in found if stream]
    ids = [item for member, content in parts for item in _ids_in(member, content, known)]
    check_zeros(name, ids, known)
    check_some_known(name, ids, known)
    return ids


def check_some_known(name: str, ids: list[str], known: Vocabulary) -> None:
    if ids and not count_known(ids, known):
        raise InputError(
            f"No id in {name} is an item of the model: the list has {ids[0][:60]!r}, and the model has "
            f"{known.ids[0][:60]!r}. Spell them alike."
        )


def _ids_in(name: str, content: bytes, known: Vocabulary) -> list[str]:
    """Its table's ids, or its whole lines if more of those are items: an id may hold a comma or a space."""
    text = content.decode("utf-8-sig", errors="replace")
    with suppress(ValueError, RecursionError):
        if isinstance(array := json.loads(text), list):
            return as_ids(array, name)
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if lines and is_id_name(lines[0]) and not count_known(lines[:1], known):
        del lines[0]
    listed = count_known(lines, known)
    if listed == len(set(lines)):
        return lines
    if not listed and lines[0].startswith("<"):
        raise InputError(f"{name} is a web page or XML, and no list of items. {_REMEDY}")
    try:
        with reporting_damage(name):
            table = read_table(name, BufferedReader(BytesIO(content), HEAD_BYTES), _StockChoice())
            ids = _id_column(table, known)
    except InputError:
        if 2 * listed < len(set(lines)):
            raise
        return lines
    return lines if listed > count_known(ids, known) else ids


def _id_column(table: Table, known: Vocabulary) -> list[str]:
    """The column with the most items. One that is not named like an id must be plainly the only one."""
    columns = _columns(table)
    labels = [table.label(n) for n in columns]
    named = [n for n, label in enumerate(labels) if is_id_name(label)]
    if table.header and not named:  # then the first row may be no header
        columns = {n: [labels[n]] * count_known([labels[n]], known) + own for n, own in columns.items()}
    named.sort(key=lambda n: (usual(labels[n])[0] != "item", usual(labels[n])[1]))
    counts = {n: count_known(columns[n], known) for n in named or columns}
    best = max(counts, key=counts.__getitem__, default=0)
    if not (named or (len(columns) == 1 and not table.header)):
        rival = max((count for n, count in counts.items() if n != best), default=0)
        if counts.get(best, 0) < max(2, 2 * rival):
            raise InputError(f"No one column of {table.name} is plainly the model's items. {_REMEDY}")
    for n, cells in columns.items():
        label = labels[n] if table.header or not _may_be_quantities(cells) else "quantity"
        if n not in (best, *named) and _has_mixed_stock(label, set(map(folded, set(cells)))):
            raise InputError(
                f"By its column {labels[n][:60]!r}, {table.name} has items that are in stock and items that "
                "are not, and a list applies to all of its rows. Keep only the rows that you mean."
            )
    if not columns[best] and any(columns.values()):
        raise InputError(f"{table.name} has no id in its column {labels[best][:60]!r}. {_REMEDY}")
    return columns[best]


def _may_be_quantities(cells: list[str]) -> bool:
    """Whether they are whole numbers, and not those of the rows."""
    return all(map(str.isdigit, cells)) and cells != list(map(str, range(len(cells))))


def _has_mixed_stock(label: str, cells: set[str]) -> bool:
    """Whether a column, known by its name or by its words, has some items in stock and others not."""
    if not _STOCK_COLUMN.search(plain(label)):  # a status such as `discontinued` is no stock
        in_stock = any(TRUTHS.get(cell) or cell == "available" for cell in cells)
        return in_stock and any(map(_SOLD_OUT.fullmatch, cells))
    cells = {cell for cell in cells.difference(MARKS.to_pylist()) if not cell.startswith("#")}  # as #VALUE!
    return len({bool(_NONE_LEFT.fullmatch(cell)) or TRUTHS.get(cell) is False for cell in cells}) > 1


def _columns(table: Table) -> dict[int, list[str]]:
    """Each column's filled cells."""
    columns: dict[int, list[str]] = {n: [] for n in range(len(table.first_rows))}
    for batch in table.read(list(columns)):
        if batch.broken:
            raise InputError(f"{table.name}, {table.unit} {batch.broken[0]} has too few or too many cells.")
        for n, cells in enumerate(batch.columns):
            columns[n] += filter(None, _as_ids(cells.flatten() if is_list(cells) else cells))
    return columns


def _as_ids(cells: Column) -> Iterable[str]:
    """A column of titles or prices need not pass for ids, and stays as it is."""
    with suppress(BadCell):
        return id_texts(cells, marks_are_ids=True)
    return map(str.strip, as_text(cells).to_pylist())
