"""A user's log and its ready-made test part, read and cleaned."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpan.core.errors import InputError
from gpan.events.cleaning.config import KEEP, CleaningConfig
from gpan.events.cleaning.rules import clean
from gpan.events.events import CleaningSummary, Events, Rule
from gpan.events.moments import sort_moments, ties_are_sets
from gpan.ingest.events import Data, ParsedLog, RemoteMap, check_types, read_events, source_name
from gpan.ingest.forgotten import Forgotten
from gpan.ingest.ids import Ids
from gpan.ingest.names import is_basket
from gpan.ingest.parse import BAD
from gpan.ingest.table import as_text, encode, tidy

PURCHASES = {"purchase", "purchased", "buy", "bought", "order", "orders", "order completed", "transaction"}


@dataclass(frozen=True)
class Input:
    """DATA as the user gave it."""

    data: Data
    test: Data | None = None
    columns: str | None = None
    remote_map: RemoteMap | None = None
    forgotten: Forgotten | None = None


def read_tables(
    given: Input, task: str, config: CleaningConfig, rules: Mapping[str, Rule]
) -> tuple[list[Events], CleaningSummary]:
    """The log, then the test part if there is one. With `data.event_weights`, each event gets its type's."""
    tables, dropped, notes = [], Counter[str](), dict[str, str]()
    for prefix, data in (("", given.data), ("test ", given.test))[: 1 + (given.test is not None)]:
        assert data is not None
        events = read_events(
            data,
            task,
            given.columns,
            remote_map=given.remote_map,
            forgotten=given.forgotten,
            **strictness(config),
        )
        name = "the test data" if prefix else source_name(data)
        tables.append(event_table(name, events))
        cleaned, found = clean(tables[-1], config, rules)
        if weights := config.weights:
            tables[-1].columns["weight"] = _type_weights(tables[-1], weights)
        if weights and not prefix:
            found |= _check_weights(tables[-1], weights, config)
        if goal := config.goal_type:
            tables[-1].columns["goal"] = _is_goal(tables[-1], goal)
        if hasattr(config, "goal") and not prefix:
            found |= _goal_note(tables[-1], goal)
        if config.rules == 3:
            tables[-1].columns.pop("type", None)
        dropped.update({**events.dropped, **cleaned})
        notes |= {
            prefix + key: note for key, note in {**events.notes, **found}.items() if note != notes.get(key)
        }
    if config.rules > 3 and ties_are_sets(tables[0]):
        for table in tables:
            sort_moments(table)
        if tables[0].mostly_sets:
            notes["sets"] = "most events are lines of one order or moment, so their rows' order is ignored"
    return tables, CleaningSummary(dropped, notes, (*BAD, *rules))


def _type_weights(table: Events, weights: Mapping[str, float]) -> NDArray[np.float32]:
    """Each event's weight."""
    if "type" not in table.columns:
        raise InputError(
            f"data.event_weights needs a column of types in {table.name}. Name it with --columns type=NAME."
        )
    of_types = np.array([weights.get(kind, 1.0) for kind in table.type_names], np.float32)
    return of_types.take(table.columns["type"])


def _is_goal(table: Events, goal: str) -> NDArray[np.bool_]:
    """For each event, whether it has that type."""
    if "type" not in table.columns:
        raise InputError(f"--goal needs a column of types in {table.name}. Name it with --columns type=NAME.")
    kinds = _kept_types(table)
    check_types("--goal", f"what is kept of {table.name}", [goal], kinds, ", ".join(sorted(kinds)[:12]))
    return np.asarray(table.columns["type"] == table.type_names.index(goal))


def _goal_note(table: Events, goal: str) -> dict[str, str]:
    if goal:
        return {"goal": f"{goal}: only these events are ranked for and measured (data.goal)"}
    kinds = _kept_types(table) if "type" in table.columns else set()
    bought = sorted(kinds & PURCHASES)
    return (
        {"goal": f"none; to rank for purchases, add --goal {bought[0]}"}
        if bought and kinds - PURCHASES
        else {}
    )


def _kept_types(table: Events) -> set[str]:
    counts = np.bincount(table.columns["type"], minlength=len(table.type_names))
    return {kind for kind, count in zip(table.type_names, counts, strict=True) if count}


def _check_weights(table: Events, weights: Mapping[str, float], config: CleaningConfig) -> dict[str, str]:
    """A weight for a type whose rows were all dropped matches nothing either."""
    kinds = _kept_types(table) if config.rules > 3 else set(table.type_names)
    name = f"what is kept of {table.name}"
    return check_types("data.event_weights", name, list(weights), kinds, ", ".join(sorted(kinds)[:12]))


def strictness(config: CleaningConfig) -> dict[str, Any]:
    """The settings that `read_events` takes."""
    return {
        "rules": config.rules,
        "marks_are_ids": config.missing_ids == KEEP,
        "most_bad": config.max_bad_rows,
        "weighted": [*config.weights, *filter(None, [config.goal_type])],
        "types": config.types,
    }


def event_table(name: str, events: ParsedLog) -> Events:
    """It takes the columns out of `events`, so that nothing else keeps them in memory."""
    found = events.columns
    owners, *others = (found[role] for role in found if role in ("session", "user"))
    items = found["item"].values if "item" in found else owners.values[:0]  # a list of users has none
    columns = {role: c.codes if isinstance(c, Ids) else c for role, c in found.items()}
    table = Events(name, columns, _index(owners), as_text(items).to_numpy(zero_copy_only=False))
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
    are_integers = ids.values.type == "int64" and not ids.values.null_count
    values = ids.values.to_numpy() if are_integers else pd.array(as_text(ids.values), dtype="str")
    index: pd.Index[Any] = pd.Index(values, copy=False)
    return index
