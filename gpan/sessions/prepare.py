"""A table of clicks -> sessions in order of time, with the latest set aside as the test split."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpan.core.dataset import hash_ids
from gpan.core.errors import InputError
from gpan.core.event_table import MINUTE, CleaningSummary, EventTable, hashes_of, is_coarse
from gpan.core.sorting import counts_of, grouped_order, last_indices, map_chunks, parallel_take
from gpan.events.moments import run_starts
from gpan.sessions.config import SessionDataConfig
from gpan.sessions.data import Sessions
from gpan.sessions.log import SINGLE, SessionLog, digest_of

Integers = NDArray[np.int64]
HISTORIES = "To learn from each user's whole history, add --task topn"


def sessionize(table: EventTable, idle_minutes: float) -> EventTable:
    """Events by session, in the order of their last clicks. A user's are cut at every longer pause.

    The rows must be in order of time. A session that is cut from a user's events has that user's id.
    It uses the table up, so that its memory is free for the sessions.
    """
    columns = table.columns
    owners = table.owners
    session = owners
    user_ids = table.other_ids
    if table.owner_role == "user" and table.times is not None:
        session = _cut_at_pauses(owners, len(table.owner_ids), table.times, idle_minutes * MINUTE)
        user_ids = table.owner_ids
    elif table.owner_role == "user":
        del columns["user"]
    columns.pop("session", None)
    last = last_indices(session, session.max() + 1)
    last_rows = np.sort(last[last >= 0])
    session_ids = table.owner_ids[parallel_take(owners, last_rows)]
    session = parallel_take(last_indices(parallel_take(session, last_rows), len(last)), session)
    steps = columns.pop("order", None)
    if steps is None or table.times is not None:
        rows, lengths = grouped_order(session, len(last_rows))
    else:
        by_step = np.argsort(steps, kind="stable")
        rows, lengths = grouped_order(session[by_step], len(last_rows))
        rows = by_step[rows].astype(np.int32)
    del session, owners
    grouped = {role: parallel_take(columns.pop(role), rows) for role in list(columns)}
    if "time" not in grouped:
        grouped["row"] = rows.astype(np.int64)
    del rows
    grouped = {"session": np.arange(len(lengths), dtype=np.int32).repeat(lengths), **grouped}
    return replace(table, columns=grouped, owner_ids=session_ids, other_ids=user_ids)


def _sessions_of(events: EventTable, rules: int) -> Sessions:
    """Add a hash of each session's id where there are no exact times to recognise its events by."""
    timed = events.times is not None
    owners = None if timed and not is_coarse(events.timestamps) else hashes_of(events.owner_ids)
    events.owner_ids = pd.RangeIndex(len(events.owner_ids))
    if rules == 3:
        events.columns.pop("user", None)
    elif "user" in events.columns:
        events.other_ids = pd.Index(events.user_hashes[:-1])
    lengths = counts_of(events.owners, len(events.owner_ids))
    weights = events.columns.pop("weight", None)
    return Sessions(
        events.item_ids, events.items, lengths, None, None, events.timestamps, timed, owners, weights, events
    )


def _cut_at_pauses(user: NDArray[Any], users: int, times: Integers, pause: float) -> NDArray[np.int32]:
    """Each click's session. The clicks are in order of time."""
    by_user, lengths = grouped_order(user, users)
    cuts = map_chunks(lambda _, at: np.diff(times[by_user[at]], prepend=0) > pause, lengths)
    starts, session = np.concatenate(list(cuts)), np.empty(len(user), np.int32)
    starts[(np.cumsum(lengths) - lengths)[lengths > 0]] = True
    session[by_user] = np.cumsum(starts, dtype=np.int32)
    return session


def prepare(tables: Sequence[EventTable], config: SessionDataConfig, summary: CleaningSummary) -> SessionLog:
    """Drop one-click sessions and set the test split aside, unless it is the second of the `tables`."""
    roles = [table.owner_role for table in tables]
    how = "as the data gives them" if roles[0] == "session" else "one for each visitor, as there are no times"
    if roles[0] == "user" and tables[0].times is not None:
        pause = f"{config.idle_minutes:g} minutes"
        how = f"each visitor's clicks, cut at pauses of over {pause} (data.idle_minutes)"
    grouped = [sessionize(table, config.idle_minutes) for table in tables]
    found = [_sessions_of(events, config.rules) for events in grouped]
    visits: list[tuple[EventTable, ...]] = [
        (events,) if "user" in events.columns else () for events in grouped
    ]
    if len(visits) == 2 and visits[1] and all(own.timed for own in found):
        visits[1] = visits[0] + visits[1]
    with ThreadPoolExecutor(1) as pool:
        digest = pool.submit(
            digest_of, *found, more=[c for own in grouped if config.rules > 3 for c in _details(own)]
        )
        splits = [replace(own, visits=v).without_singles() for own, v in zip(found, visits, strict=True)]
    for split, role, table in zip(splits, roles, tables, strict=True):
        if not split:
            remedy = (
                "Check the session column (--columns)" if role == "session" else "Raise data.idle_minutes"
            )
            raise InputError(
                f"Dropping one-click sessions leaves nothing of {table.name}. {remedy}."
                + f" {HISTORIES}." * (role == "user")
            )
    times = [split.timestamps if split.timed else None for split in splits]
    if len(splits) == 1:
        ends = None if times[0] is None else times[0][np.cumsum(splits[0].lengths) - 1]
        held_out, note = _test_size(tables[0].name, len(splits[0]), ends, config)
        past, later = splits[0].cut(len(splits[0]) - held_out)
    else:
        (past, later), note = splits, f"{len(splits[1]):,} sessions, given ready-made"
        if times[0] is not None and times[1] is not None and times[1].max() <= times[0].max():
            note += "; they end no later than the training data, so the result may be too good"
    count = sum(len(own) for own in found)
    singles = count - len(past) - len(later)
    mostly_singles = roles[0] == "user" and 2 * singles > sum(len(own.clicks) for own in found)
    return SessionLog(
        tables[0].name,
        past,
        later.capped(config.max_share),
        {**summary.notes, "sessions": f"{count:,}, {how}", "test": note}
        | (
            {"hint": f"most events are one-click sessions, and are dropped. {HISTORIES}"}
            if mostly_singles
            else {}
        ),
        {**summary.dropped, SINGLE: singles},
        digest.result(),
        raw=True,
        max_share=config.max_share,
        cleaned=summary.cleaning_reasons,
        sets=tables[0].mostly_sets,
    )


def _details(events: EventTable) -> list[Any]:
    """What a fingerprint covers besides the items."""
    columns = events.columns
    found: list[Any] = [columns["time"]] if "time" in columns else []
    if "type" in columns:
        found.append((hash_ids(np.array(events.type_names, object)), columns["type"]))
    if "moment" in columns:
        found.append(run_starts(columns["moment"]))
    if "user" in columns:
        found.append((events.user_hashes, columns["user"]))
    return found


def _test_size(name: str, count: int, ends: Integers | None, config: SessionDataConfig) -> tuple[int, str]:
    """How many of `count` sessions, which end at `ends`, are the test split."""
    key = "data.test_days" if config.test_days else "data.test"
    if not config.test_days:
        held_out = max(1, round(config.test * count)) if config.test else 0
    elif ends is None:
        raise InputError(f"data.test_days needs times, and {name} has none. Use the share data.test.")
    else:
        held_out = int((ends[-1] - ends < config.test_days * 1440 * MINUTE).sum())
    if held_out >= count:
        raise InputError(
            f"The test part takes all {count:,} sessions of two clicks or more in {name}, and leaves "
            f"nothing to train on. Lower {key}, or give more data."
        )
    if not held_out:
        return 0, "none"
    note = f"the latest {held_out:,} of {count:,} sessions of two clicks or more ({key})"
    if ends is not None:
        note += f", which end from {pd.Timestamp(ends[-held_out]):%Y-%m-%d %H:%M:%S} on"
    return held_out, note
