"""Users' files -> one table of events: each file parsed or found in the cache, then all of them checked."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from itertools import chain, islice
from os.path import commonprefix
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from gpan.core.errors import InputError, redact_url
from gpan.core.memory import memory_limit
from gpan.events.events import format_time
from gpan.ingest import cache
from gpan.ingest.columns import QUERY_KINDS, find_roles, has_ratings
from gpan.ingest.files import File, holds_no_data, list_files
from gpan.ingest.forgotten import FORGOTTEN, Forgotten
from gpan.ingest.formats import read_frame
from gpan.ingest.ids import Ids, guest_ids, sessions_of_users
from gpan.ingest.names import VISITOR, Choice, is_interest, usual
from gpan.ingest.parse import (
    BAD,
    NO_INTEREST,
    NO_ITEM_TYPES,
    NO_OWNER,
    OTHER_TYPES,
    RETURNS,
    Reading,
    parse_file,
    parse_table,
    tables_in,
)
from gpan.ingest.parsed import BYTES_AN_EVENT, Facts, Parsed
from gpan.ingest.table import Table
from gpan.ingest.times import COUNTED, settled_counts, settled_order

Data = str | Path | pd.DataFrame
RemoteMap = Callable[[Callable[[File], Parsed], Sequence[File]], Iterable[Parsed]]
"""As `map`, on other machines."""
MOST_BAD, MEMORY_SHARE, DOWNLOADS = 0.05, 0.5, 4
GUESTS = "guests"
_TOPICS = ("encoding", "order", "other sheets", "parsed on", GUESTS, NO_ITEM_TYPES)
_NUMBERING = re.compile(r"[\d_-]|\b[0-9a-f-]{8,}\b|\..*")
"""What differs between the names of one table's parts: numbers, UUIDs and extensions."""


@dataclass(frozen=True)
class ParsedLog:
    columns: dict[str, Any]
    """In file order: the Ids `session` or `user`, and `item`; and for ratings the float64 `rating`.

    Where the files have them: int64 nanosecond `time`; float64 `order`, for equal times; and the Ids `type`,
    `user` beside a session, and `session` beside a user.
    """
    rows: int
    dropped: Mapping[str, int]
    notes: Mapping[str, str]
    labels: Mapping[str, str]
    """By role, the name of the column that was taken."""
    extra_roles: tuple[str, ...]
    """The columns that the task could do without."""


@dataclass
class Budget:
    """Stops a read as soon as its events would not fit in memory."""

    name: str
    spent: int = 0

    def __call__(self, parsed: Parsed) -> None:
        self.spent += parsed.peak_bytes
        if self.spent > (limit := MEMORY_SHARE * memory_limit()):
            raise InputError(
                f"{self.name} is past the limit of {limit / 2**30:.1f} GiB, half the memory that this "
                f"process may use, which holds about {limit / BYTES_AN_EVENT:,.0f} events. Give a shorter "
                "period, or more memory."
            )


def source_name(data: Data) -> str:
    """What reports and messages call `data`. A URL loses its credentials."""
    return "the DataFrame" if isinstance(data, pd.DataFrame) else redact_url(data)


def guess_task(data: Data, columns: str | None = None) -> str:
    """`ratings` where one of the first tables has a rating column, else `sessions`."""
    choice = Choice.parse(columns)
    return "ratings" if _first_answer(data, choice, partial(has_ratings, choice=choice)) else "sessions"


def is_by_user(data: Data, columns: str | None = None) -> bool:
    """Whether the first table of events has users, and no column that cuts their events into sessions."""
    choice = Choice.parse(columns)

    def ask(table: Table) -> bool | None:
        with suppress(InputError):
            roles = find_roles(table, "sessions", choice)
            return "user" in roles and "session" not in roles
        return None

    return _first_answer(data, choice, ask)


def _first_answer(data: Data, choice: Choice, ask: Callable[[Table], bool | None]) -> bool:
    """What the first of a few tables says, of those that can tell."""
    if isinstance(data, pd.DataFrame):
        return bool(ask(read_frame(data.head(200))))
    tables = tables_in(list_files(data), choice)
    with suppress(Exception):  # reading them in full then says what is wrong, with all that it knows
        for table in islice(tables, 8):
            if (found := ask(table)) is not None:
                return found
    return False


def read_events(
    data: Data,
    task: str,
    columns: str | None = None,
    *,
    types: Sequence[str] = (),
    weighted: Sequence[str] = (),
    rules: int = 4,
    marks_are_ids: bool = False,
    most_bad: float = MOST_BAD,
    cached: bool = True,
    remote_map: RemoteMap | None = None,
    forgotten: Forgotten | None = None,
) -> ParsedLog:
    """The events in `data`, as `task` needs them.

    `types` keeps only those kinds of event. Without it, the `weighted` kinds stay whatever their names.
    """
    name, choice = source_name(data), Choice.parse(columns)
    kinds = tuple(map(str.lower, types))
    reading = Reading(task, choice, kinds, marks_are_ids, rules, tuple(weighted), forgotten)

    def parse(reading: Reading) -> Parsed:
        found = _parse(data, reading, cached, remote_map)
        return _without_guests(found) if rules > 3 and not marks_are_ids else found

    parsed = parse(reading)
    if order := settled_order(parsed.facts):  # one file's dates can say how to read all the others'
        del parsed
        reading = replace(reading, choice=replace(choice, dates=order))
        parsed = parse(reading)
    if rules > 3 and parsed.facts.counts[NO_OWNER] > MOST_BAD * _wanted_rows(parsed.facts):
        parsed = _with_other_owner(parsed, reading, parse)
    facts, events = parsed.facts, parsed.columns
    notes, rows = _describe_files(name, facts, choice), facts.counts["rows"]
    if facts.types:
        notes |= _describe_types(name, facts, reading)
    if returns := facts.counts[RETURNS]:
        notes[RETURNS] = "they are returns, and no purchases (--columns quantity=none keeps them)"
        if 2 * returns > rows and task not in QUERY_KINDS:
            raise InputError(
                f"{name}: {returns:,} of {rows:,} quantities are negative, which marks a return. Make those "
                "of sales positive, or keep every row with --columns quantity=none."
            )
    notes |= _bad_rows(name, facts, most_bad)
    reasons = (OTHER_TYPES, NO_ITEM_TYPES, NO_INTEREST, RETURNS, GUESTS, FORGOTTEN, *BAD)
    dropped = {reason: facts.counts[reason] for reason in reasons if facts.counts[reason]}
    if rows == sum(dropped.values()):
        why = [f"{count:,} {reason}: {notes[reason]}" for reason, count in dropped.items() if reason in notes]
        problem = "no usable row" if rows else "a header but no rows"
        raise InputError(f"{name} has {problem}. {'; '.join(why) or 'Export it again'}.")
    first = next(table for table in facts.tables if "labels" in table)
    labels, owner = first["labels"] | first["extras"], next(iter(events))
    extras = (*first["extras"], *["user"] * (owner == "session"))
    if "session" in extras and "session" in events and events["session"].missing.mean() > 0.5:
        del events["session"]  # an order's id beside views, say
    if "session" in events and "user" in events:
        are_visitors = usual(labels["user"]) == VISITOR
        if apart := sessions_of_users(events["session"], events["user"], are_visitors):
            events["session"] = apart
            notes["session ids"] = "several users have the same, so a session is named USER/SESSION"
    notes["period"] = _settle_times(events, facts, labels, choice)
    used = {role: label for role, label in labels.items() if role not in extras or role in events}
    notes = {"columns": ", ".join(map(" = ".join, used.items())), **notes}
    return ParsedLog(events, rows, dropped, notes, used, extras)


def _wanted_rows(facts: Facts) -> int:
    return facts.counts["rows"] - facts.counts[OTHER_TYPES] - facts.counts[NO_INTEREST]


def _with_other_owner(parsed: Parsed, reading: Reading, parse: Callable[[Reading], Parsed]) -> Parsed:
    """The events by a column that is filled where the user's is not, as GA4's `user_pseudo_id` is."""
    others = chain.from_iterable(table.get("other owners", ()) for table in parsed.facts.tables)
    for role, label in dict.fromkeys(map(tuple, others)):
        choice = replace(reading.choice, named={**reading.choice.named, role: label})
        with suppress(InputError, KeyError):
            found = parse(replace(reading, choice=choice))
            is_filled = found.facts.counts[NO_OWNER] <= MOST_BAD * _wanted_rows(found.facts)
            # The id of a shop or a tenant is filled too, but tells nobody apart.
            if is_filled and 2 * len(found.columns[role].values) > len(parsed.columns["user"].values):
                return found
    return parsed


def _without_guests(parsed: Parsed) -> Parsed:
    """An id that all guests share is no user. Their rows stay only where they belong to sessions."""
    users = parsed.columns.get("user")
    if not users or not (guests := guest_ids(users)).any():
        return parsed
    parsed.columns["user"] = Ids(users.codes, pc.if_else(guests, None, users.values))
    if next(iter(parsed.columns)) == "user":
        rows = guests[users.codes]
        parsed = parsed[~rows]
        for reason in (GUESTS, NO_OWNER):
            parsed.facts.counts[reason] += int(rows.sum())
        name = str(users.values[int(guests.argmax())])
        note = f"user {name!r} stands for all who have no account (data.missing_ids=keep makes it one person)"
        parsed.facts.notes.append([GUESTS, note])
    return parsed


def _parse(data: Data, reading: Reading, cached: bool, remote_map: RemoteMap | None) -> Parsed:
    """All of `data`'s files, end to end. Only those that the cache lacks are parsed."""
    budget = Budget(source_name(data))
    if isinstance(data, pd.DataFrame):
        return parse_table(read_frame(data), reading, budget)
    listed = list_files(data)
    skipped = {file.name for file in listed if holds_no_data(file.inside, reading.choice.files)}
    files = [file for file in listed if file.name not in skipped]
    is_remote = not all(file.is_local for file in files)
    pool = ThreadPoolExecutor(max(DOWNLOADS, pa.cpu_count()) if is_remote else pa.cpu_count())
    try:
        entries = list(pool.map(lambda file: cache.entry_of(file, reading) if cached else None, files))
        parts = {n: part for n, entry in enumerate(entries) if entry and (part := cache.read(entry))}
        for part in parts.values():
            budget(part)
        new = {n: file for n, file in enumerate(files) if n not in parts}
        on_cluster = remote_map if is_remote and len(new) > 1 else None
        parse = partial(parse_file, reading=reading, charge=budget)
        for n, part in zip(new, (on_cluster or pool.map)(parse, [*new.values()]), strict=True):
            if on_cluster:  # there, each task charged its own copy of the budget
                budget(part)
            if entry := entries[n]:
                cache.write(entry, part)
            parts[n] = part
    finally:
        pool.shutdown(cancel_futures=True)
    cache.trim(set(filter(None, entries)))
    whole = parts[0] if len(parts) == 1 else Parsed.joined([parts[n] for n in sorted(parts)])
    whole.facts.notes += [["passed over", name] for name in sorted(skipped)]
    return whole


def _describe_files(name: str, facts: Facts, choice: Choice) -> dict[str, str]:
    """Notes on what was read and passed over; an error if the files are not parts of one table."""
    read = [table for table in facts.tables if "labels" in table]
    others = [table for table in facts.tables if "error" in table]
    if not read:
        what = "is empty. Export it again" if facts.noted("empty") else "holds or matches no data file"
        raise InputError(others[0]["error"] if others else f"{name} {what}.")
    _check_alike(read, others)
    stems = {_NUMBERING.sub("", Path(t["name"]).name): t["name"] for t in read if not t["header"]}
    if len(stems) > 1 and not (choice.files or re.search(r"[*?[]", name)):
        raise InputError(
            f"{' and '.join([*stems.values()][:2])} have no header, and may be tables of different things. "
            "Choose with --columns files=NAME, or files=* for all."
        )
    first, last = read[0]["name"], read[-1]["name"]
    passed = [*facts.noted("passed over"), *facts.noted("empty"), *(table["name"] for table in others)]
    root = commonprefix([first, last, *passed]).rfind("/") + 1  # noqa: RUF071 (a URL is no path)
    notes = {topic: ", ".join(facts.noted(topic)) for topic in _TOPICS}
    if len(read) > 1:
        notes["files"] = f"{len(read):,}, from {first[root:]} to {last[root:]}"
    elif passed:
        notes["files"] = first[root:]
    notes["files passed over"] = ", ".join(path[root:] for path in passed)
    if remarks := facts.counts["remarks"]:
        notes["rows passed over"] = f"{remarks:,} titles, comments, empty rows and repeated headers"
    return {topic: note for topic, note in notes.items() if note}


def _check_alike(read: Sequence[dict[str, Any]], others: Sequence[dict[str, Any]]) -> None:
    """Refuse tables that differ in their roles. `others` lack a column that is needed."""
    first = read[0]
    header = set(first["header"] or ())
    remedy = f"Choose with --columns files={Path(first['name']).name}, or make them alike."
    for table in others:  # a table of items, say, has other columns; a day's file with one renamed has not
        if 2 * len(header.intersection(table["header"] or header)) >= len(header):
            raise InputError(f"{table['error']} {first['name']} has the columns. {remedy}")
    for table in read:
        own, expected = ({"item" if r == "items" else r for r in t["labels"]} for t in (table, first))
        optional = {"type", "order", "clock", "prefix", *(["user"] if "session" in own else [])}
        both = f"{first['name']} and {table['name']}"
        if odd := (own ^ expected) - optional:
            raise InputError(f"Only one of {both} has a {min(odd)} column. {remedy}")
        for role in sorted(table["labels"].keys() & first["labels"].keys() - optional):
            labels = {first["labels"][role], table["labels"][role]}
            if len(labels) > 1 and labels <= header.intersection(table["header"] or ()):
                raise InputError(
                    f"{both} fill different columns: {' or '.join(sorted(labels))} could be the {role}. "
                    f"Choose with --columns {role}=NAME."
                )


def _describe_types(name: str, facts: Facts, reading: Reading) -> dict[str, str]:
    """Notes on the kinds of event, and on those that do not count."""
    counts = facts.types
    ranked = sorted(counts, key=lambda kind: (-counts[kind], kind))
    found = ", ".join(f"{kind or '(none)'} {counts[kind]:,}" for kind in ranked[:12])
    kept = f"kept: {', '.join(reading.types)}" if reading.types else "data.event_types chooses among them"
    notes = {"event types": f"{found}; {kept}"}
    if facts.counts[NO_INTEREST]:
        kinds = [kind for kind in ranked if not is_interest(kind) and kind not in reading.weighted]
        notes[NO_INTEREST] = (
            f"{', '.join(kinds)} (a type counts if data.event_types or data.event_weights names it)"
        )
    if reading.task not in QUERY_KINDS:
        notes |= check_types("data.event_types", name, reading.types, set(counts), found)
    return notes


def check_types(
    key: str, name: str, wanted: Sequence[str], present: set[str], listing: str
) -> dict[str, str]:
    """Refuse a slip in the types that a setting names. One that the data merely lacks today gets a note."""
    absent = [kind for kind in wanted if kind not in present]
    for kind in absent:
        near = get_close_matches(kind, present.difference(wanted), n=1, cutoff=0.8)
        if near or present.isdisjoint(wanted):
            hint = f" Did you mean {near[0]!r}?" if near else ""
            raise InputError(f"{key}: {name} has no event of type {kind!r}.{hint} It has: {listing}.")
    topic = f"unmatched {key.removeprefix('data.event_')}"
    return {topic: f"no event has the type {' or '.join(map(repr, absent))} ({key})"} if absent else {}


def _bad_rows(name: str, facts: Facts, most: float) -> dict[str, str]:
    """A note for each kind of bad row; an error if they are more than a few."""
    counts = {reason: facts.counts[reason] for reason in BAD if facts.counts[reason]}
    bad, rows = sum(counts.values()), _wanted_rows(facts)
    one_or_two = most > 0 and bad <= min(2, rows / 5)  # a small file may have them at any setting but 0
    if bad > most * rows and not one_or_two:
        worst = max(counts, key=counts.__getitem__)
        share = min(1, np.ceil(20 * bad / rows + 0.2) / 20)  # up to a twentieth, with room for tomorrow
        accept = f"Add --set data.max_bad_rows={share:g} to drop them, or check" if bad < rows else "Check"
        raise InputError(
            f"{name}: {bad:,} of {rows:,} rows cannot be used ({', '.join(counts)}). The first is "
            f"{facts.first[worst]}. {accept} the file. --columns ROLE=NAME takes another column, and "
            "ROLE=none ignores one."
        )
    return {reason: f"the first is {facts.first[reason]}" for reason in counts}


def _settle_times(columns: dict[str, Any], facts: Facts, labels: Mapping[str, str], choice: Choice) -> str:
    """Decide what small numbers mean, which takes the whole column. Returns the period in words."""
    if "time" not in columns:
        return "no time column, so the order of the rows is taken as the order in time"
    ways = facts.noted("times")
    if COUNTED in ways:
        columns["time"], ways = settled_counts(columns["time"], facts, labels["time"], choice.dates)
    if ways == [COUNTED] and next(iter(columns)) == "session":
        sessions, times = columns["session"], columns["time"]
        if 2 * len(np.unique(sessions.codes[times == times.min()])) > max(2, len(sessions.values)):
            columns["order"] = columns.pop("time").astype(np.float64)
            return "the time starts anew in each session, so sessions are in the order of the rows"
    first, last = map(format_time, (columns["time"].min(), columns["time"].max()))
    return f"{first} to {last} UTC (read as {' and '.join(ways)})"
