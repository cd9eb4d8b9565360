"""A table of clicks -> sessions in order of time, with the latest set aside as the test split."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpan.core.dataset import hash_ids
from gpan.core.errors import InputError
from gpan.core.event_table import MINUTE, CleaningSummary, EventTable, is_coarse
from gpan.core.sorting import grouped_order, last_indices, map_chunks, parallel_take
from gpan.sessions.config import SessionDataConfig
from gpan.sessions.data import Sessions
from gpan.sessions.log import SINGLE, SessionLog, digest_of

Integers = NDArray[np.int64]
HISTORIES = "To learn from each user's whole history, add --task topn"


@dataclass(frozen=True)
class Sessionized:
    """Sessions in the order of their last clicks."""

    sessions: Sessions
    owners: NDArray[np.int32]
    """For each session, the number of its id or of its visitor's."""
    note: str


def sessionize(table: EventTable, idle_minutes: float) -> Sessionized:
    """Group the rows by `session`, or else by `user` with a cut at every longer pause.

    The rows must be in order of time. It uses the table up, so that its memory is free for the sessions.
    """
    columns, role, timed = table.columns, table.owner_role, "time" in table.columns
    session = owners = columns.pop(role)
    note = "as the data gives them" if role == "session" else "one for each visitor, as there are no times"
    if role == "user" and timed:
        session = _cut_at_pauses(owners, len(table.owner_ids), columns["time"], idle_minutes * MINUTE)
        note = f"each visitor's clicks, cut at pauses of over {idle_minutes:g} minutes (data.idle_minutes)"
    last = last_indices(session, session.max() + 1)
    last_rows = np.sort(last[last >= 0])
    rank = last_indices(parallel_take(session, last_rows), len(last))
    session, owners = parallel_take(rank, session), parallel_take(owners, last_rows)
    if timed or "order" not in columns:
        rows, lengths = grouped_order(session, len(last_rows))
    else:
        steps = np.argsort(columns["order"], kind="stable")
        rows, lengths = grouped_order(session[steps], len(last_rows))
        rows = steps[rows].astype(np.int32)
    del session
    clicks = parallel_take(columns.pop("item"), rows)
    timestamps = parallel_take(columns.pop("time"), rows) if timed else rows.astype(np.int64)
    weights = parallel_take(columns["weight"], rows) if "weight" in columns else None
    columns.clear()
    sessions = Sessions(table.item_ids, clicks, lengths, timestamps=timestamps, timed=timed, weights=weights)
    return Sessionized(sessions, owners, note)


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
    found = [sessionize(table, config.idle_minutes) for table in tables]
    with ThreadPoolExecutor(1) as pool:
        digest = pool.submit(digest_of, *(own.sessions for own in found))
        splits = [
            _with_id_hashes(own, table).without_singles() for own, table in zip(found, tables, strict=True)
        ]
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
    count = sum(len(own.sessions) for own in found)
    singles = count - len(past) - len(later)
    mostly_singles = roles[0] == "user" and 2 * singles > sum(len(own.sessions.clicks) for own in found)
    return SessionLog(
        tables[0].name,
        past,
        later.capped(config.max_share),
        {**summary.notes, "sessions": f"{count:,}, {found[0].note}", "test": note}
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


def _with_id_hashes(found: Sessionized, table: EventTable) -> Sessions:
    """Add a hash of each session's id where there are no exact times to recognise its events by."""
    sessions = found.sessions
    if sessions.timed and sessions.timestamps is not None and not is_coarse(sessions.timestamps):
        return sessions
    return replace(sessions, owners=hash_ids(table.owner_texts(found.owners)))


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
