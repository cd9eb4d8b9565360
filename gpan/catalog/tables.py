"""A user's log and its ready-made test part, read for the cleaning rules."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from gpan.cleaning.events import EventTable
from gpan.ingest.events import Data, Events, read_events, source_name


@dataclass(frozen=True)
class Tables:
    table: EventTable
    test: EventTable | None
    dropped: Mapping[str, int]
    notes: Mapping[str, str]


def read_tables(
    data: Data, test: Data | None, task: str, columns: str | None, types: Sequence[str] = ()
) -> Tables:
    events = read_events(data, task, columns, types=types)
    dropped, notes, later = Counter(events.dropped), dict(events.notes), None
    if test is not None:
        given = read_events(test, task, columns, types=types)
        dropped.update(given.dropped)
        notes |= {f"test {key}": note for key, note in given.notes.items() if note != notes.get(key)}
        later = _table("the test data", given)
    return Tables(_table(source_name(data), events), later, dropped, notes)


def _table(name: str, events: Events) -> EventTable:
    rows, ids = events.numbered()
    return EventTable(name, rows, pd.Index(pd.Series(ids, dtype="str")))
