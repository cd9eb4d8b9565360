"""A log of users' events, and its split into training, validation and test."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from gpan.cleaning.config import AUTO, KEEP
from gpan.core.config import RunConfig
from gpan.core.dataset import UNKNOWN, Dataset, Ids, Vocabulary, fingerprint, hash_ids, splitmix64
from gpan.core.errors import InputError, NothingLikedError
from gpan.core.event_table import SECOND
from gpan.core.histories import Histories
from gpan.core.learned import EventKeys
from gpan.core.log import CHECK_EXAMPLES, UpdateData
from gpan.core.sorting import stable_order
from gpan.events.encoding import details, type_vocabulary
from gpan.events.moments import SETS
from gpan.ratings.rows import Rows, with_listed
from gpan.ratings.user_log import TEST_SHARE, UserLog, digest_of, under_user_cap
from gpan.topn.config import ListDataConfig
from gpan.topn.data import Interactions
from gpan.topn.order import LAST, RANDOM, TIME, choose_order, in_order, last_moments

MIN_REPEAT_SHARE = 0.05
"""Where fewer events return to an item of the same user, recommending such items wastes places."""
REPEATED, SAME_MOMENT = "the user has the item already", "the same user, item and time"
LIKED = "liked"
"""The key of a model's `sizes` that holds the lowest liked rating, in thousandths, if its log had ratings."""
Known = Mapping[str, Vocabulary]


@dataclass(frozen=True)
class InteractionLog(UserLog):
    """A log of who had which item. Without a rating column, every event has the rating 1 and is liked."""

    noun = "events"

    order: str = TIME
    repeats: bool = False
    """Whether a user's return to an item is kept as an event, to be learned and recommended."""
    rated: bool = False
    sets: bool = False
    """Whether most events are lines of an order, or otherwise part of a set."""
    tests_after_validation: bool = True
    """Whether the validation events are part of a user's history in the test."""

    @classmethod
    def of(
        cls,
        name: str,
        rows: Rows,
        test: Rows | None,
        config: ListDataConfig,
        *,
        rated: bool,
        sets: bool = False,
    ) -> Self:
        """From rows that are oldest first. The test split is set aside unless it is given."""
        read = len(rows) + len(test or ())
        rows = replace(rows, row=np.arange(len(rows)))
        if rows.time is not None and not rated:
            rows = _one_of_each(rows, rows.pairs() + rows.time.view(np.uint64))
        elif rows.moment is not None and not rated:
            rows = _one_of_each(rows, rows.pairs() + rows.moment.astype(np.uint64))
        dropped = {SAME_MOMENT: read - len(rows) - len(test or ())}
        # Only the earliest events decide, since the later ones will be held out.
        share = _duplicated(rows.pairs()[: max(1, round((1 - 2 * TEST_SHARE) * len(rows)))]).mean()
        repeats = config.repeats == KEEP or (
            config.repeats == AUTO and not rated and share >= MIN_REPEAT_SHARE
        )
        if not repeats:  # a later rating replaces an earlier one
            rows = _one_of_each(rows, rows.pairs(), keep_last=rated)
            if test is not None:
                test = _one_of_each(test, test.pairs())
                if not (test := test[~pd.Index(test.pairs()).isin(rows.pairs())]):
                    raise InputError(
                        f"Every event of the test file repeats a user and item of {name}, and lists leave "
                        "out what a user has. Give later events as --test, or --set data.repeats=keep."
                    )
            dropped[REPEATED] = read - dropped[SAME_MOMENT] - len(rows) - len(test or ())
        digest = digest_of(rows, *([] if test is None else [test]))
        order, how = choose_order(name, rows, config.split, sets=sets)
        rows = in_order(rows, order)
        if test is None:
            size = last_moments(rows) if order == LAST else round(TEST_SHARE * len(rows))
            edge = rows.whole_moments(len(rows) - size)
            past, test, split = (
                rows[:edge],
                rows[edge:],
                f"{how}; {len(rows) - edge:,} events are the test part",
            )
        else:
            past, split = rows, f"the test part is given; validation is cut {how}"
        verdict = "learned and recommended" if repeats else "dropped, and lists leave out what a user has"
        notes = {"split": split, "repeats": f"{share:.1%} of the events; {verdict} (data.repeats)"}
        log = cls(name, past, test, len(rows), digest, dropped, notes, max_share=config.max_share)
        is_example = under_user_cap(test, config.max_share)
        return replace(log, is_example=is_example, order=order, repeats=bool(repeats), rated=rated, sets=sets)

    def with_test(
        self, train: NDArray[np.bool_], test: NDArray[np.bool_], positions: NDArray[np.int64]
    ) -> Self:
        log = super().with_test(train, test, positions)
        return replace(log, past=in_order(log.past, self.order))

    def test_examples(self, config: RunConfig, vocabularies: Known) -> Interactions:
        self._require_a_like("test", test := self._held_out(self._test_rows, vocabularies, config), config)
        return test

    def split(self, config: RunConfig, listed: Ids = ()) -> Dataset[Interactions]:
        train, val = self._train_and_validation(config)
        self._check_not_empty(train, val, config)
        known = with_listed(seen := train.vocabularies() | type_vocabulary(train.table()), listed)
        earlier = train.joined(val) if val and self.tests_after_validation else None
        splits = {
            "train": self._training(train, known, config),
            "val": self._held_out(self._capped(val), known, config),
            "test": self._held_out(self._test_rows, known, config, earlier),
        }
        for part, examples in zip(("training", "validation", "test"), splits.values(), strict=True):
            self._require_a_like(part, examples, config)
        unknown = (f"{n} {p.is_unknown.double().mean():.1%}" for n, p in splits.items() if p and n != "train")
        notes = {"users": f"{len(known['users']):,}", "unknown user or item": ", ".join(unknown)}
        if self.rated:
            notes["liked"] = f"a rating of {self._liked(config):g} or more"
        report = self._report("topn", splits, val, len(seen["items"]), notes)
        returns = _duplicated(self.past.pairs()).sum() if self.repeats else self.dropped[REPEATED]
        report = replace(report, repeats=float(returns / report.rows))
        return Dataset(
            splits["train"],
            splits["val"] or None,
            splits["test"],
            known,
            self._sizes(train, seen, config),
            report,
        )

    def update(self, config: RunConfig, listed: Ids = ()) -> UpdateData | None:
        train, val = self._train_and_validation(config)
        if not (new := val if self.test_is_given else val.joined(self.test)):
            return None
        rows = train.joined(new)
        edge = len(train) + new.whole_moments(max(0, len(new) - CHECK_EXAMPLES))
        seen = rows.vocabularies() | type_vocabulary(train.table())  # as the model has learned them
        known = with_listed(seen, listed)
        examples = self._training(rows, known, config)
        return UpdateData(
            examples,
            known,
            self._sizes(rows, seen, config),
            torch.nonzero(examples.position >= len(train))[:, 0],
            lambda vocabularies: self._held_out(self._capped(rows[edge:]), vocabularies, config, rows[:edge]),
        )

    def _keys(self, rows: Rows, held_out: NDArray[np.bool_]) -> EventKeys:
        """From the pair, and the event's second or else how often the pair has come before."""
        pairs, timed = rows.pairs(), rows.time is not None
        nth = (
            pd.Series(pairs).groupby(pairs).cumcount().to_numpy()
            if rows.time is None
            else rows.time // SECOND
        )
        keys = pairs ^ splitmix64(nth.astype(np.uint64))
        return EventKeys(keys, rows.timestamps, timed, held_out, fingerprint(keys, rows.rating + 0.0), timed)

    def _validation_size(self, share: float) -> int:
        return last_moments(self.past) if self.order == LAST and share else super()._validation_size(share)

    def _liked(self, config: RunConfig) -> float:
        return super()._liked(config) if self.rated else 1.0

    def _require_a_like(self, part: str, examples: Interactions, config: RunConfig) -> None:
        """Lists learn from likes and are measured against them."""
        if examples and not examples.liked.any():
            raise NothingLikedError(
                f"{self.name}: no {part} rating is {self._liked(config):g} or more. Lower data.liked."
            )

    def _sizes(self, train: Rows, known: Known, config: RunConfig) -> dict[str, int]:
        sizes = {name: len(ids) for name, ids in known.items()}
        sizes |= {"events": len(train), "repeats": int(self.repeats)}
        if self.rated:
            sizes[LIKED] = math.floor(round(1000 * self._liked(config), 6))
        return sizes | ({SETS: 1} if self.sets else {})

    def _by_user(self, rows: Rows, user: NDArray[np.integer]) -> NDArray[np.int64]:
        """The order that sorts `rows` by `user`, each one's oldest first."""
        if self.order != RANDOM or rows.time is None:
            return stable_order(user)
        by_time = stable_order(rows.time)
        return by_time[stable_order(user[by_time])]

    def _training(self, rows: Rows, known: Known, config: RunConfig) -> Interactions:
        user, item = known["users"].encode(rows.user_ids)[rows.user], known["items"].encode(rows.item_ids)
        order = self._by_user(rows, user)
        columns = user[order], item[rows.item[order]], rows.rating[order] >= self._liked(config), order
        user_of, item_of, liked, position = map(torch.from_numpy, columns)
        return Interactions(
            user_of,
            item_of,
            liked,
            position,
            self.order == TIME,
            weight=_weights(rows, order),
            **details(rows.table()[order], known),
        )

    def _held_out(
        self, rows: Rows, known: Known, config: RunConfig, earlier: Rows | None = None
    ) -> Interactions:
        """`rows` as examples. With `earlier`, users' histories come from there and not from the model."""
        item = known["items"].encode(rows.item_ids)
        item = np.where(item == UNKNOWN, UNKNOWN - np.arange(len(item)), item)[rows.item]
        user = torch.from_numpy(known["users"].encode(rows.user_ids)[rows.user])
        histories = None
        if earlier is not None:
            owners = torch.from_numpy(
                pd.Index(hash_ids(earlier.user_ids)).get_indexer(pd.Index(hash_ids(rows.user_ids)))
            )
            everyone = self._histories(earlier, known, self._liked(config))
            histories = replace(everyone.of_users(owners[rows.user]), user=user)
        liked, unit = torch.from_numpy(rows.rating >= self._liked(config)), torch.from_numpy(rows.user).long()
        position = torch.arange(len(rows))
        return Interactions(
            user, torch.from_numpy(item), liked, position, self.order == TIME, unit, histories, _weights(rows)
        )

    def _histories(self, rows: Rows, known: Known, liked: float) -> Histories:
        """For each of the source's users, their `rows` on known items."""
        number = known["items"].encode(rows.item_ids)
        rows = rows[(number != UNKNOWN)[rows.item]]
        rows = rows[self._by_user(rows, rows.user)]
        user, item, likes = map(
            torch.from_numpy, (rows.user, number[rows.item].astype(np.int32), rows.rating >= liked)
        )
        return Interactions(user, item, likes, user, False, **details(rows.table(), known)).histories(
            len(rows.user_ids)
        )


def _weights(rows: Rows, order: NDArray[np.int64] | slice = slice(None)) -> torch.Tensor | None:
    return None if rows.weight is None else torch.tensor(rows.weight[order])


def _one_of_each(rows: Rows, keys: NDArray[np.uint64], *, keep_last: bool = False) -> Rows:
    """One row for each key: the last, or else the first of the heaviest, so no view hides a purchase.

    The row keeps its own time, or a later purchase would reach training through an earlier view.
    """
    if rows.weight is not None and not keep_last:
        heaviest = rows.weight == pd.Series(rows.weight).groupby(keys).transform("max").to_numpy()
        rows, keys = rows[heaviest], keys[heaviest]
    return rows[~_duplicated(keys, keep_last=keep_last)]


def _duplicated(keys: NDArray[np.uint64], *, keep_last: bool = False) -> NDArray[np.bool_]:
    return np.asarray(pd.Index(keys).duplicated("last" if keep_last else "first"))
