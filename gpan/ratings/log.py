"""Ratings, and their split into training, validation and test examples."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from gpan.core.caps import cap, last_of_each
from gpan.core.config import RunConfig
from gpan.core.dataset import UNKNOWN, DataReport, Dataset, Vocabulary, fingerprint
from gpan.core.errors import InputError
from gpan.core.learned import EventKeys, LearnedEvents
from gpan.core.log import CHECK_EXAMPLES, EventGroups, UpdateData
from gpan.ratings.config import ANY, RatingDataConfig
from gpan.ratings.rows import Ratings, Rows

TEST_SHARE = 0.1
MAX_LEVELS = 11
RATED_AGAIN = "pair rated again later"
_ORDERS = {"random": "at random (seeded)", "time": "by time", "user": "by each user's latest ratings"}


@dataclass(frozen=True)
class RatingLog:
    """Ratings to learn from, in the order that validation is cut from the end of, and ratings to test on."""

    name: str
    past: Rows
    test: Rows
    total: int
    """The ratings that `data.validation` is a share of."""
    fingerprint: str
    dropped: Mapping[str, int] = field(default_factory=dict)
    notes: Mapping[str, str] = field(default_factory=dict)
    raw: bool = False
    max_share: float = 1.0
    cleaned: tuple[str, ...] = ()
    """The reasons in `dropped` that are cleaning rules."""
    is_example: NDArray[np.bool_] | None = None
    """The test ratings that are examples, if not all."""

    @classmethod
    def of(
        cls, name: str, rows: Rows, test: Rows | None = None, *, order: str = "time", max_share: float = 1.0
    ) -> Self:
        """Keep one rating a pair, and set the test split aside unless it is given."""
        rows = replace(rows, row=np.arange(len(rows))) if rows.time is None else rows
        kept, given = rows.latest(), None if test is None else test.latest()
        read = [kept] if given is None else [kept, given]
        digest = fingerprint(*(c for r in read for c in (r.pairs(), r.rating + 0.0, r.time) if c is not None))
        kept, how = _ordered(kept, order)
        dropped = {RATED_AGAIN: len(rows) + len(test or ()) - sum(map(len, read))}
        if given is None:
            edge = len(kept) - round(TEST_SHARE * len(kept))
            past, given, total = kept[:edge], kept[edge:], len(kept)
            split = f"{how}; {TEST_SHARE:.0%} of the ratings are the test part"
        else:
            past = kept[~pd.Index(kept.pairs()).isin(given.pairs())]
            total, dropped["pair is in the test part"] = len(past), len(kept) - len(past)
            split = f"the test part is given; validation is cut {how}"
        notes, is_example = {"split": split}, _under_user_cap(given, max_share)
        return cls(
            name, past, given, total, digest, dropped, notes, max_share=max_share, is_example=is_example
        )

    @property
    def test_is_given(self) -> bool:
        return self.test.user_ids is not self.past.user_ids

    @cached_property
    def _timeline(self) -> tuple[Rows, NDArray[np.bool_]]:
        """All but a ready-made test split, oldest first; and which of those ratings are in the test split."""
        rows = self.past if self.test_is_given else self.past.joined(self.test)
        order = np.lexsort((rows.pairs(), rows.timestamps))
        return rows[order], order >= len(self.past)

    @cached_property
    def events(self) -> EventKeys:
        return _events(*self._timeline)

    @cached_property
    def groups(self) -> EventGroups:
        rows = self._timeline[0]
        return EventGroups(np.arange(len(rows)), rows.user, np.ones(len(rows), bool))

    def with_test(
        self, train: NDArray[np.bool_], test: NDArray[np.bool_], positions: NDArray[np.int64]
    ) -> Self:
        rows = self._timeline[0]
        return replace(
            self,
            past=rows[train],
            test=rows[positions],
            is_example=None,
            total=int((train | test).sum()),
            dropped={**self.dropped, "before the window": int((~train & ~test).sum())},
            notes={**self.notes, "split": f"by time; {len(positions):,} ratings are held out"},
        )

    def without_learned_test(self, learned: LearnedEvents) -> Self:
        if (self.test.time is not None) != learned.timed:
            return self
        new = ~learned.contains(_events(self.test, np.ones(len(self.test), bool)))
        return replace(self, is_example=new if self.is_example is None else new & self.is_example)

    def test_examples(self, config: RunConfig, vocabularies: Mapping[str, Vocabulary]) -> Ratings:
        rows = self.test if self.is_example is None else self.test[self.is_example]
        return rows.examples(vocabularies, self._liked(config))

    def split(self, config: RunConfig) -> Dataset[Ratings]:
        data, liked = _data(config), self._liked(config)
        train, val = self._train_and_validation(data)
        self._check_not_empty(
            {"test": self.test, "train": train} | ({"validation": val} if data.validation else {}), data
        )
        if (
            self.raw
            and data.scale.lower() != ANY
            and not np.ptp(np.append(self.past.rating, self.test.rating))
        ):
            raise InputError(
                f"{self.name}: every rating is {train.rating[0]:g}, so there is nothing to predict. Check "
                "the rating column (--columns rating=NAME), or train gpan, which reads the rows as clicks."
            )
        known = train.vocabularies()
        splits = {
            "train": train.examples(known, liked, only_known=True),
            "val": val[_under_user_cap(val, self.max_share)].examples(known, liked),
            "test": self.test_examples(config, known),
        }
        dropped = {**self.dropped, "removed by data.sparsity": len(self.past) - len(train) - len(val)}
        sizes = _sizes(known, len(train), train)
        unscored = len(val) + len(self.test) - len(splits["val"]) - len(splits["test"])
        report = self._report(
            splits, sizes, liked, {reason: n for reason, n in dropped.items() if n}, unscored
        )
        return Dataset(splits["train"], splits["val"] or None, splits["test"], known, sizes, report)

    def update(self, config: RunConfig) -> UpdateData | None:
        (train, val), liked = self._train_and_validation(_data(config)), self._liked(config)
        if not (new := val if self.test_is_given else val.joined(self.test)):
            return None
        rows, latest = train.joined(new), new[-CHECK_EXAMPLES:]
        known = rows.vocabularies()
        examples = rows.examples(known, liked)
        assert examples.origin is not None
        return UpdateData(
            replace(examples, origin=None),
            known,
            _sizes(known, len(rows), train),  # the levels stay, since they shape the weights
            torch.nonzero(examples.origin[:, 0] >= len(train))[:, 0],
            lambda vocabularies: latest[_under_user_cap(latest, self.max_share)].examples(
                vocabularies, liked
            ),
        )

    def _train_and_validation(self, data: RatingDataConfig) -> tuple[Rows, Rows]:
        edge = max(0, len(self.past) - round(data.validation * self.total))
        return self.past[:edge].thinned(data.sparsity), self.past[edge:]

    def _liked(self, config: RunConfig) -> float:
        stated, scale = _data(config).rating("liked"), _data(config).stated_scale()
        ratings = self.past.rating if self.past else self.test.rating
        return _liked_threshold(np.array(scale) if scale else ratings) if stated is None else stated

    def _check_not_empty(self, splits: Mapping[str, Rows], data: RatingDataConfig) -> None:
        for name, split in splits.items():
            if not split:
                remedy = {"test": "", "train": ", or lower data.validation or data.sparsity"}.get(
                    name, ", or raise data.validation"
                )
                raise InputError(
                    f"{self.name}: the {name} part is empty after splitting {self.total:,} ratings with "
                    f"data.validation={data.validation} and data.sparsity={data.sparsity}. "
                    f"Give more ratings{remedy}."
                )

    def _report(
        self,
        splits: Mapping[str, Ratings],
        sizes: Mapping[str, int],
        liked: float,
        dropped: Mapping[str, int],
        unscored: int,
    ) -> DataReport:
        examples = {name: len(split) for name, split in splits.items()}
        new = {n: (p.user == UNKNOWN) | (p.item == UNKNOWN) for n, p in splits.items() if p and n != "train"}
        notes = {
            **self.notes,
            "liked": f"a rating of {liked:g} or more",
            "users": f"{sizes['users']:,}",
            "unknown user or item": ", ".join(
                f"{name} {flag.double().mean():.1%}" for name, flag in new.items()
            ),
        }
        if splits["train"]:
            notes["scale"] = f"{splits['train'].rating.min():g} to {splits['train'].rating.max():g}"
        if unscored:
            notes["not scored"] = (
                f"{unscored:,} ratings, so that no one user decides a figure (data.max_share)"
            )
        rows = sum(examples.values()) + sum(dropped.values()) + unscored
        return DataReport(
            task="ratings",
            source=self.name,
            fingerprint=self.fingerprint,
            rows=rows,
            dropped=dropped,
            items=sizes["items"],
            examples=examples,
            notes=notes,
            cleaned={rule: self.dropped.get(rule, 0) for rule in self.cleaned},
            repeats=self.dropped.get(RATED_AGAIN, 0) / rows,
        )


def _ordered(rows: Rows, order: str) -> tuple[Rows, str]:
    """`rows` with those to hold out last, and that order in words."""
    if rows.time is None or order == "random":
        return rows, _ORDERS["random"]
    rows = rows[np.argsort(rows.time, kind="stable")]
    edge, why = len(rows) - round(TEST_SHARE * len(rows)), ""
    if order == "auto":
        has_past = np.bincount(rows.user[:edge], minlength=len(rows.user_ids)) > 0
        later = rows.user[edge:]
        unknown = max((~has_past[users]).sum() / max(1, len(users)) for users in (later, np.unique(later)))
        # Where most users rate only once, they are unknown under any split.
        repeated = len(rows) - len(np.unique(rows.user)) >= 2 * TEST_SHARE * len(rows)
        order = "user" if unknown > 0.5 and repeated else "time"
        why = f", since by time {unknown:.0%} of the test part would be new users (data.split)" * (
            order == "user"
        )
    return rows.by_position_in_history() if order == "user" else rows, _ORDERS[order] + why


def _under_user_cap(rows: Rows, max_share: float) -> NDArray[np.bool_]:
    return last_of_each(rows.user, cap(np.bincount(rows.user), max_share))


def _events(rows: Rows, held_out: NDArray[np.bool_]) -> EventKeys:
    """Event keys from the (user, item) pair alone: a pair rated again is still an edge that was learned."""
    keys, timed = rows.pairs(), rows.time is not None
    timestamps = rows.timestamps
    return EventKeys(
        keys, timestamps, timed, held_out, fingerprint(keys, rows.rating + 0.0, timestamps * timed)
    )


def _sizes(known: Mapping[str, Vocabulary], ratings: int, graded: Rows) -> dict[str, int]:
    levels = min(max(2, len(pd.unique(graded.rating))), MAX_LEVELS)
    return {"users": len(known["users"]), "items": len(known["items"]), "ratings": ratings, "levels": levels}


def _data(config: RunConfig) -> RatingDataConfig:
    assert isinstance(config.data, RatingDataConfig)
    return config.data


def _liked_threshold(ratings: NDArray[np.float64]) -> float:
    """The lowest liked rating: 4 of 5, 8 of 10, or the top quarter of a scale such as -1 to 1."""
    low, high = float(ratings.min()), float(ratings.max())
    return high * 4 / 5 if 0 <= low < high * 4 / 5 else low + 0.75 * (high - low)
