"""Users' files -> one tidy table of events."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpan.core.errors import InputError
from gpan.core.redaction import shown
from gpan.ingest import cache
from gpan.ingest.cells import Cells
from gpan.ingest.columns import has_ratings
from gpan.ingest.files import fetch, unpack
from gpan.ingest.formats import read_frame, read_table
from gpan.ingest.ids import parse_ids, sessions_of_users
from gpan.ingest.names import USUAL, VISITOR, Choice, plain
from gpan.ingest.numbers import parse_numbers
from gpan.ingest.table import SAMPLE, Column, Table, as_text, encode, flags, tidy
from gpan.ingest.times import COUNTED, parse_times, period

Data = str | Path | pd.DataFrame
NO_ITEM = "\0"
"""In the `queries` task, what stands for an event that has no item or does not count."""


@dataclass(frozen=True)
class Events:
    arrow: pa.Table
    rows: int
    dropped: Mapping[str, int]
    notes: Mapping[str, str]

    @cached_property
    def table(self) -> pd.DataFrame:
        """In file order: categorical text `session` or `user`, and `item`; float64 `rating` for ratings.

        Where the file has them: int64 nanosecond `time`, and float64 `order`, which decides equal times,
        and int32 `type`, a number for each kind of event.
        """
        frame: pd.DataFrame = self.arrow.to_pandas(split_blocks=True)
        return frame

    def numbered(self) -> tuple[pd.DataFrame, Column]:
        """`table` with its first column, the session or user, as numbers; and the ids that they stand for.

        pandas takes seconds to make categories of millions of session ids, which training never reads.
        """
        owner = self.arrow.column(0).chunk(0)
        numbered = self.arrow.set_column(0, self.arrow.column_names[0], owner.indices)
        return numbered.to_pandas(split_blocks=True), owner.dictionary


def source_name(data: Data) -> str:
    """What reports and messages call `data`. A URL loses its credentials."""
    return "the DataFrame" if isinstance(data, pd.DataFrame) else shown(data)


def guess_task(data: Data, columns: str | None = None) -> str:
    """`ratings` where the first rows have a rating column, else `sessions`."""
    choice = Choice.parse(columns)
    if isinstance(data, pd.DataFrame):
        first: Table | None = read_frame(data.head(SAMPLE), choice)
    else:
        first = next(filter(len, (read_table(file, choice, SAMPLE) for file in unpack(fetch(data)))), None)
    return "ratings" if first and has_ratings(first, choice) else "sessions"


def read_events(
    data: Data, task: str, columns: str | None = None, *, types: Sequence[str] = (), cached: bool = True
) -> Events:
    """The events in `data`, as `task` needs them. `types` keeps only those kinds of event."""
    choice, name = Choice.parse(columns), source_name(data)
    if isinstance(data, pd.DataFrame):
        return _events(name, [read_frame(data, choice)], task, choice, types)
    files = list(fetch(data))
    key = cache.key([file.content for file in files], [name, task, columns, list(types)]) if cached else None
    if key and (found := cache.read(key)):
        return Events(found[0], **found[1])
    events = _events(name, [read_table(file, choice) for file in unpack(files)], task, choice, types)
    if key:
        cache.write(
            key, events.arrow, {"rows": events.rows, "dropped": events.dropped, "notes": events.notes}
        )
    return events


def _events(name: str, tables: list[Table], task: str, choice: Choice, types: Sequence[str]) -> Events:
    cells, notes = Cells.gather(name, tables, task, choice)
    rows = len(cells)
    other = np.zeros(rows, bool)
    if "type" in cells.columns or (types and task != "queries"):
        other, notes["event types"] = _other_types(name, cells, types, strict=task != "queries")
    if task == "queries":  # every session gets an answer, even one with no click that counts
        items = tidy(cells.columns["item"]).cast(pa.string())
        items = pc.if_else(other | flags(pc.equal(items, "")), NO_ITEM, items)
        cells = replace(cells, columns={**cells.columns, "item": items})
    else:
        cells = cells.without(other)
    table = _parsed(cells, choice, notes)
    dropped = {"other event types": rows - len(table)} if rows > len(table) else {}
    used = {
        role: label for role, label in cells.labels().items() if role != "user" or role in table.column_names
    }
    return Events(table, rows, dropped, {"columns": ", ".join(map(" = ".join, used.items())), **notes})


def _other_types(
    name: str, cells: Cells, types: Sequence[str], strict: bool
) -> tuple[NDArray[np.bool_], str]:
    if "type" not in cells.columns:
        raise InputError(
            f"data.event_types needs a column of types in {name}. Name it with --columns type=NAME."
        )
    codes, distinct = encode(as_text(cells.columns["type"]))
    kinds = pd.Series(np.bincount(codes), index=[kind.strip().lower() for kind in distinct.to_pylist()])
    counts = kinds.groupby(level=0).sum().sort_values(ascending=False, kind="stable")
    found = ", ".join(f"{kind or '(none)'} {count:,}" for kind, count in counts.head(12).items())
    wanted = [kind.lower() for kind in types]
    # A type that this file lacks is fine (a day without orders), unless it looks like a slip.
    for kind in wanted if strict else ():
        near = get_close_matches(kind, [k for k in counts.index if k not in wanted], n=1, cutoff=0.8)
        if kind not in counts and (near or not counts.index.isin(wanted).any()):
            hint = f" Did you mean {near[0]!r}?" if near else ""
            raise InputError(
                f"data.event_types: {name} has no event of type {kind!r}.{hint} It has: {found}."
            )
    if not wanted:
        return np.zeros(len(codes), bool), f"{found}; all are kept (data.event_types chooses)"
    return ~kinds.index.isin(wanted)[codes], f"{found}; kept: {', '.join(wanted)}"


def _parsed(cells: Cells, choice: Choice, notes: dict[str, str]) -> pa.Table:
    def parse(role: str) -> Any:
        with cells.reading(role) as column:
            if role == "time":
                return parse_times(column, choice.dates)
            if role == "type":
                return encode(tidy(column))[0]
            return parse_numbers(column) if role in ("rating", "order") else parse_ids(column)

    owned = "session" in cells.columns and "user" in cells.columns
    roles = [role for role in cells.columns if not (owned and role == "user")]
    with ThreadPoolExecutor() as pool:  # Arrow works without the interpreter's lock
        values = dict(zip(roles, pool.map(parse, roles), strict=True))
    visitors = owned and USUAL.get(plain(cells.labels()["user"])) == VISITOR
    if owned and (apart := sessions_of_users(values["session"], cells.columns["user"], visitors)) is not None:
        values["session"] = apart
        notes["session ids"] = "several users have the same, so a session is named USER/SESSION"
    if "time" in values:
        values["time"], way = values["time"]
        notes["period"] = f"{period(values['time'])} (read as {way})"
        if way == COUNTED and "session" in values and _restarts(values["time"], values["session"]):
            values["order"] = values.pop("time").astype(np.float64)
            notes["period"] = "the time starts anew in each session, so sessions are in the order of the rows"
    else:
        notes["period"] = "no time column, so the order of the rows is taken as the order in time"
    return pa.table(values)


def _restarts(times: NDArray[np.int64], sessions: Column) -> bool:
    """Whether most sessions start at one value, so that their times cannot say which came first."""
    starting = np.unique(sessions.indices.to_numpy()[times == times.min()])
    return 2 * len(starting) > max(2, len(sessions.dictionary))
