"""A raw table of clicks -> sessions in order of time, with the latest set aside as the test part."""

from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpan.cleaning.events import MINUTE, EventTable, is_coarse
from gpan.cleaning.rules import clean
from gpan.core.dataset import hash_ids
from gpan.core.errors import InputError
from gpan.sessions.config import SessionDataConfig
from gpan.sessions.data import Sessions
from gpan.sessions.log import SINGLE, SessionLog, digest_of
from gpan.sessions.sorting import is_sorted, stable_order

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Visits:
    """Sessions in the order of their last clicks."""

    sessions: Sessions
    last_row: NDArray[np.int32]
    """For each session, the table's row of its last click."""
    note: str


def visits(table: pd.DataFrame, idle_minutes: float) -> Visits:
    """Group the rows by `session`, or else by `user` with a cut at every longer pause.

    Those are numbers from 0, `item` is a categorical, and there may be a `time` and an `order`.
    Rows that neither tells apart keep the table's order.
    """
    times = table["time"].to_numpy() if "time" in table else None
    steps = np.argsort(table["order"].to_numpy(), kind="stable") if "order" in table else None
    rows: Integers | slice = slice(None)  # most logs are in order already, and a slice copies nothing
    if times is not None and steps is not None:
        rows, steps = steps[stable_order(times[steps])], None
    elif times is not None and not is_sorted(times):
        rows = stable_order(times)
    if "session" in table:
        session, note = table["session"].to_numpy()[rows], "as the data gives them"
    elif times is None:
        session, note = table["user"].to_numpy(), "one for each visitor, as there are no times"
    else:
        session = _cut_at_pauses(table["user"].to_numpy()[rows], times[rows], idle_minutes * MINUTE)
        note = f"each visitor's clicks, cut at pauses of over {idle_minutes:g} minutes (data.idle_minutes)"
    moment = np.arange(len(table), dtype=np.int32)
    last = np.zeros(session.max() + 1, np.int32)
    np.maximum.at(last, session, moment)
    end = last[session]
    closing, items = np.flatnonzero(end == moment), table["item"].cat
    with ThreadPoolExecutor(1) as pool:
        lengths = pool.submit(lambda: np.bincount(session)[session[closing]])
        grouped = stable_order(end) if steps is None else steps[stable_order(end[steps])]
    moments = (np.arange(len(table)) if times is None else times)[rows][grouped]
    # Into the order's own memory: on a large log, fresh memory costs more than the work does.
    grouped[:] = items.codes.to_numpy()[rows][grouped]
    sessions = Sessions(
        items.categories.to_numpy(object), grouped, lengths.result(), moments=moments, timed=times is not None
    )
    return Visits(sessions, moment[rows][closing], note)


def _cut_at_pauses(user: NDArray[Any], times: Integers, pause: float) -> NDArray[np.int32]:
    """Each click's session. The clicks are in order of time."""
    by_user = stable_order(user)
    cut = (np.diff(user[by_user]) != 0) | (np.diff(times[by_user]) > pause)
    session = np.zeros(len(user), np.int32)
    session[by_user[1:]] = np.cumsum(cut, dtype=np.int32)
    return session


def prepare(
    table: EventTable,
    config: SessionDataConfig,
    test: EventTable | None = None,
    dropped: Mapping[str, int] | None = None,
    notes: Mapping[str, str] | None = None,
) -> SessionLog:
    """Clean the rows, drop one-click sessions and set the test part aside."""
    dropped, notes, whole, parts = Counter(dropped), dict(notes or {}), [], []
    for given in [table] if test is None else [table, test]:
        cleaned = clean(given, config)
        dropped.update(cleaned.dropped)
        notes |= {"test " * (given is test) + rule: note for rule, note in cleaned.notes.items()}
        whole.append(found := visits(cleaned.table.rows, config.idle_minutes))
        parts.append(_identified(found, cleaned.table).without_singles())
        dropped[SINGLE] += len(found.sessions) - len(parts[-1])
        if not parts[-1]:
            by_id = given.owner_role == "session"
            remedy = "Check the session column (--columns)" if by_id else "Raise data.idle_minutes"
            raise InputError(f"Dropping one-click sessions leaves nothing of {given.name}. {remedy}.")
    times = [part.moments if part.timed else None for part in parts]
    if test is None:
        ends = None if times[0] is None else times[0][np.cumsum(parts[0].lengths) - 1]
        held_out, how = _latest(table.name, len(parts[0]), ends, config)
        past, later = parts[0].cut(len(parts[0]) - held_out)
    else:
        (past, later), how = parts, f"{len(parts[1]):,} sessions, given ready-made"
        if times[0] is not None and times[1] is not None and times[1].max() <= times[0].max():
            how += "; they end no later than the training data, so the result may be too good"
    count = len(past) + len(later) + dropped[SINGLE]
    return SessionLog(
        table.name,
        past,
        later.capped(config.max_share),
        {**notes, "sessions": f"{count:,}, {whole[0].note}", "test": how},
        dropped,
        digest_of(*(found.sessions for found in whole)),
        raw=True,
        max_share=config.max_share,
        cleaned=tuple(cleaned.dropped),
    )


def _identified(found: Visits, table: EventTable) -> Sessions:
    """Without exact times, only its id tells a session that a model has learned from a new one."""
    if table.times is not None and not is_coarse(table.times):
        return found.sessions
    owners = table.owner_ids.take(table.owners[found.last_row])
    return replace(found.sessions, owners=hash_ids(owners.to_numpy(object)))


def _latest(name: str, count: int, ends: Integers | None, config: SessionDataConfig) -> tuple[int, str]:
    """How many of `count` sessions, which end at `ends`, are the test part."""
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
    how = f"the latest {held_out:,} of {count:,} sessions of two clicks or more ({key})"
    if ends is not None:
        how += f", which end from {pd.Timestamp(ends[-held_out]):%Y-%m-%d %H:%M:%S} on"
    return held_out, how
