"""Reads the sessions or users to recommend for, from a file or a DataFrame of events."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import numpy as np
import pandas as pd

from gpan.catalog.tables import event_table, strictness
from gpan.cleaning.config import CleaningConfig
from gpan.core.dataset import UNKNOWN, Vocabulary
from gpan.core.errors import InputError
from gpan.core.event_table import EventTable
from gpan.core.model import Model
from gpan.core.sorting import grouped_order
from gpan.core.task import TableQueries
from gpan.events.moments import SETS, has_moments, sort_moments
from gpan.ingest.events import Data, read_events, source_name


def read_queries(
    data: Data, model: Model[Any], columns: str | None, on_note: Callable[[str], None]
) -> TableQueries:
    """One query for each session or user in `data`. `on_note` gets a message about dropped rows."""
    task = model.task
    settings = cast(CleaningConfig, model.config.data)
    types = task.event_types(settings)
    events = read_events(data, task.query_columns, columns, types=types, cached=False, **strictness(settings))
    for reason, rows in events.dropped.items():
        on_note(f"Dropped as {reason}, {rows:,} rows: {events.notes[reason]}.")
    table = event_table(source_name(data), events)
    named = pd.unique(table.owners)
    queries = task.queries_in(_oldest_first(table, model), named, settings)
    label = events.labels.get(str(queries.owners.name))
    if isinstance(data, pd.DataFrame) and label in data.columns:
        return replace(queries, owners=_as_in_frame(queries.owners, data[label]))
    return queries


def with_new_users(
    queries: TableQueries, data: Data, model: Model[Any], users: Vocabulary, columns: str | None
) -> TableQueries:
    """`queries` of users, where one who is not among `users` is asked for by their items in `data`."""
    asked, settings = queries.lookup(slice(None)), cast(CleaningConfig, model.config.data)
    if not len(new := np.flatnonzero(users.encode(asked) == UNKNOWN)):
        return queries
    lenient: dict[str, Any] = strictness(settings) | {"most_bad": 1.0}  # a row may only name its user
    try:
        types = model.task.event_types(settings)
        events = read_events(data, "histories", columns, types=types, cached=False, **lenient)
    except InputError:  # it names users, and no items of theirs
        return queries
    table = _oldest_first(event_table(source_name(data), events), model)
    order, counts = grouped_order(table.owners, len(table.owner_ids))
    items, ends = table.item_ids[table.items[order]], counts.cumsum()
    owners = Vocabulary(table.owner_texts(slice(None))).encode([asked[place] for place in new])
    for place, owner in zip(new[owners != UNKNOWN], owners[owners != UNKNOWN], strict=True):
        asked[place] = items[ends[owner] - counts[owner] : ends[owner]]
    return replace(queries, lookup=asked.__getitem__)


def _oldest_first(table: EventTable, model: Model[Any]) -> EventTable:
    """The rows in the order that the model's training data would have them in."""
    table.sort_by_time()
    has_sets = model.sizes.get(SETS) or has_moments(table)
    if has_sets and "item" in table.columns and cast(CleaningConfig, model.config.data).rules > 3:
        sort_moments(table)
    return table


def _as_in_frame(ids: "pd.Index[Any]", column: "pd.Series[Any]") -> "pd.Index[Any]":
    """The ids as the user's `column` has them, in value and type, so that the two can be joined."""
    distinct = column.dropna().drop_duplicates()
    texts = distinct.astype("str").str.strip()
    texts = texts.str.removesuffix(".0") if distinct.dtype.kind == "f" else texts
    places = pd.Index(texts).get_indexer(ids) if texts.is_unique else np.array([-1])
    return ids if (places < 0).any() else pd.Index(distinct.iloc[places], name=ids.name)
