"""What a model gets of events besides their items: times, types, moments, and a visitor's earlier events."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gpan.core.dataset import UNKNOWN, Queries, Vocabulary
from gpan.core.event_table import EventTable
from gpan.core.sorting import counts_of, stable_order
from gpan.events.moments import run_starts

TYPES = "types"
"""The name of the vocabulary of event types, which only a log with types has."""
MAX_TYPES = 100


def type_vocabulary(events: EventTable) -> dict[str, Vocabulary]:
    """The vocabulary TYPES, the most frequent first; or nothing."""
    if "type" not in events.columns:
        return {}
    counts = dict(
        zip(events.type_names, counts_of(events.columns["type"], len(events.type_names)), strict=True)
    )
    names = sorted((name for name in counts if counts[name]), key=lambda name: (-counts[name], name))
    return {TYPES: Vocabulary(names[:MAX_TYPES])}


def details(events: EventTable, known: Mapping[str, Vocabulary]) -> dict[str, Any]:
    """Those of the tensors `time`, `type` and `moment` that `events` have, as `Queries` takes them."""
    columns: dict[str, Any] = {
        role: own for role, own in events.columns.items() if role in ("time", "moment")
    }
    if TYPES in known and "type" in events.columns:
        columns["type"] = known[TYPES].encode(events.type_names).astype(np.int8)[events.columns["type"]]
    return {role: torch.from_numpy(np.require(own, requirements="W")) for role, own in columns.items()}


def earlier_events(
    logs: Sequence[EventTable], known: Mapping[str, Vocabulary], sessions: EventTable
) -> Queries | None:
    """For each of `sessions`, its visitor's events in `logs` from before it began, on known items.

    A session's visitor is the user of its last event. The last log is the sessions' own: those of its
    sessions that come after them all are left out, as they belong to a later split.
    """
    if not logs or "user" not in sessions.columns or not len(sessions):
        return None
    starts = np.flatnonzero(run_starts(sessions.owners))
    user = sessions.columns["user"][np.append(starts[1:], len(sessions)) - 1]
    visitor, hashes = pd.factorize(sessions.user_hashes[user])
    began = np.where(user < 0, np.iinfo(np.int64).min, sessions.timestamps[starts])
    latest = np.full(len(hashes) + 1, np.iinfo(np.int64).min)  # the last is for anyone else
    np.maximum.at(latest, visitor, began)
    parts: list[dict[str, Tensor]] = []
    for log in (*logs[:-1], logs[-1][: logs[-1].owners.searchsorted(sessions.owners[-1], side="right")]):
        owner = pd.Index(hashes).get_indexer(pd.Index(log.user_hashes)).astype(np.int32)[log.columns["user"]]
        item = known["items"].encode(log.item_ids).astype(np.int32)[log.items]
        rows = (log.timestamps < latest[owner]) & (item != UNKNOWN)
        own = {"values": item[rows], "owner": owner[rows], "when": log.timestamps[rows]}
        parts.append({name: torch.from_numpy(c) for name, c in own.items()} | details(log[rows], known))
    shared = [name for name in parts[0] if all(name in part for part in parts)]
    columns: dict[str, Any] = {name: torch.cat([part.pop(name) for part in parts]) for name in shared}
    when = columns.pop("when").numpy()
    by_time = stable_order(when)
    # Each event's key is its visitor, and then its place in time.
    keys = (columns.pop("owner").numpy()[by_time].astype(np.int64) << 32) + np.arange(len(when))
    keys.sort()
    order = torch.from_numpy(by_time[keys & 0xFFFFFFFF])
    start = keys.searchsorted(visitor << 32)
    end = keys.searchsorted((visitor << 32) + when[by_time].searchsorted(began))
    columns = {name: column[order] for name, column in columns.items()}
    return Queries(start=torch.from_numpy(start).int(), end=torch.from_numpy(end).int(), **columns)
