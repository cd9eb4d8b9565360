"""Sessions as queries: from lists of ids, or from a table of events."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpan.core.dataset import UNKNOWN, Queries, Vocabulary
from gpan.core.event_table import EventTable
from gpan.core.ids import as_ids, as_list
from gpan.core.task import EncodedQueries, TableQueries
from gpan.sessions.prepare import sessionize

LONG_SESSION = 2
"""In windows. A longer session is cut short before its ids are looked up."""
EACH_QUERY = "Each query, as in [['a', 'b'], ['c']],"


def encode_sessions(
    sessions: Iterable[Any], items: Vocabulary, catalogue: int, window: int | None, keep_unknown: bool
) -> EncodedQueries:
    """Number each session's items. With a `window`, only that many known ones at its end are sure to stay.

    The model knows the first `catalogue` of the `items`.
    """
    lists = [as_list(session, EACH_QUERY) for session in as_list(sessions, "queries")]
    for at, ids in enumerate(lists):
        if window and len(ids) > LONG_SESSION * window:
            numbers = items.encode(end := as_ids(ids[-LONG_SESSION * window :], EACH_QUERY))
            ids = end if np.count_nonzero((numbers != UNKNOWN) & (numbers < catalogue)) >= window else ids
        lists[at] = [text for text in as_ids(ids, EACH_QUERY) if text]
    numbers, unknown = items.extend(list(chain.from_iterable(lists)))
    queries = Queries.of(numbers, map(len, lists))
    known = queries.known(catalogue)
    fallback = known.is_empty
    return (
        EncodedQueries(queries, unknown, fallback)
        if keep_unknown
        else EncodedQueries(known, unknown[:0], fallback)
    )


def sessions_in(table: EventTable, named: NDArray[Any], idle_minutes: float) -> TableQueries:
    """Each session, or each visitor's latest, for the `named` ones."""
    role = table.owner_role
    found, latest = sessionize(table, idle_minutes), np.zeros(len(table.owner_ids), np.int64)
    sessions = found.sessions
    latest[found.owners] = np.arange(len(sessions))
    ends = np.cumsum(sessions.lengths)[latest[named]]
    starts = ends - sessions.lengths[latest[named]]

    def lookup(rows: slice) -> list[Any]:
        edges = zip(starts[rows], ends[rows], strict=True)
        return [sessions.ids[sessions.clicks[start:end]].tolist() for start, end in edges]

    return TableQueries(pd.Index(table.owner_texts(named), dtype="str", name=role), lookup)
