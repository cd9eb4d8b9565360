"""A table of clicks -> a log of sessions, with the latest set aside as the test split."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.config import RunConfig
from gpan.core.dataset import DataReport, Dataset, fingerprint, hash_ids, splitmix64
from gpan.core.errors import InputError
from gpan.core.sorting import counts_of, grouped_order, last_indices, map_chunks, parallel_take
from gpan.core.task import Vocabularies
from gpan.events.encoding import fingerprinted
from gpan.events.events import MINUTE, SECOND, Events, format_time, hashes_of, is_coarse
from gpan.events.learned import EventKeys
from gpan.events.log import Log
from gpan.events.moments import run_starts
from gpan.events.splits import (
    are_examples,
    capped,
    group_lengths,
    group_starts,
    measurable,
    start_of_last_groups,
)
from gpan.tasks.sessions.config import SessionDataConfig
from gpan.tasks.sessions.data import Examples, asked_earlier, examples_of

MIN_VALIDATION = 2000
"""Examples. Fewer could not tell two epochs apart."""
NEIGHBOUR_SESSIONS = 6
"""Consecutive sessions hashed into one key: enough that equal items imply the same sessions."""
SINGLE, RARE = "one-click sessions", "clicks on rare items"
Integers = NDArray[np.int64]
HISTORIES = "To learn from each user's whole history, add --task topn"


@dataclass(frozen=True)
class SessionLog(Log):
    """Sessions end to end, in the order of their last clicks."""

    task = "sessions"
    noun = "clicks"

    visits: tuple[Events, ...] = ()
    """Where a visitor's earlier events are looked up. One-click sessions are among them."""
    test_visits: tuple[Events, ...] = ()
    """The same, for a ready-made test split."""

    @classmethod
    def of(cls, name: str, sessions: Events, test: Events | int = 0, **fields: Any) -> Self:
        """`test` is a ready-made test split, or else how many of the last `sessions` are the test split."""
        is_given = isinstance(test, Events)
        later = test if isinstance(test, Events) else sessions[start_of_last_groups(sessions, test) :]
        log = cls(name, sessions, later, is_given, **fields)
        digest = log.fingerprint or digest_of([log.past, later])
        return replace(log, test=capped(later, log.max_share), fingerprint=digest)

    def with_test(
        self, train: NDArray[np.bool_], test: NDArray[np.bool_], positions: NDArray[np.int64]
    ) -> Self:
        log = super().with_test(train, test, positions)
        return replace(log, notes={**self.notes, "test": f"{_count(log.test):,} sessions that are held out"})

    def _validation_start(self, config: RunConfig) -> int:
        share = config.data.validation
        return start_of_last_groups(self.past, max(1, round(share * _count(self.past))) if share else 0)

    def _left_out(self, events: Events, edge: int, config: RunConfig) -> dict[str, NDArray[np.int64]]:
        """Only the sessions that are trained on may decide what is rare."""
        at_least = cast(SessionDataConfig, config.data).min_item_count
        if at_least == 1 or not self.raw:
            return {}
        is_rare = (counts_of(events.items, len(events.item_ids)) < at_least)[events.items]
        is_single = (counts_of(events.owners[~is_rare], len(events.owner_ids)) == 1)[events.owners] & ~is_rare
        if events and (is_rare | is_single).all():
            raise InputError(
                f"{self.name}: dropping the items that are clicked fewer than {at_least} times leaves none "
                f"of the {_count(events):,} training sessions. Lower data.min_item_count."
            )
        return {RARE: np.flatnonzero(is_rare), SINGLE: np.flatnonzero(is_single)}

    def _check(self, train: Events, val: Events, config: RunConfig) -> None:
        for name, part in {"train": train, **({"val": val} if config.data.validation else {})}.items():
            if not are_examples(part).any():
                raise InputError(
                    f"{self.name}: with data.validation={config.data.validation}, the {name} part has no "
                    "session of two clicks or more. Change data.validation, or give more sessions."
                )

    def _scored(self, val: Events, train: Events, config: RunConfig) -> Events:
        """With `data.sample_validation`, whole sessions at even steps."""
        val = capped(val, self.max_share)
        budget = validation_budget(len(train) - _count(train), len(train.distinct_items()))
        share = budget / max(1, (are_examples(val) & measurable(val)).sum())
        if share >= 1 or not cast(SessionDataConfig, config.data).sample_validation:
            return val
        chosen = np.diff(np.ceil(np.arange(_count(val) + 1) * share)) > 0
        return capped(val[chosen.repeat(group_lengths(val))], self.max_share)  # a share of the sample, too

    def _training(self, events: Events, known: Vocabularies, config: RunConfig) -> Examples:
        return examples_of(events, known, self.visits)

    def _held_out(
        self, events: Events, known: Vocabularies, config: RunConfig, before: Events | None
    ) -> Examples:
        is_given = self.test_is_given and events is self.test
        visits = self.test_visits if is_given else self.visits
        if "goal" not in events.columns or not events:
            return examples_of(events, known, visits)
        events = events.with_columns(example=are_examples(events) & measurable(events))
        return asked_earlier(examples_of(events, known, visits), events)

    def _sizes(self, events: Events, train: Events, config: RunConfig) -> dict[str, int]:
        return {"clicks": len(events)} | ({"weighted": 1} if "weight" in events.columns else {})

    def _described(self, data: Dataset[Any], val: Events, scored: Events, config: RunConfig) -> DataReport:
        report = data.report
        parts = {"train": data.train, "val": data.val, "test": data.test}
        catalogue = len(data.vocabularies["items"])
        repeated = {name: _share(part.repeated) for name, part in parts.items() if part}
        unknown = {name: _share(part.unrankable(catalogue, True)) for name, part in parts.items() if part}
        validation = f"the latest {_count(val):,} of {_count(self.past):,} sessions" if val else "none"
        if len(scored) < len(val):
            validation += f", of which {_count(scored):,} are scored (data.sample_validation)"
        notes = {"kept": f"{report.rows - sum(report.dropped.values()):,} clicks"} if self.raw else {}
        notes["validation"] = validation
        notes["repeated targets"] = ", ".join(f"{name} {share:.1%}" for name, share in repeated.items())
        notes["unknown targets"] = ", ".join(f"{name} {share:.1%}" for name, share in unknown.items())
        items = report.items if self.raw else len(self.past.distinct_items())
        return replace(report, items=items, notes={**self.notes, **notes}, repeats=[*repeated.values()][-1])

    def _keys(self, events: Events, held_out: NDArray[np.bool_]) -> EventKeys:
        """A hash of a click's item, its second, and its session's id or, with exact times, the last item."""
        item = hash_ids(events.item_ids)[events.items]
        lengths = group_lengths(events)
        starts = lengths.cumsum() - lengths
        timed = events.times is not None
        context = (events.timestamps // SECOND).view(np.uint64) * np.uint64(timed)
        if timed and events.owner_ids.dtype != np.uint64:
            before = np.roll(item, 1)
            before[starts] = 0
            context += splitmix64(before)
        else:
            context += events.owner_ids.to_numpy(np.uint64)[events.owners]
        keys = splitmix64(splitmix64(context) ^ item)
        neighbours = None
        if not timed and len(starts) >= NEIGHBOUR_SESSIONS:
            sessions = splitmix64(np.add.reduceat(item, starts))
            runs = np.lib.stride_tricks.sliding_window_view(sessions, NEIGHBOUR_SESSIONS).sum(1)
            first = np.arange(len(starts)) - np.array([[0], [NEIGHBOUR_SESSIONS - 1]])
            neighbours = np.repeat(runs.take(first, mode="clip"), lengths, axis=1)
        digest = fingerprint(keys, lengths)
        return EventKeys(keys, events.timestamps, timed, held_out, digest, timed, neighbours)


def validation_budget(train_examples: int, items: int) -> int:
    """The validation examples that take about an eighth of the time of a default GPAN's epoch.

    Ranking one example costs as much as a training example does, and as much again for every 8,000 items.
    """
    return max(MIN_VALIDATION, int(train_examples / 8 / (1 + items / 8000)))


def digest_of(parts: Sequence[Events], *, details: bool = False) -> str:
    """The fingerprint of some splits' sessions. With `details`, also of their times, types and visitors."""
    items = ((hash_ids(own.item_ids), own.items) for own in parts)
    weights = (own.columns["weight"] for own in parts if "weight" in own.columns)
    more = (c for own in parts if details for c in (own.times, *fingerprinted(own)) if c is not None)
    return fingerprint(*items, *map(group_lengths, parts), *weights, *more)


def _count(sessions: Events) -> int:
    return int(np.count_nonzero(group_starts(sessions)))


def _share(flags: Tensor) -> float:
    return np.count_nonzero(flags.numpy()) / len(flags)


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
        remedy = f"Raise data.idle_minutes. {HISTORIES}"
        if role == "session":
            remedy = "Check the session column (--columns)"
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
        note += f", which end from {format_time(ends[-held_out])} on"
    return held_out, note
