"""The columns that have a role, joined over all files, and the way back from a cell to its line."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpan.core.errors import InputError
from gpan.ingest.columns import CLOCK, Roles, find_roles
from gpan.ingest.ids import check_letters, without_points
from gpan.ingest.names import Choice
from gpan.ingest.table import BadCell, Column, Table, flags, joined, tidy

_IDS = ("session", "user", "item")
_REMEDIES = {
    "item": ", or keep only the events that have one with data.event_types",
    "session": ", or make sessions from visitors with --columns session=none",
    "time": ", or use the order of the rows with --columns time=none",
}


@dataclass(frozen=True)
class Cells:
    parts: Sequence[tuple[Table, Roles]]
    columns: Mapping[str, Column]
    kept: NDArray[np.int64] | None = None
    """The rows of `parts` that are still here, if not all."""

    @classmethod
    def gather(
        cls, name: str, tables: Sequence[Table], task: str, choice: Choice
    ) -> tuple[Self, dict[str, str]]:
        """The cells of all `tables` without empty rows and repeated headers, and notes on that."""
        empty = [_rows_like(table, [""] * len(table.columns)) for table in tables]
        filled = [(table, blank) for table, blank in zip(tables, empty, strict=True) if not blank.all()]
        parts = [(table, find_roles(table, task, choice)) for table, _ in filled]
        headers = [_rows_like(table, table.header or []) for table, _ in filled]
        filler = [blank | again for (_, blank), again in zip(filled, headers, strict=True)]
        if all(rows.all() for rows in filler):
            named = any(table.header for table in tables)
            raise InputError(
                f"{name} {'has a header but no rows' if named else 'is empty'}. Export it again."
            )
        first, roles = parts[0]
        for table, own in parts:
            if odd := (set(own) ^ set(roles)) - {"type", "order", CLOCK, "user" if "session" in own else ""}:
                raise InputError(
                    f"Only one of {first.name} and {table.name} has a {min(odd)} column. Make them alike."
                )
        shared = [role for role in roles if role != CLOCK and all(role in own for _, own in parts)]
        columns = {
            role: joined([c for part in parts for c in _column(*part, role).chunks]) for role in shared
        }
        notes = {}
        if len(tables) > 1:
            notes["files"] = (
                f"{len(tables):,}, from {Path(tables[0].name).name} to {Path(tables[-1].name).name}"
            )
        if remarks := sum(table.remarks for table in tables) + sum(map(np.count_nonzero, headers)):
            notes["passed over"] = f"titles, comments and repeated headers: {remarks:,}"
        for table, own in parts:
            for role in _IDS if table.assumed or choice.encoding else ():
                if role in shared:
                    with cls([(table, own)], {role: table.columns[own[role]]}).reading(role) as column:
                        check_letters(column, table.assumed)
            if table.assumed:
                notes["encoding"] = f"not UTF-8, so read as {table.assumed} (--columns encoding=NAME)"
        return cls(parts, columns).without(np.concatenate(filler)), notes

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def labels(self) -> dict[str, str]:
        table, roles = self.parts[0]
        return {role: table.label(n) for role, n in roles.items() if role in self.columns or role == CLOCK}

    def without(self, rows: NDArray[np.bool_]) -> Self:
        if not rows.any():
            return self
        kept = np.flatnonzero(~rows) if self.kept is None else self.kept[~rows]
        return replace(
            self, columns={r: column.filter(~rows) for r, column in self.columns.items()}, kept=kept
        )

    @contextmanager
    def reading(self, role: str) -> Iterator[Column]:
        """The role's column. A bad cell in it becomes an error that names the file, line and value."""
        try:
            yield self.columns[role]
        except BadCell as bad:
            row = bad.row if self.kept is None else int(self.kept[bad.row])
            value = tidy(self.columns[role][bad.row : bad.row + 1])[0].as_py()[:60]
            for table, roles in self.parts:
                if row < len(table):
                    label = table.label(roles[role])
                    missing = f"no {role} in {label}. Fill it in or remove the row{_REMEDIES.get(role, '')}."
                    problem = f"{value!r} in {label} {bad}" if value else missing
                    raise InputError(f"{table.place(row)}: {problem}") from None
                row -= len(table)
            raise


def _rows_like(table: Table, cells: Sequence[str]) -> NDArray[np.bool_]:
    """Which rows hold just `cells`. Each column is asked only about the rows that are still possible."""
    alike = np.zeros(len(table), bool)
    pairs = list(zip(table.columns, cells, strict=False))
    if not pairs or any(pa.types.is_integer(c.type) and (cell or not c.null_count) for c, cell in pairs):
        return alike
    rows = None
    for column, cell in pairs:
        text = tidy(column if rows is None else column.take(rows))
        # Files that were joined end to end bring their byte-order marks along.
        found = np.flatnonzero(flags(pc.is_in(text, pa.array([cell, f"\ufeff{cell}"], text.type))))
        rows = found if rows is None else rows[found]
        if not len(rows):
            return alike
    alike[rows] = True
    return alike


def _column(table: Table, roles: Roles, role: str) -> Column:
    column = table.columns[roles[role]]
    if role == "time" and CLOCK in roles:
        day, clock = (tidy(part).cast(pa.string()) for part in (column, table.columns[roles[CLOCK]]))
        day = pc.replace_substring_regex(day, r"[ T]00:00(:00(\.0+)?)?$", "")
        return pc.binary_join_element_wise(day, clock, " ")
    return without_points(column) if role in _IDS else column
