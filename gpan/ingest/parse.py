"""One file -> its events. This runs in a thread, or in a Ray task."""

import lzma
import re
import tarfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from io import BufferedReader
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from python_calamine import CalamineError

from gpan.core.errors import InputError
from gpan.ingest.columns import QUERY_KINDS, MissingColumn, Roles, extra_roles, find_roles, other_owners
from gpan.ingest.files import File, holds_no_data, members, natural
from gpan.ingest.forgotten import Forgotten
from gpan.ingest.formats import HEAD_BYTES, read_frame, read_table
from gpan.ingest.ids import Ids
from gpan.ingest.lists import Prefixes, exploded, or_single, split_cells
from gpan.ingest.names import Choice, is_interest, plain
from gpan.ingest.parsed import Facts, Parsed
from gpan.ingest.table import (
    BadCell,
    Batch,
    Column,
    Flags,
    Table,
    encode,
    flags,
    is_list,
    list_lengths,
    matches,
    parse_numbers,
    tidy,
)
from gpan.ingest.times import parse_times
from gpan.stream import open_stream, stream_at

NO_ID, NO_TIME, NO_NUMBER, BROKEN = BAD = "missing ids", "unusable times", "unusable numbers", "broken rows"
OTHER_TYPES, NO_ITEM_TYPES = "other event types", "event types without items"
NO_INTEREST, RETURNS = "impressions, removals and refunds", "negative quantities"
NO_OWNER = "rows without an owner"
_NEGATIVE = r"^[-\x{2212}\x{2013}(].*[1-9]|[1-9].*-$"
_NOT_A_NUMBER = NO_NUMBER, "is not a number"
_UNUSABLE = {"time": (NO_TIME, "is not a time"), "rating": _NOT_A_NUMBER, "order": _NOT_A_NUMBER}
_DAMAGE = OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError
Charge = Callable[[Parsed], None]
"""Told of each batch, so that it can stop a read that would not fit in memory."""


@dataclass(frozen=True)
class Reading:
    """All that decides what a file parses to."""

    task: str
    choice: Choice
    types: tuple[str, ...] = ()
    marks_are_ids: bool = False
    rules: int = 4
    weighted: tuple[str, ...] = ()
    """The types that have a weight, and so count whatever their names."""
    forgotten: Forgotten | None = None


def _tables_of(file: File, choice: Choice) -> Iterator[Table | str]:
    """Its tables, each to be read before the next is asked for; and the names of members passed over."""
    if address := stream_at(file.path):
        with closing(open_stream(address)) as events:
            yield replace(read_frame(events.log()), name=file.name)
        return
    with file.on_disk() as path, path.open("rb", buffering=HEAD_BYTES) as stream:
        for name, member in members(file.name, stream, choice.files):
            if member is None:
                yield name
            else:
                whole = member if member is stream else BufferedReader(member, HEAD_BYTES)
                inside = file.inside + name.removeprefix(file.name)
                yield _with_partition_keys(read_table(name, whole, choice), inside)


def tables_in(files: Sequence[File], choice: Choice) -> Iterator[Table]:
    """The tables of those `files` that hold data, each to be read before the next is asked for."""
    for file in files:
        if not holds_no_data(file.inside, choice.files):
            with reporting_damage(file.name):
                yield from (table for table in _tables_of(file, choice) if not isinstance(table, str))


@contextmanager
def reporting_damage(name: str) -> Iterator[None]:
    """Turns the errors of decompressors and parsers into an InputError."""
    try:
        yield
    except (*_DAMAGE, CalamineError, pa.ArrowInvalid) as error:
        raise InputError(f"{name} is cut off, damaged or locked ({error}). Get a new copy.") from error


def parse_file(file: File, reading: Reading, charge: Charge) -> Parsed:
    parts = {}
    with reporting_damage(file.name):
        for table in _tables_of(file, reading.choice):
            if isinstance(table, str):
                parts[table] = Parsed({}, Facts(notes=[["passed over", table]]))
            else:
                parts[f"{table.name} {len(parts)}"] = parse_table(table, reading, charge)
    ordered = [parts[name] for name in sorted(parts, key=natural)]
    return ordered[0] if len(ordered) == 1 else Parsed.joined(ordered)


def parse_table(table: Table, reading: Reading, charge: Charge) -> Parsed:
    about: dict[str, Any] = {"name": table.name, "header": table.header and list(table.header)}
    if not any(map(len, table.first_rows)) and not table.header:
        return Parsed({}, Facts(notes=[["empty", table.name]]))
    try:
        roles = find_roles(table, reading.task, reading.choice, reading.rules)
    except MissingColumn as error:  # beside files that have the columns, it may be a table of something else
        return Parsed({}, Facts(tables=[about | {"error": str(error)}]))
    if reading.types and "type" not in roles and reading.task not in QUERY_KINDS:
        raise InputError(
            f"data.event_types needs a column of types in {table.name}. Name it with --columns type=NAME."
        )
    about["labels"] = {role: table.label(n) for role, n in roles.items()}
    extras = extra_roles(table, roles, reading.choice, reading.rules)
    about["other owners"] = other_owners(table, roles, reading.task, reading.choice)
    about["extras"] = {role: table.label(n) for role, n in extras.items()}
    parser = _BatchParser(table, roles, extras, reading)
    parts = [Parsed({}, Facts(tables=[about], notes=[list(note) for note in (table.notes or {}).items()]))]
    batches = table.read([*roles.values(), *extras.values()])
    with ThreadPoolExecutor(1) as reader:  # it splits the next batch into cells while this one is parsed
        coming = reader.submit(next, batches, None)
        while batch := coming.result():
            coming = reader.submit(next, batches, None)
            parts.append(parser.parse(batch))
            charge(parts[-1])
    whole = Parsed.joined(parts)
    whole.columns = {r: c.without_points() if isinstance(c, Ids) else c for r, c in whole.columns.items()}
    times: Any = whole.columns.get("time", ())
    if len(times) > 2 and times[0] > times[-1] and (times[:-1] >= times[1:]).all():
        whole = whole[::-1]
        whole.facts.notes.append(["order", "the newest row is first, so rows of equal time are read upwards"])
    return reading.forgotten.removed_from(whole) if reading.forgotten else whole


class _BatchParser:
    """Turns a table's cells into ids, times and numbers, and counts the rows that it must drop."""

    def __init__(self, table: Table, roles: Roles, extras: Roles, reading: Reading) -> None:
        self.table, self.roles, self.extras, self.reading = table, roles, extras, reading
        self.prefixes = Prefixes()
        self.owner = "session" if "session" in roles or "user" not in roles else "user"

    def parse(self, batch: Batch) -> Parsed:
        facts = Facts(
            Counter({"rows": len(batch.broken), "remarks": batch.remarks, BROKEN: len(batch.broken)})
        )
        if batch.broken:
            facts.first[BROKEN] = (
                f"{self._place(batch.broken[0])}: the row is cut off, is no event, or has a separator inside "
                "a value that needs quotes"
            )
        if not len(batch.lines):
            return Parsed({}, facts)
        cells, lines = self._events(batch)
        extras = {role: cells.pop(role) for role in self.extras}
        columns: dict[str, Any] = {}
        unusable = {}

        def at(role: str, row: int, problem: str) -> str:
            value, label = tidy(cells[role][row : row + 1])[0].as_py()[:60], self._label(role)
            what = f"{value!r} in {label} {problem}" if value else f"no {role} in {label}"
            return f"{self._place(lines[row])}: {what}"

        for role, column in cells.items():
            try:
                if role == "time":
                    times = parse_times(column, self.reading.choice.dates)
                    columns[role], unusable[role] = times.values, times.unusable
                    facts.notes += times.notes
                    facts.first |= {doubt: at(role, row, "") for doubt, row in times.doubts.items()}
                elif role in ("rating", "order"):
                    columns[role] = parse_numbers(column)
                    unusable[role] = ~np.isfinite(columns[role])
                else:
                    columns[role], unusable[role] = Ids.parse(column, self.reading.marks_are_ids)
            except BadCell as bad:
                raise InputError(at(role, bad.row, str(bad))) from None

        dropped = self._empty_or_header(cells, columns, unusable)
        facts.counts["remarks"] += int(dropped.sum())
        facts.counts["rows"] += len(dropped) - int(dropped.sum())
        reasons = self._by_type(columns, unusable, ~dropped, facts)
        if "quantity" in extras:
            codes, quantities = encode(extras.pop("quantity"))
            reasons[RETURNS] = matches(tidy(quantities), _NEGATIVE)[codes]
        if self.reading.task == "queries":  # every session gets an answer, even one with no click that counts
            uncounted, item = np.any([*reasons.values(), unusable.pop("item")], axis=0), columns["item"]
            values = pa.concat_arrays([item.values, pa.nulls(1, item.values.type)])
            columns["item"], reasons = Ids(np.where(uncounted, len(item.values), item.codes), values), {}
        required = [role for role in unusable if role not in ("type", "user") or role == self.owner]
        for reason, rows in reasons.items():
            facts.counts[reason] = int((rows & ~dropped).sum())
            dropped |= rows
        # Where only the users are read, a row without one has passed for an empty row.
        facts.counts[NO_OWNER] = int((unusable[self.owner] & (~dropped | (len(cells) == 1))).sum())
        for role in required:
            if (rows := unusable[role] & ~dropped).any():
                reason, problem = _UNUSABLE.get(role, (NO_ID, "is no id"))
                facts.counts[reason] += int(rows.sum())
                facts.first.setdefault(reason, at(role, int(rows.argmax()), problem))
                dropped |= rows
        for role, column in extras.items():
            with suppress(BadCell):  # ids that a spreadsheet rounded: the log is then read without them
                columns[role] = Ids.parse(column, self.reading.marks_are_ids)[0]
        return Parsed(columns, facts)[~dropped] if dropped.any() else Parsed(columns, facts)

    def _events(self, batch: Batch) -> tuple[dict[str, Column], Any]:
        """One cell an event for each role, and each event's line."""
        cells = dict(zip(self.roles | self.extras, batch.columns, strict=True))
        lines: Any = batch.lines
        if "clock" in cells:
            day = pc.replace_substring_regex(tidy(cells["time"]), r"[ T]00:00(:00(\.0+)?)?$", "")
            cells["time"] = pc.binary_join_element_wise(day, tidy(cells.pop("clock")), " ")
        if self.owner not in cells:
            cells = {"session": pa.array([f"{self.table.name}:{line}" for line in lines]), **cells}
        if "items" in cells:
            cells["item"] = or_single(split_cells(cells.pop("items")), cells.get("item"))
            if plain(self._label("time")) == "timestamps" and "time" in cells:
                cells["time"] = split_cells(cells["time"])
        if "prefix" in cells:
            cells = self.prefixes.merged(cells, self.owner)
            new = list_lengths(cells["item"]) > 0
            cells = {role: column.filter(new) for role, column in cells.items()}
            lines = np.asarray(lines)[new]
        while "item" in cells and is_list(cells["item"]):  # twice for orders with lines
            try:
                cells, row = exploded(cells)
            except BadCell as bad:
                raise InputError(f"{self._place(lines[bad.row])}: {bad}") from None
            lines = np.asarray(lines)[row]
        return cells, lines

    def _empty_or_header(
        self, cells: dict[str, Column], columns: dict[str, Any], unusable: dict[str, Flags]
    ) -> Flags:
        """Empty rows, and headers that come again, as where files were joined end to end."""
        found = np.zeros(len(unusable[self.owner]), bool)
        for words in (dict.fromkeys(cells, ""), {role: self._label(role) for role in cells}):
            owner, word = columns[self.owner], words[self.owner]
            if owner.values.type == pa.string() or owner.values.null_count:
                spelt = pa.array([word, f"\ufeff{word}"])
                rows = np.flatnonzero(flags(pc.is_in(tidy(owner.values), spelt))[owner.codes])
                for role in cells.keys() - {self.owner, *["time"] * ("clock" in self.roles)}:
                    own = pc.utf8_ltrim(tidy(cells[role].take(rows)), "\ufeff")
                    rows = rows[flags(pc.equal(own, words[role]))]
                found[rows] = True
        return found

    def _by_type(
        self, columns: dict[str, Any], unusable: dict[str, Flags], real: Flags, facts: Facts
    ) -> dict[str, Flags]:
        """The rows that are dropped for their kind of event, by reason."""
        if not (types := columns.get("type")):
            return {}
        kinds = [kind.lower() for kind in tidy(types.values).to_pylist()]
        counts = np.bincount(types.codes[real], minlength=len(kinds))
        for n in np.flatnonzero(counts):
            facts.types[kinds[n]] += int(counts[n])
        if self.reading.types:
            return {OTHER_TYPES: ~np.isin(kinds, self.reading.types)[types.codes]}
        has_items = np.bincount(types.codes[~unusable["item"] & real], minlength=len(kinds)) > 0
        itemless = ~has_items & has_items.any() & (counts > 0)
        facts.notes += [[NO_ITEM_TYPES, kinds[n] or "(none)"] for n in np.flatnonzero(itemless)]
        reasons = {NO_ITEM_TYPES: itemless[types.codes]}
        if self.reading.rules > 3 and "rating" not in columns:  # a rating says for itself what was meant
            counted = np.array([is_interest(kind) or kind in self.reading.weighted for kind in kinds])
            reasons[NO_INTEREST] = ~counted[types.codes]
        return reasons

    def _label(self, role: str) -> str:
        return self.table.label(self.roles.get(role, self.roles.get("items", 0)))

    def _place(self, line: int) -> str:
        return f"{self.table.name}, {self.table.unit} {line}"


def _with_partition_keys(table: Table, inside: str) -> Table:
    """Hive's folders, such as date=2024-03-01, as columns. A year, a month and a day make a date."""
    keys = {
        unquote(key): unquote(value) for key, value in re.findall(r"(?:^|/)([^/=]+)=([^/]*)(?=/)", inside)
    }
    if {"year", "month", "day"} <= keys.keys():
        keys.setdefault("date", "-".join(keys.pop(part).zfill(2) for part in ("year", "month", "day")))
    keys = {key: value for key, value in keys.items() if table.header and key not in table.header}
    if not keys:
        return table
    width, values = len(table.first_rows), list(keys.values())

    def read(columns: Any) -> Iterator[Batch]:
        for batch in table.read([n for n in columns if n < width]):
            own, rows = iter(batch.columns), len(batch.lines)
            found = [next(own, None) if n < width else pa.repeat(values[n - width], rows) for n in columns]
            yield replace(batch, columns=found)

    first_rows = [*table.first_rows, *(pa.array([value]) for value in values)]
    return replace(table, header=[*(table.header or ()), *keys], first_rows=first_rows, read=read)
