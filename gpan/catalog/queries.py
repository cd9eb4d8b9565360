"""What a saved model is given in a file or a DataFrame: queries, and the events since its training."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from gpan.catalog.models import task_named
from gpan.catalog.tables import event_table, strictness
from gpan.core.dataset import NO_TIME, UNKNOWN
from gpan.core.errors import InputError
from gpan.core.model import Model
from gpan.core.task import Vocabularies
from gpan.events.cleaning.config import KEEP, CleaningConfig
from gpan.events.events import Events
from gpan.events.log import TableQueries
from gpan.events.moments import SETS, has_moments, sort_moments
from gpan.ingest.events import Data, read_events, source_name
from gpan.ingest.formats import arrow_column
from gpan.ingest.names import GUEST_IDS, is_interest
from gpan.ingest.parse import NO_NUMBER
from gpan.ingest.table import BadCell, Column, as_text, encode, is_missing, tidy
from gpan.ingest.times import parse_times
from gpan.tasks.users import UserTask

if TYPE_CHECKING:
    from gpan.ranking.live import Live

TEXTS = ("item", "session", "user", "type", "id")
Columns = dict[str, NDArray[Any]]
"""The TEXTS, with "" for a gap; `time`, in nanoseconds or NO_TIME; and `liked`."""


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
        return TableQueries(names, live.lookup(_columns_of(table, model), str(names.name), owners))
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


def read_live_events(
    data: Data, model: Model[Any], known: Vocabularies, columns: str | None, on_note: Callable[[str], None]
) -> Columns:
    """The events in `data` that show interest. A frame with no other columns than ours needs no guessing."""
    settings = cast(CleaningConfig, model.config.data)
    names = list(data.columns) if isinstance(data, pd.DataFrame) and not columns else []
    if "item" in names and len(names) == len({*TEXTS, "time"}.intersection(names)):
        events = _of_frame(cast(pd.DataFrame, data), settings)
    else:
        events = _of_log(data, model, columns, on_note)
    if settings.missing_ids != KEEP:
        codes, users = pd.factorize(events["user"])
        is_guest = pd.Index(users, dtype="str").str.lower().isin(GUEST_IDS) & (users != "0")
        if "users" in known:
            is_guest[is_guest] = known["users"].encode(users[is_guest]) == UNKNOWN
        events["user"] = np.where(is_guest[codes], "", events["user"])
    codes, types = pd.factorize(events["type"])
    names = [name.lower() for name in types]
    events["type"] = np.array(names, object)[codes]
    is_wanted = np.array([_is_wanted(name, settings) for name in names], bool)[codes]
    is_whole = (events["item"] != "") & ((events["session"] != "") | (events["user"] != ""))
    if dropped := np.count_nonzero(is_wanted & ~is_whole):
        on_note(f"Dropped {dropped:,} events: each needs an item, and a session or a user who is no guest.")
    return {name: column[is_wanted & is_whole] for name, column in events.items()}


def _is_wanted(event_type: str, settings: CleaningConfig) -> bool:
    if settings.types and event_type:
        return event_type in map(str.lower, settings.types)
    return is_interest(event_type) or event_type in settings.weights


def _blank(rows: int) -> Columns:
    texts = {name: np.full(rows, "", object) for name in TEXTS}
    return texts | {"time": np.full(rows, NO_TIME), "liked": np.ones(rows, bool)}


def _of_frame(frame: pd.DataFrame, settings: CleaningConfig) -> Columns:
    if "session" not in frame and "user" not in frame:
        raise InputError("The events need a column session or user.")
    events = _blank(len(frame))
    for name in frame.columns if len(frame) else ():
        column = arrow_column(frame[name])
        column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        if column.null_count == len(column):
            continue
        if name == "time":
            events[name] = _times(column)
            continue
        codes, texts = encode(tidy(column))
        ids = texts.to_numpy(zero_copy_only=False)
        events[name] = (ids if settings.missing_ids == KEEP else np.where(is_missing(texts), "", ids))[codes]
    return events


def _times(column: Column) -> NDArray[np.int64]:
    try:
        times = parse_times(column)
        if times.unusable.any() and (bad := times.unusable & ~is_missing(as_text(column))).any():
            raise BadCell(bad, "is no time. Write it as 2025-03-01T12:30:00Z, or in Unix seconds.")
    except BadCell as cell:
        raise InputError(f"The time {str(column[cell.row])!r} of event {cell.row} {cell}") from None
    return np.where(times.unusable, NO_TIME, times.values)


def _of_log(data: Data, model: Model[Any], columns: str | None, on_note: Callable[[str], None]) -> Columns:
    task = task_named(model.task.name)
    options = strictness(cast(CleaningConfig, model.config.data))
    kind = task.history_columns(model) or task.query_columns
    parsed = read_events(data, kind, columns, cached=False, **options)
    for reason, rows in parsed.dropped.items():
        on_note(f"Dropped as {reason}, {rows:,} rows: {parsed.notes[reason]}.")
    table = event_table(source_name(data), parsed)
    table.sort_by_time()
    return _columns_of(table, model)


def _columns_of(table: Events, model: Model[Any]) -> Columns:
    """The events of a table that was read for this model."""
    if "item" not in table.columns:
        return _blank(0)
    table = table[(table.item_ids != "")[table.items]]  # the other rows only name their session
    events = _blank(len(table))
    events["item"] = table.item_ids[table.items]
    events[table.owner_role] = table.owner_texts()[table.owners]
    if table.other_ids is not None:
        texts = table.other_ids.astype("str").to_numpy(object, na_value="")
        events[table.other_role] = np.append(texts, "")[table.columns[table.other_role]]
    if "type" in table.columns:
        events["type"] = np.array(table.type_names, object)[table.columns["type"]]
    if table.times is not None:
        events["time"] = table.times
    if "rating" in table.columns:
        liked_from = cast(UserTask[Any, Any], model.task).liked_from(model)
        events["liked"] = table.ratings >= cast(float, liked_from)
    return events
