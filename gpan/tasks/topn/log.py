"""A log of who had which item, and its examples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from gpan.core.config import RunConfig
from gpan.core.dataset import UNKNOWN, DataReport, Dataset, fingerprint, splitmix64
from gpan.core.errors import InputError, NothingLikedError
from gpan.core.sorting import occurrences, stable_order
from gpan.core.task import Vocabularies
from gpan.events import splits
from gpan.events.cleaning.config import AUTO, KEEP
from gpan.events.encoding import details
from gpan.events.events import SECOND, Events, hashes_of
from gpan.events.learned import EventKeys
from gpan.events.splits import LAST, RANDOM, TEST_SHARE, TIME
from gpan.tasks.topn.data import Interactions, ListDataConfig
from gpan.tasks.users import UserLog, digest_of, repeated, users_events

MIN_REPEAT_SHARE = 0.05
"""Where fewer events return to an item of the same user, recommending such items wastes places."""
REPEATED, SAME_MOMENT = "the user has the item already", "the same user, item and time"
LIKED = "liked"
"""The key of a model's `sizes` that holds the lowest liked rating, in thousandths, if its log had ratings."""


@dataclass(frozen=True)
class InteractionLog(UserLog):
    """A log of who had which item. Without a rating column, every event is liked."""

    task = "topn"
    noun = "events"

    order: str = TIME
    repeats: bool = False
    """Whether a user's return to an item is kept as an event, to be learned and recommended."""

    @classmethod
    def of(cls, name: str, read: Sequence[Events], config: ListDataConfig) -> Self:
        """From events that are oldest first. The test split is set aside unless it is the second `read`."""
        rows, *given = map(_with_moments, read)
        rated = "rating" in rows.columns
        given = [_rated_like(test, rows) for test in given]
        when = rows.columns.get("time", rows.columns.get("moment"))
        if when is not None and not rated:
            rows = _one_of_each(rows, rows.pairs() + when.astype(np.uint64))
        dropped = {SAME_MOMENT: len(read[0]) - len(rows)}
        # Only the earliest events decide, since the later ones will be held out.
        share = repeated(rows.pairs()[: max(1, round((1 - 2 * TEST_SHARE) * len(rows)))]).mean()
        returns = share >= MIN_REPEAT_SHARE or "goal" in rows.columns  # what was viewed may yet be bought
        repeats = config.repeats == KEEP or (config.repeats == AUTO and not rated and returns)
        if not repeats:  # a later rating replaces an earlier one
            rows = _one_of_each(rows, rows.pairs(), keep_last=rated)
            given = [_new_pairs(test, rows) for test in given]
            dropped[REPEATED] = sum(map(len, read)) - dropped[SAME_MOMENT] - sum(map(len, [rows, *given]))
        digest = digest_of([rows, *given])
        order, how = splits.choose_order(rows, config.split, cls.noun)
        rows = rows[splits.in_order(rows, order)]
        if given:
            test = given[0]
            split = f"the test part is given; validation is cut {how}"
        else:
            edge = splits.start_of_group(rows, len(rows) - round(TEST_SHARE * len(rows)))
            test = rows[splits.start_of_last_moments(rows) if order == LAST else edge :]
            split = f"{how}; {len(test):,} events are the test part"
        verdict = "learned and recommended" if repeats else "dropped, and lists leave out what a user has"
        notes = {"split": split, "repeats": f"{share:.1%} of the events; {verdict} (data.repeats)"}
        test = splits.capped(test, config.max_share)
        log = cls(name, rows, test, bool(given), digest, notes, dropped, config.max_share)
        return replace(log, order=order, repeats=bool(repeats))

    def with_test(
        self, train: NDArray[np.bool_], test: NDArray[np.bool_], positions: NDArray[np.int64]
    ) -> Self:
        log = super().with_test(train, test, positions)
        order = np.arange(len(log.rows))
        order[: len(log.past)] = order[: len(log.past)][splits.in_order(log.past, self.order)]
        return replace(log, rows=log.rows[order])

    def test_examples(self, config: RunConfig, vocabularies: Vocabularies) -> Interactions:
        test = self._held_out(self.test, vocabularies, config, None)
        self._require_a_like("test", test, config)
        return test

    def _validation_start(self, config: RunConfig) -> int:
        if self.order == LAST and config.data.validation:
            return splits.start_of_last_moments(self.past)
        return super()._validation_start(config)

    def _training(self, events: Events, known: Vocabularies, config: RunConfig) -> Interactions:
        user = known["users"].encode(events.owner_texts())[events.owners]
        return self._by_user(events, user, known, config)

    def _held_out(
        self, events: Events, known: Vocabularies, config: RunConfig, before: Events | None
    ) -> Interactions:
        """Users' histories come from `before`, if there is one, and else from the model."""
        events = events[splits.are_examples(events) & splits.measurable(events)]
        item = known["items"].encode(events.item_ids)
        item = np.where(item == UNKNOWN, UNKNOWN - np.arange(len(item)), item)[events.items]
        user = torch.from_numpy(known["users"].encode(events.owner_texts())[events.owners])
        histories = None
        if before is not None:
            before = before[(known["items"].encode(before.item_ids) != UNKNOWN)[before.items]]
            everyone = self._by_user(before, before.owners, known, config).histories(len(before.owner_ids))
            owners = pd.Index(hashes_of(before.owner_ids)).get_indexer(pd.Index(hashes_of(events.owner_ids)))
            histories = everyone.of_users(torch.from_numpy(owners[events.owners]))
            histories = replace(histories, values=histories.values.int(), user=user)
        return Interactions(
            user,
            torch.from_numpy(item),
            torch.from_numpy(events.ratings >= self._liked(config)),
            torch.arange(len(events)),
            self.order == TIME,
            torch.from_numpy(events.owners).long(),
            histories,
            _weights(events),
        )

    def _by_user(
        self, events: Events, user: NDArray[np.integer], known: Vocabularies, config: RunConfig
    ) -> Interactions:
        """`events` sorted by these numbers of their users, each one's oldest first."""
        if self.order == RANDOM and events.times is not None:
            by_time = stable_order(events.times)
            order = by_time[stable_order(user[by_time])]
        else:
            order = stable_order(user)
        events = events[order]
        return Interactions(
            torch.from_numpy(user[order]),
            torch.from_numpy(known["items"].encode(events.item_ids)[events.items]),
            torch.from_numpy(events.ratings >= self._liked(config)),
            torch.from_numpy(order),
            self.order == TIME,
            weight=_weights(events),
            goal=torch.tensor(events.columns["goal"]) if "goal" in events.columns else None,
            **details(events, known),
        )

    def _sizes(self, events: Events, train: Events, config: RunConfig) -> dict[str, int]:
        sizes = {"events": len(events), "repeats": int(self.repeats)}
        if "rating" in events.columns:
            sizes[LIKED] = math.floor(round(1000 * self._liked(config), 6))
        return sizes

    def _described(self, data: Dataset[Any], val: Events, scored: Events, config: RunConfig) -> DataReport:
        for part, examples in (("training", data.train), ("validation", data.val), ("test", data.test)):
            self._require_a_like(part, examples, config)
        notes = self._user_notes(data, config, lambda part: (part.user == UNKNOWN) | (part.item < 0))
        returns = repeated(self.past.pairs()).sum() if self.repeats else self.dropped[REPEATED]
        return replace(data.report, notes=notes, repeats=float(returns / data.report.rows))

    def _keys(self, events: Events, held_out: NDArray[np.bool_]) -> EventKeys:
        """From the pair, and the event's second or else how often the pair has come before."""
        pairs = events.pairs()
        nth = occurrences(pairs) if events.times is None else events.times // SECOND
        keys = pairs ^ splitmix64(nth.astype(np.uint64))
        timed = events.times is not None
        digest = fingerprint(keys, events.ratings + 0.0)
        return EventKeys(keys, events.timestamps, timed, held_out, digest, timed)

    def _require_a_like(self, part: str, examples: Interactions | None, config: RunConfig) -> None:
        """Lists learn from likes and are measured against them."""
        if examples and not examples.liked.any():
            raise NothingLikedError(
                f"{self.name}: no {part} rating is {self._liked(config):g} or more. Lower data.liked."
            )


def _with_moments(events: Events) -> Events:
    """With neither times nor orders, a user's whole history is one set, which a split has to cut."""
    has_several = "time" in events.columns or "session" in events.columns
    return users_events(events, "type", *(["moment"] if has_several else []))


def _rated_like(test: Events, rows: Events) -> Events:
    """`test` with ratings only if `rows` have them. A test part of plain events lists likes."""
    if "rating" in test.columns and "rating" in rows.columns:
        return test
    return test.with_columns(rating=np.full(len(test), rows.ratings.max()))


def _new_pairs(test: Events, rows: Events) -> Events:
    test = _one_of_each(test, test.pairs())
    if not (test := test[~pd.Index(test.pairs()).isin(rows.pairs())]):
        raise InputError(
            f"Every event of the test file repeats a user and item of {rows.name}, and lists leave out what "
            "a user has. Give later events as --test, or --set data.repeats=keep."
        )
    return test


def _weights(events: Events) -> torch.Tensor | None:
    return torch.tensor(events.columns["weight"]) if "weight" in events.columns else None


def _one_of_each(events: Events, keys: NDArray[np.uint64], *, keep_last: bool = False) -> Events:
    """One event for each key: the last, or else the first of the heaviest, so no view hides a purchase.

    It keeps its own time, or a later purchase would reach training through an earlier view.
    """
    weights = events.columns.get("goal", events.columns.get("weight"))
    if weights is not None and not keep_last:
        heaviest = weights == pd.Series(weights).groupby(keys).transform("max").to_numpy()
        events = events[heaviest]
        keys = keys[heaviest]
    return events[~repeated(keys, keep_last=keep_last)]
