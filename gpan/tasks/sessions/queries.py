"""Sessions as queries: from lists of ids, or from a table of events."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gpan.core.dataset import UNKNOWN, Ids, Queries, Vocabulary
from gpan.core.ids import as_ids, as_list
from gpan.core.model import Model
from gpan.core.sorting import counts_of, ranges
from gpan.core.task import EncodedQueries, Vocabularies
from gpan.events.encoding import details, earlier_events
from gpan.events.events import Events
from gpan.events.moments import SETS, as_set
from gpan.tasks.sessions.prepare import sessionize

LONG_SESSION = 2
"""In windows. A longer session is cut short before its ids are looked up."""
_EACH_QUERY = "Each query, as in [['a', 'b'], ['c']],"


def encode_lists(
    model: Model[Any], items: Vocabulary, sessions: Iterable[Any], window: int | None
) -> EncodedQueries:
    """Number each session's items. With a `window`, only that many known ones at its end are sure to stay."""
    lists = [as_list(session, _EACH_QUERY) for session in as_list(sessions, "queries")]
    are_sets = model.sizes.get(SETS)
    for at, ids in enumerate(lists):
        if window and len(ids) > LONG_SESSION * window and not are_sets:
            numbers = items.encode(end := as_ids(ids[-LONG_SESSION * window :], _EACH_QUERY))
            known = np.count_nonzero((numbers != UNKNOWN) & (numbers < model.catalogue_size))
            ids = end if known >= window else ids
        ids = [text for text in as_ids(ids, _EACH_QUERY) if text]
        lists[at] = as_set(ids) if are_sets else ids
    ids = list(chain.from_iterable(lists))
    moment = {"moment": torch.zeros(len(ids), dtype=torch.int32)} if are_sets else {}
    return _encode(model, items, ids, map(len, lists), **moment)


def encode_table(
    model: Model[Any], known: Vocabularies, table: Events, owners: Ids, idle_minutes: float
) -> Callable[[slice], EncodedQueries]:
    """Each of the sessions `owners`, or each such visitor's latest, with the visitor's earlier events."""
    events = sessionize(table, idle_minutes)
    clicks = events[(events.item_ids != "")[events.items]]  # the other rows only name their session
    lengths = counts_of(clicks.owners, len(events.owner_ids))
    first = lengths.cumsum() - lengths
    asked = Vocabulary(events.owner_texts()).encode(owners)  # of equal ids, it finds the last
    earlier = earlier_events([clicks], known, events)

    def lookup(rows: slice) -> EncodedQueries:
        sessions: NDArray[np.int64] = asked[rows]
        own = clicks[ranges(first[sessions], lengths[sessions])]
        columns = details(own, known)
        if earlier is not None:
            columns["earlier"] = earlier[torch.from_numpy(sessions)].known(model.catalogue_size)
        return _encode(model, known["items"], own.item_ids[own.items], lengths[sessions], **columns)

    return lookup


def _encode(
    model: Model[Any], items: Vocabulary, ids: Ids, lengths: Iterable[int], **columns: Any
) -> EncodedQueries:
    numbers, unknown = items.extend(ids)
    queries = Queries.of(numbers, lengths)
    queries = replace(queries, **columns) if columns else queries
    known = queries.known(model.catalogue_size)
    if model.repeats_unknown:
        return EncodedQueries(queries, unknown, known.is_empty, unknown_ids=unknown.tolist())
    return EncodedQueries(known, unknown[:0], known.is_empty, unknown_ids=unknown.tolist())
