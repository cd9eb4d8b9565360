"""The rows of an item table's files, or of a log that describes its own items."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.errors import InputError
from gpan.core.memory import memory_limit
from gpan.ingest.columns import Roles, find_roles
from gpan.ingest.events import Data, source_name
from gpan.ingest.files import list_files
from gpan.ingest.formats import read_frame
from gpan.ingest.ids import id_texts
from gpan.ingest.names import Choice, plain, usual
from gpan.ingest.parse import reporting_damage, tables_in
from gpan.ingest.table import BadCell, Column, Table, as_text, is_filled, is_list

MEMORY_SHARE = 0.2
ID_NAMES = ("id", "key", "code", "ref", "reference", "handle")
_HEADINGS = (*ID_NAMES, "title", "name", "description", "category", "categories", "brand", "price", "tags")


class TableChoice(Choice):
    """Also knows the usual headings of an item table, by which its header is told from a title above it."""

    def role(self, name: str) -> str | None:
        return super().role(name) or (plain(name) if plain(name) in _HEADINGS else None)


@dataclass(frozen=True)
class ItemRows:
    """An item table's cells, before its columns are told apart."""

    columns: dict[str, Column]
    """By name."""
    origin: NDArray[np.int64]
    """[rows, 2]: each one's file among the `sources`, and its line there."""
    sources: Sequence[str]
    broken: Sequence[str] = ()
    """The places of the rows that were left out for their number of cells."""
    log_item: str | None = None
    """If the rows are events: the item's column. The other columns that have a role are left out."""
    parent: str | None = None
    """The column that a product's variants share."""
    level: str = ""
    products: frozenset[str] = frozenset()
    """These two are an `ItemTable`'s."""
    notes: Mapping[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.origin)

    def __getitem__(self, rows: NDArray[np.int64]) -> Self:
        columns = {label: cells.take(rows) for label, cells in self.columns.items()}
        return replace(self, columns=columns, origin=self.origin[rows])

    def with_columns(self, columns: Mapping[str, Column]) -> Self:
        return replace(self, columns={**self.columns, **columns})

    def named(self, names: Iterable[str]) -> list[str]:
        """The columns that have these plain names, in the names' order."""
        return [label for name in names for label in self.columns if plain(label) == name]

    def ids(self, label: str) -> NDArray[np.object_]:
        """A column, read as the log's ids are, with "" for a missing one."""
        try:
            return id_texts(self.columns[label], marks_are_ids=False)
        except BadCell as bad:
            raise InputError(f"{self.place(bad.row)}: the cell in {label} {bad}") from None

    def place(self, row: int) -> str:
        """A row's file and line, for a message."""
        return f"{self.sources[self.origin[row, 0]]} {self.origin[row, 1]}"


def is_id_name(label: str) -> bool:
    return usual(label)[0] == "item" or plain(label) in (*ID_NAMES, "variantsid")


def read_rows(data: Data, choice: Choice, *, is_the_log: bool) -> ItemRows:
    """All of `data`'s rows. Of the log's `choice`, another file takes the item's name and the encoding."""
    name, budget = source_name(data), MEMORY_SHARE * memory_limit()
    if not is_the_log:
        named = {role: own for role, own in choice.named.items() if role == "item" and not own.isdigit()}
        choice = TableChoice(named, encoding=choice.encoding)
    parts: dict[str, list[Column]] = {}
    origins, sources, broken, log_item = [], [], [], None
    for table in _tables(data, choice):
        if not table.first_rows:
            continue
        roles = _event_roles(table, choice, is_the_log)
        log_item = table.label(roles.pop("item")) if roles else None
        used = [n for n in range(len(table.first_rows)) if n not in roles.values()]
        labels = [table.label(n) for n in used]
        if parts and set(labels) != parts.keys():
            odd = min(parts.keys() ^ set(labels))[:60]
            raise InputError(f"Not all the files of {name} have the column {odd!r}. Make them alike.")
        sources.append(f"{table.name}, {table.unit}")
        with reporting_damage(table.name):
            for batch in table.read(used):
                broken += [f"{sources[-1]} {line}" for line in batch.broken]
                lines = np.asarray(batch.lines, int)
                origins.append(np.stack([np.full_like(lines, len(sources) - 1), lines], 1))
                named_cells = zip(labels, batch.columns, strict=bool(batch.lines))
                for label, cells in _by_name(table.name, named_cells).items():
                    parts.setdefault(label, []).append(cells)
                if (budget := budget - sum(cells.nbytes for cells in batch.columns)) < 0:
                    raise InputError(
                        f"{name} is past the limit of {MEMORY_SHARE * memory_limit() / 2**30:.1f} GiB for an "
                        "item table, a fifth of the memory that this process may use. Leave out some columns."
                    )
    if not sum(map(len, origins)):
        cause = f": {broken[0]} has not as many cells as the header" if broken else ""
        raise InputError(f"{name} has no rows of items{cause}. Export it again.")
    columns = {label: _joined(parts.pop(label)) for label in list(parts)}
    return ItemRows(columns, np.concatenate(origins), sources, broken, log_item)


def _by_name(file: str, columns: Iterable[tuple[str, Column]]) -> dict[str, Column]:
    """Two columns of one name are one if no row fills both, as with JSON keys that differ by a space."""
    found: dict[str, Column] = {}
    for label, cells in columns:
        if label in found:
            filled = is_filled(cells)
            if (filled & is_filled(found[label])).any():
                raise InputError(f"{file} has two columns named {label[:60]!r}. Rename one.")
            cells = _joined([found[label], cells]).take(np.arange(len(cells)) + len(cells) * filled)
        found[label] = cells
    return found


def _tables(data: Data, choice: Choice) -> Iterable[Table]:
    if isinstance(data, pd.DataFrame):
        return [read_frame(data.apply(_tensors_as_arrays) if len(data) else data)]
    return tables_in(list_files(data), choice)


def _tensors_as_arrays(column: "pd.Series[Any]") -> "pd.Series[Any]":
    if column.dtype != object or not any(isinstance(cell, Tensor) for cell in column.dropna().iloc[:1]):
        return column
    return column.map(lambda cell: cell.detach().float().cpu().numpy(), na_action="ignore")


def _event_roles(table: Table, choice: Choice, is_the_log: bool) -> Roles:
    """The roles of a log's columns; none if the table is no log."""
    roles: Roles = {}
    for task in ("topn", "sessions") if table.header or is_the_log else ():
        with suppress(InputError):
            roles |= find_roles(table, task, choice)
    has_events = "item" in roles and roles.keys() & {"session", "user"} and (is_the_log or "time" in roles)
    return roles if has_events else {}


def _joined(parts: Sequence[Column]) -> Column:
    """One column, of text if its files differ in its type."""
    if len({part.type for part in parts}) > 1 or pa.types.is_dictionary(parts[0].type):
        lists = all(map(is_list, parts))
        parts = [part.cast(pa.large_list(pa.string())) if lists else as_text(part) for part in parts]
    return parts[0] if len(parts) == 1 else pa.concat_arrays(parts)
