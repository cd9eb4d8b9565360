"""A log of sessions, and its examples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.config import RunConfig
from gpan.core.dataset import DataReport, Dataset, fingerprint, hash_ids, splitmix64
from gpan.core.errors import InputError
from gpan.core.sorting import counts_of
from gpan.core.task import Vocabularies
from gpan.events.encoding import fingerprinted
from gpan.events.events import SECOND, Events
from gpan.events.learned import EventKeys
from gpan.events.log import Log
from gpan.events.splits import (
    are_examples,
    capped,
    group_lengths,
    group_starts,
    measurable,
    start_of_last_groups,
)
from gpan.tasks.sessions.config import SessionDataConfig
from gpan.tasks.sessions.data import Examples, examples_of
from gpan.tasks.sessions.goal import asked_earlier

MIN_VALIDATION = 2000
"""Examples. Fewer could not tell two epochs apart."""
NEIGHBOUR_SESSIONS = 6
"""Consecutive sessions hashed into one key: enough that equal items imply the same sessions."""
SINGLE, RARE = "one-click sessions", "clicks on rare items"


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
        at_least = _data(config).min_item_count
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
        if share >= 1 or not _data(config).sample_validation:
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
        return EventKeys(
            keys, events.timestamps, timed, held_out, fingerprint(keys, lengths), timed, neighbours
        )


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


def _data(config: RunConfig) -> SessionDataConfig:
    assert isinstance(config.data, SessionDataConfig)
    return config.data


def _share(flags: Tensor) -> float:
    return np.count_nonzero(flags.numpy()) / len(flags)
