"""A table of clicks -> sessions in order of time, with the latest set aside as the test split."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpan.core.errors import InputError
from gpan.core.sorting import counts_of, grouped_order, last_indices, map_chunks, parallel_take
from gpan.events.events import MINUTE, Events, hashes_of, is_coarse
from gpan.events.moments import run_starts
from gpan.events.splits import group_lengths
from gpan.tasks.sessions.config import SessionDataConfig
from gpan.tasks.sessions.log import SINGLE, SessionLog, digest_of

Integers = NDArray[np.int64]
HISTORIES = "To learn from each user's whole history, add --task topn"


def sessionize(table: Events, idle_minutes: float) -> Events:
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


def _cut_at_pauses(user: NDArray[Any], users: int, times: Integers, pause: float) -> NDArray[np.int32]:
    """Each click's session. The clicks are in order of time."""
    by_user, lengths = grouped_order(user, users)
    cuts = map_chunks(lambda _, at: np.diff(times[by_user[at]], prepend=0) > pause, lengths)
    starts, session = np.concatenate(list(cuts)), np.empty(len(user), np.int32)
    starts[(np.cumsum(lengths) - lengths)[lengths > 0]] = True
    session[by_user] = np.cumsum(starts, dtype=np.int32)
    return session


def prepare(tables: Sequence[Events], config: SessionDataConfig) -> SessionLog:
    """Drop one-click sessions and set the test split aside, unless it is the second of the `tables`."""
    name = tables[0].name
    roles = [table.owner_role for table in tables]
    how = "as the data gives them" if roles[0] == "session" else "one for each visitor, as there are no times"
    if roles[0] == "user" and tables[0].times is not None:
        pause = f"{config.idle_minutes:g} minutes"
        how = f"each visitor's clicks, cut at pauses of over {pause} (data.idle_minutes)"
    found = [_with_hashed_ids(sessionize(table, config.idle_minutes), config.rules) for table in tables]
    digest = digest_of(found, details=config.rules > 3)
    visits: list[tuple[Events, ...]]
    visits = [(_of_returning(own, alone=len(found) == 1),) if "user" in own.columns else () for own in found]
    clicks = sum(map(len, found))
    for sessions, role in zip(found, roles, strict=True):
        _drop_singles(sessions, role)
    singles = clicks - sum(map(len, found))
    notes = {"sessions": f"{sum(len(own.owner_ids) for own in found):,}, {how}"}
    test: Events | int
    if len(found) == 1:
        test, notes["test"] = _test_size(found[0], config)
    else:
        test = found[1]
        notes["test"] = f"{len(group_lengths(test)):,} sessions, given ready-made"
        if found[0].times is not None and test.times is not None:
            visits[1] = visits[0] + visits[1] if visits[1] else ()
            if test.times.max() <= found[0].times.max():
                notes["test"] += "; they end no later than the training data, so the result may be too good"
    if roles[0] == "user" and 2 * singles > clicks:
        notes["hint"] = f"most events are one-click sessions, and are dropped. {HISTORIES}"
    return SessionLog.of(
        name,
        found[0],
        test,
        fingerprint=digest,
        notes=notes,
        dropped={SINGLE: singles},
        max_share=config.max_share,
        visits=visits[0],
        test_visits=visits[-1],
    )


def _with_hashed_ids(sessions: Events, rules: int) -> Events:
    """Without the ids' texts, which are large. A session keeps a hash only where times are not exact."""
    if rules == 3:
        sessions.columns.pop("user", None)
    has_exact_times = sessions.times is not None and not is_coarse(sessions.times)
    ids = sessions.owner_ids
    return replace(
        sessions,
        owner_ids=pd.RangeIndex(len(ids)) if has_exact_times else pd.Index(hashes_of(ids)),
        other_ids=pd.Index(sessions.user_hashes[:-1]) if "user" in sessions.columns else None,
    )


def _of_returning(sessions: Events, *, alone: bool) -> Events:
    """The events of the visitors who may have earlier sessions: all, unless the file is read `alone`."""
    user = sessions.columns["user"]
    changes = run_starts(sessions.owners, user) & (user >= 0)
    return sessions[(counts_of(user[changes], len(sessions.user_hashes)) > alone)[user]]


def _drop_singles(sessions: Events, role: str) -> None:
    """One-click sessions give no example. `role` is that of the column that they were made from."""
    lengths = group_lengths(sessions)
    if lengths.max() == 1:
        remedy = (
            "Check the session column (--columns)"
            if role == "session"
            else f"Raise data.idle_minutes. {HISTORIES}"
        )
        raise InputError(f"Dropping one-click sessions leaves nothing of {sessions.name}. {remedy}.")
    sessions.keep((lengths > 1).repeat(lengths))


def _test_size(sessions: Events, config: SessionDataConfig) -> tuple[int, str]:
    """How many of the last sessions are the test split, and that in words."""
    name = sessions.name
    last_rows = group_lengths(sessions).cumsum() - 1
    count = len(last_rows)
    ends = None if sessions.times is None else sessions.times[last_rows]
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
