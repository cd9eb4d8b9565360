"""A log of ratings, and its examples."""

from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from gpan.core.config import RunConfig
from gpan.core.dataset import UNKNOWN, DataReport, Dataset, fingerprint
from gpan.core.errors import InputError
from gpan.core.sorting import stable_order
from gpan.core.task import Vocabularies
from gpan.events.events import DAY, Events
from gpan.events.learned import EventKeys
from gpan.events.splits import RANDOM, TEST_SHARE, TIME, are_examples, capped, choose_order, in_order
from gpan.tasks.ratings.data import Ratings
from gpan.tasks.scale import ANY, UserDataConfig
from gpan.tasks.users import UserLog, digest_of, repeated, users_events

MAX_LEVELS = 11
RATED_AGAIN = "pair rated again later"


@dataclass(frozen=True)
class RatingLog(UserLog):
    """A log with one rating for each pair of a user and an item."""

    task = "ratings"
    noun = "ratings"

    @classmethod
    def of(cls, name: str, *read: Events, order: str = TIME, max_share: float = 1.0) -> Self:
        """Keep one rating a pair, and set the test split aside unless it is the second of those `read`."""
        parts = [_latest_ratings(users_events(events)) for events in read]
        dropped = {RATED_AGAIN: sum(map(len, read)) - sum(map(len, parts))}
        rows = parts[0]
        if rows.times is not None:
            rows = rows[stable_order(rows.times)]
        order, how = choose_order(rows, RANDOM if rows.times is None else order, cls.noun)
        rows = rows[in_order(rows, order)]
        if is_given := len(parts) > 1:
            test = parts[1]
            rows = rows[~pd.Index(rows.pairs()).isin(test.pairs())]
            dropped["pair is in the test part"] = len(parts[0]) - len(rows)
            split = f"the test part is given; validation is cut {how}"
        else:
            test = rows[len(rows) - round(TEST_SHARE * len(rows)) :]
            split = f"{how}; {TEST_SHARE:.0%} of the ratings are the test part"
        test = capped(test, max_share)
        return cls(name, rows, test, is_given, digest_of(parts), {"split": split}, dropped, max_share)

    def _check(self, train: Events, val: Events, config: RunConfig) -> None:
        super()._check(train, val, config)
        has_scale = self.raw and cast(UserDataConfig, config.data).scale.lower() != ANY
        if has_scale and not np.ptp(np.append(self.past.ratings, self.test.ratings)):
            raise InputError(
                f"{self.name}: every rating is {train.ratings[0]:g}, so there is nothing to predict. Check "
                "the rating column (--columns rating=NAME), or add --task topn, which learns lists alone."
            )

    def _training(self, events: Events, known: Vocabularies, config: RunConfig) -> Ratings:
        examples, order = self._examples(events, known, config)
        time = None if events.times is None else torch.from_numpy(events.times[order])
        return replace(examples, position=torch.from_numpy(order), time=time)

    def _held_out(
        self, events: Events, known: Vocabularies, config: RunConfig, before: Events | None
    ) -> Ratings:
        events = events[are_examples(events)]
        examples, order = self._examples(events, known, config)
        origin = np.stack([order, events.owners[order], events.items[order]], axis=1)
        return replace(examples, origin=torch.from_numpy(origin))

    def _examples(
        self, events: Events, known: Vocabularies, config: RunConfig
    ) -> tuple[Ratings, NDArray[np.int64]]:
        """`events` sorted by user and item, and the indices that sort them."""
        user = known["users"].encode(events.owner_texts())[events.owners]
        item = known["items"].encode(events.item_ids)[events.items]
        order = stable_order(user * (len(known["items"]) + 1) + item)
        day = np.zeros(len(events)) if events.times is None else events.times // DAY
        liked = events.ratings >= self._liked(config)
        columns = user, item, events.ratings.astype(np.float32), liked, day.astype(np.int32)
        return Ratings(*(torch.from_numpy(column[order]) for column in columns)), order

    def _sizes(self, events: Events, train: Events, config: RunConfig) -> dict[str, int]:
        """An update keeps the levels, since they shape the weights."""
        return {"ratings": len(events), "levels": min(max(2, len(pd.unique(train.ratings))), MAX_LEVELS)}

    def _described(self, data: Dataset[Any], val: Events, scored: Events, config: RunConfig) -> DataReport:
        def is_unknown(part: Ratings) -> torch.Tensor:
            return (part.user == UNKNOWN) | part.has_unseen_item(data.sizes["items"])

        notes = self._user_notes(data, config, is_unknown)
        notes["scale"] = f"{data.train.rating.min():g} to {data.train.rating.max():g}"
        repeats = self.dropped.get(RATED_AGAIN, 0) / data.report.rows
        return replace(data.report, notes=notes, repeats=repeats)

    def _keys(self, events: Events, held_out: NDArray[np.bool_]) -> EventKeys:
        """From the (user, item) pair alone: a pair rated again is still an edge that was learned."""
        keys = events.pairs()
        timed = events.times is not None
        digest = fingerprint(keys, events.ratings + 0.0, events.timestamps * timed)
        return EventKeys(keys, events.timestamps, timed, held_out, digest)


def _latest_ratings(events: Events) -> Events:
    """Each pair's latest rating (of equal times, the later row), in the order of the pairs' hashes."""
    events = events[stable_order(events.timestamps)]
    events = events[~repeated(events.pairs(), keep_last=True)]
    return events[np.argsort(events.pairs())]
