"""A user's log and its ready-made test part, read and cleaned."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpan.cleaning.config import KEEP, CleaningConfig
from gpan.cleaning.rules import clean
from gpan.core.errors import InputError
from gpan.core.event_table import CleaningSummary, EventTable, Rule
from gpan.ingest.events import Data, Events, RemoteMap, check_types, read_events, source_name
from gpan.ingest.ids import Ids
from gpan.ingest.names import is_basket
from gpan.ingest.parse import BAD
from gpan.ingest.table import as_text, encode, tidy


@dataclass(frozen=True)
class Input:
    """DATA as the user gave it."""

    data: Data
    test: Data | None = None
    columns: str | None = None
    remote_map: RemoteMap | None = None


def read_tables(
    given: Input,
    task: str,
    config: CleaningConfig,
    rules: Mapping[str, Rule],
    types: Sequence[str] = (),
    weights: Mapping[str, float] | None = None,
) -> tuple[list[EventTable], CleaningSummary]:
    """The log, then the test part if there is one. With `weights`, each event gets that of its type."""
    tables, dropped, notes = [], Counter[str](), dict[str, str]()
    for prefix, data in (("", given.data), ("test ", given.test))[: 1 + (given.test is not None)]:
        assert data is not None
        events = read_events(
            data, task, given.columns, types=types, remote_map=given.remote_map, **strictness(config)
        )
        name = "the test data" if prefix else source_name(data)
        tables.append(event_table(name, events))
        cleaned, found = clean(tables[-1], config, rules)
        if weights:
            tables[-1].columns["weight"] = _type_weights(tables[-1], weights, is_test=bool(prefix))
        dropped.update({**events.dropped, **cleaned})
        notes |= {
            prefix + key: note for key, note in {**events.notes, **found}.items() if note != notes.get(key)
        }
    return tables, CleaningSummary(dropped, notes, (*BAD, *rules))


def _type_weights(table: EventTable, weights: Mapping[str, float], *, is_test: bool) -> NDArray[np.float32]:
    """Each event's weight."""
    if "type" not in table.columns:
        raise InputError(
            f"data.event_weights needs a column of types in {table.name}. Name it with --columns type=NAME."
        )
    kinds = table.type_names
    if not is_test:
        check_types(
            "data.event_weights", table.name, list(weights), set(kinds), ", ".join(sorted(kinds)[:12])
        )
    return np.array([weights.get(kind, 1.0) for kind in kinds], np.float32)[table.columns["type"]]


def strictness(config: CleaningConfig) -> dict[str, Any]:
    return {"marks_are_ids": config.missing_ids == KEEP, "most_bad": config.max_bad_rows}


def event_table(name: str, events: Events) -> EventTable:
    """It takes the columns out of `events`, so that nothing else keeps them in memory."""
    found = events.columns
    owners, *others = (found[role] for role in found if role in ("session", "user"))
    items = found["item"].values if "item" in found else owners.values[:0]  # a list of users has none
    columns = {role: c.codes if isinstance(c, Ids) else c for role, c in found.items()}
    table = EventTable(name, columns, _index(owners), as_text(items).to_numpy(zero_copy_only=False))
    table.extra_roles = events.extra_roles
    table.is_basket = is_basket(events.labels.get("session", ""))
    for other in others:
        table.other_ids = _index(other)
        columns["user" if table.owner_role == "session" else "session"] = np.where(
            other.missing, -1, other.codes
        )
    if "type" in found:
        numbers, names = encode(pc.utf8_lower(tidy(found["type"].values)))
        columns["type"] = numbers[columns["type"]]
        table.type_names = tuple(names.to_pylist())
    found.clear()
    return table


def _index(ids: Ids) -> "pd.Index[Any]":
    if ids.values.type == "int64" and not ids.values.null_count:
        return pd.Index(ids.values.to_numpy(), copy=False)
    return pd.Index(pd.array(as_text(ids.values), dtype="str"), copy=False)
