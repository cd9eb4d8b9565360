"""A user's log and its ready-made test part, read and cleaned."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpan.cleaning.config import KEEP, CleaningConfig
from gpan.cleaning.rules import clean
from gpan.core.errors import InputError
from gpan.core.event_table import CleaningSummary, EventTable, Rule
from gpan.ingest.events import Data, Events, RemoteMap, check_types, read_events, source_name
from gpan.ingest.ids import Ids
from gpan.ingest.parse import BAD
from gpan.ingest.table import as_text, tidy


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
        of_types = _type_weights(name, events, weights, is_test=bool(prefix)) if weights else None
        tables.append(event_table(name, events))
        cleaned, found = clean(tables[-1], config, rules)
        if of_types is not None:
            tables[-1].columns["weight"] = of_types[tables[-1].columns["type"]]
        dropped.update({**events.dropped, **cleaned})
        notes |= {
            prefix + key: note for key, note in {**events.notes, **found}.items() if note != notes.get(key)
        }
    return tables, CleaningSummary(dropped, notes, (*BAD, *rules))


def _type_weights(
    name: str, events: Events, weights: Mapping[str, float], *, is_test: bool
) -> NDArray[np.float32]:
    """The weight of each value of the type column."""
    if "type" not in events.columns:
        raise InputError(
            f"data.event_weights needs a column of types in {name}. Name it with --columns type=NAME."
        )
    kinds = [kind.lower() for kind in tidy(events.columns["type"].values).to_pylist()]
    if not is_test:
        check_types("data.event_weights", name, list(weights), set(kinds), ", ".join(sorted({*kinds})[:12]))
    return np.array([weights.get(kind, 1.0) for kind in kinds], np.float32)


def strictness(config: CleaningConfig) -> dict[str, Any]:
    return {"marks_are_ids": config.missing_ids == KEEP, "most_bad": config.max_bad_rows}


def event_table(name: str, events: Events) -> EventTable:
    """It takes the columns out of `events`, so that nothing else keeps them in memory."""
    owners = next(iter(events.columns.values())).values
    items = (
        events.columns["item"].values if "item" in events.columns else owners[:0]
    )  # a list of users has none
    owner_ids = (
        owners.to_numpy()
        if owners.type == "int64" and not owners.null_count
        else pd.array(as_text(owners), dtype="str")
    )
    columns = {role: c.codes if isinstance(c, Ids) else c for role, c in events.columns.items()}
    events.columns.clear()
    return EventTable(
        name, columns, pd.Index(owner_ids, copy=False), as_text(items).to_numpy(zero_copy_only=False)
    )
