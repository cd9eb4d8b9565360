"""A user's log and its ready-made test part, read and cleaned."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from gpan.core.errors import InputError
from gpan.events.cleaning.config import KEEP, CleaningConfig
from gpan.events.cleaning.rules import clean
from gpan.events.events import Events
from gpan.events.log import EventTask, Log
from gpan.events.moments import sort_moments, ties_are_sets
from gpan.ingest.events import Data, ParsedLog, check_types, read_events, source_name
from gpan.ingest.ids import Ids
from gpan.ingest.names import is_basket
from gpan.ingest.parse import BAD
from gpan.ingest.table import as_text, encode, tidy

PURCHASES = {"purchase", "purchased", "buy", "bought", "order", "orders", "order completed", "transaction"}


def read_log(
    task: EventTask[Any, Any], config: CleaningConfig, data: Data, test: Data | None, **options: Any
) -> Log:
    """Read and clean `data`, and any ready-made `test` part. The `options` are those of `read_events`."""
    tables, dropped, notes = [], Counter[str](), dict[str, str]()
    for prefix, source in {"": data, "test ": test}.items():
        if source is None:
            continue
        read = read_events(source, task.name, **options, **strictness(config))
        table = event_table("the test data" if prefix else source_name(data), read)
        cleaned, found = clean(table, config, task.cleaning_rules)
        _add_weights_and_goal(table, config)
        found |= {} if prefix else _type_notes(table, config)
        if config.rules == 3:
            table.columns.pop("type", None)
        tables.append(table)
        dropped.update({**read.dropped, **cleaned})
        found = {**read.notes, **found}
        notes |= {prefix + key: note for key, note in found.items() if note != notes.get(key)}
    if config.rules > 3 and ties_are_sets(tables[0]):
        for table in tables:
            sort_moments(table)
        if tables[0].mostly_sets:
            notes["sets"] = "most events are lines of one order or moment, so their rows' order is ignored"
    log = task.prepare(tables, config)
    reasons = (*BAD, *task.cleaning_rules)
    return replace(
        log, dropped={**dropped, **log.dropped}, notes={**notes, **log.notes}, raw=True, cleaned=reasons
    )


def _add_weights_and_goal(table: Events, config: CleaningConfig) -> None:
    """The columns `weight` and `goal`, where the settings ask for them."""
    weights, goal = config.weights, config.goal_type
    if (weights or goal) and "type" not in table.columns:
        key = "data.event_weights" if weights else "--goal"
        raise InputError(f"{key} needs a column of types in {table.name}. Name it with --columns type=NAME.")
    if weights:
        of_types = np.array([weights.get(kind, 1.0) for kind in table.type_names], np.float32)
        table.columns["weight"] = of_types.take(table.columns["type"])
    if goal:
        _check_kept("--goal", table, [goal], set(table.type_counts()))
        table.columns["goal"] = table.columns["type"] == table.type_names.index(goal)


def _type_notes(table: Events, config: CleaningConfig) -> dict[str, str]:
    """On the goal, and on weights that match nothing, as one does whose type's rows were all dropped."""
    notes = {}
    if config.weights:
        kinds = set(table.type_counts()) if config.rules > 3 else set(table.type_names)
        notes = _check_kept("data.event_weights", table, list(config.weights), kinds)
    if config.goal_type:
        notes["goal"] = f"{config.goal_type}: only these events are ranked for and measured (data.goal)"
    elif hasattr(config, "goal") and "type" in table.columns:
        kinds = set(table.type_counts())
        if kinds & PURCHASES and kinds - PURCHASES:
            notes["goal"] = f"none; to rank for purchases, add --goal {min(kinds & PURCHASES)}"
    return notes


def _check_kept(key: str, table: Events, wanted: list[str], kinds: set[str]) -> dict[str, str]:
    return check_types(key, f"what is kept of {table.name}", wanted, kinds, ", ".join(sorted(kinds)[:12]))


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
        columns[table.other_role] = np.where(other.missing, -1, other.codes)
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
