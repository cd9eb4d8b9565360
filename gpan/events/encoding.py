"""What a model gets of events besides their items: times, types, moments, and a visitor's earlier events."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from gpan.core.dataset import UNKNOWN, Queries, Vocabulary, hash_ids
from gpan.core.sorting import stable_order
from gpan.events.events import Events
from gpan.events.moments import run_starts

TYPES = "types"
"""The name of the vocabulary of event types, which only a log with types has."""
MAX_TYPES = 100


def type_vocabulary(events: Events) -> dict[str, Vocabulary]:
    """The vocabulary TYPES, the most frequent first and then the goal; or nothing."""
    if "type" not in events.columns:
        return {}
    counts = events.type_counts()
    names = sorted(counts, key=lambda name: (-counts[name], name))
    if "goal" in events.columns and events.columns["goal"].any():
        goal = events.type_names[events.columns["type"][events.columns["goal"].argmax()]]
        names[1:] = sorted(names[1:], key=lambda name: name != goal)
    return {TYPES: Vocabulary(names[:MAX_TYPES])}


def details(events: Events, known: Mapping[str, Vocabulary]) -> dict[str, Any]:
    """Those of the tensors `time`, `type` and `moment` that `events` have, as `Queries` takes them."""
    columns = {role: own for role, own in events.columns.items() if role in ("time", "moment")}
    if TYPES in known and "type" in events.columns:
        columns["type"] = known[TYPES].encode(events.type_names).astype(np.int8)[events.columns["type"]]
    return {role: torch.from_numpy(np.require(own, requirements="W")) for role, own in columns.items()}


def fingerprinted(events: Events) -> list[Any]:
    """The types, moments and sessions' visitors that `events` have, as `fingerprint` takes them."""
    columns = events.columns
    found: list[Any] = []
    if "type" in columns:
        found.append((hash_ids(np.array(events.type_names, object)), columns["type"]))
    if "moment" in columns:
        found.append(run_starts(columns["moment"]))
    if "user" in columns and events.owner_role == "session":
        found.append((events.user_hashes, columns["user"]))
    return found


def earlier_events(
    logs: Sequence[Events], known: Mapping[str, Vocabulary], sessions: Events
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
    parts = []
    for log in (*logs[:-1], logs[-1][: logs[-1].owners.searchsorted(sessions.owners.max(), side="right")]):
        owner = pd.Index(hashes).get_indexer(pd.Index(log.user_hashes)).astype(np.int32)[log.columns["user"]]
        item = known["items"].encode(log.item_ids).astype(np.int32)[log.items]
        rows = (log.timestamps < latest[owner]) & (item != UNKNOWN)
        found = {role: tensor.numpy() for role, tensor in details(log, known).items()}
        found |= {"values": item, "owner": owner, "time": log.timestamps}
        parts.append({role: column[rows] for role, column in found.items()})
    shared = set(parts[0]).intersection(*parts)
    columns = {role: np.concatenate([part.pop(role) for part in parts]) for role in shared}
    order = stable_order(columns["time"])
    bounds = columns["time"][order].searchsorted(began)
    keys = columns.pop("owner")[order].astype(np.int64) << 32  # the visitor, and then the place in time
    keys += np.arange(len(keys), dtype=np.int32)
    keys.sort()
    start = keys.searchsorted(visitor << 32)
    end = keys.searchsorted((visitor << 32) + bounds)
    keys &= 0xFFFFFFFF
    order = order[keys]
    if sessions.times is None:
        del columns["time"]
    tensors: dict[str, Any] = {role: torch.from_numpy(columns.pop(role)[order]) for role in list(columns)}
    return Queries(start=torch.from_numpy(start).int(), end=torch.from_numpy(end).int(), **tensors)
