"""Reads the sessions or users to recommend for, from a file or a DataFrame of events."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd

from gpan.catalog.live_events import columns_of
from gpan.catalog.models import task_named
from gpan.catalog.tables import event_table, strictness
from gpan.core.errors import InputError
from gpan.core.model import Model
from gpan.core.task import Vocabularies
from gpan.events.cleaning.config import CleaningConfig
from gpan.events.moments import SETS, has_moments, sort_moments
from gpan.events.task import TableQueries
from gpan.ingest.events import Data, read_events, source_name
from gpan.ingest.parse import NO_NUMBER

if TYPE_CHECKING:
    from gpan.ranking.live import Live


def read_queries(
    data: Data,
    model: Model[Any],
    known: Vocabularies,
    until: int,
    live: "Live | None",
    columns: str | None,
    on_note: Callable[[str], None],
) -> TableQueries:
    """One query for each session or user in `data`. `on_note` gets a message about dropped rows.

    `until` is the time of the latest event that the model has learned, and `live` has any later ones.
    """
    task = task_named(model.task.name)
    settings = cast(CleaningConfig, model.config.data)
    options: dict[str, Any] = {"cached": False, **strictness(settings)}
    events = read_events(data, task.query_columns, columns, **options)
    dropped = {reason: (rows, events.notes[reason]) for reason, rows in events.dropped.items()}
    table = event_table(source_name(data), events)
    owners = table.owner_texts(pd.unique(table.owners))
    names: pd.Index[Any] = pd.Index(owners, dtype="str", name=table.owner_role)
    if isinstance(data, pd.DataFrame) and (label := events.labels.get(table.owner_role)) in data.columns:
        names = _as_in_frame(names, data[label])
    if kind := task.history_columns(model):
        with suppress(InputError):  # it names users, and no items of theirs
            options["most_bad"] = 1.0  # a row may only name its user
            events = read_events(data, kind, columns, **options)
            table = event_table(table.name, events)
            if NO_NUMBER in events.dropped:
                dropped[NO_NUMBER] = events.dropped[NO_NUMBER], events.notes[NO_NUMBER]
    for reason, (rows, note) in dropped.items():
        on_note(f"Dropped as {reason}, {rows:,} rows: {note}.")
    table.sort_by_time()
    if live:
        return TableQueries(names, live.lookup(columns_of(table, model), str(names.name), owners))
    if settings.rules > 3 and "item" in table.columns and (model.sizes.get(SETS) or has_moments(table)):
        sort_moments(table)
    return TableQueries(names, task.queries_in(model, known, table, owners, until))


def _as_in_frame(ids: "pd.Index[Any]", column: "pd.Series[Any]") -> "pd.Index[Any]":
    """The ids as the user's `column` has them, in value and type, so that the two can be joined."""
    distinct = column.dropna().drop_duplicates()
    texts = distinct.astype("str").str.strip()
    texts = texts.str.removesuffix(".0") if distinct.dtype.kind == "f" else texts
    places = pd.Index(texts).get_indexer(ids) if texts.is_unique else np.array([-1])
    return ids if (places < 0).any() else pd.Index(distinct.iloc[places], name=ids.name)
