"""Ratings, and their split into training, validation and test examples."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from gpan.core.config import RunConfig
from gpan.core.dataset import UNKNOWN, Dataset, Ids, Vocabulary, fingerprint
from gpan.core.errors import InputError
from gpan.core.learned import EventKeys
from gpan.core.log import CHECK_EXAMPLES, UpdateData
from gpan.ratings.config import ANY
from gpan.ratings.rows import Ratings, Rows, with_listed
from gpan.ratings.user_log import (
    TEST_SHARE,
    UserLog,
    data_config,
    digest_of,
    under_user_cap,
    why_not_by_time,
)

MAX_LEVELS = 11
RATED_AGAIN = "pair rated again later"
_ORDERS = {"random": "at random (seeded)", "time": "by time", "user": "by each user's latest ratings"}


@dataclass(frozen=True)
class RatingLog(UserLog):
    """A log with one rating for each pair of a user and an item."""

    noun = "ratings"

    @classmethod
    def of(
        cls, name: str, rows: Rows, test: Rows | None = None, *, order: str = "time", max_share: float = 1.0
    ) -> Self:
        """Keep one rating a pair, and set the test split aside unless it is given."""
        rows = replace(rows, row=np.arange(len(rows))) if rows.time is None else rows
        kept, given = rows.latest(), None if test is None else test.latest()
        read = [kept] if given is None else [kept, given]
        digest = digest_of(*read)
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
        notes, is_example = {"split": split}, under_user_cap(given, max_share)
        return cls(
            name, past, given, total, digest, dropped, notes, max_share=max_share, is_example=is_example
        )

    def test_examples(self, config: RunConfig, vocabularies: Mapping[str, Vocabulary]) -> Ratings:
        return self._test_rows.examples(vocabularies, self._liked(config))

    def split(self, config: RunConfig, listed: Ids = ()) -> Dataset[Ratings]:
        (train, val), liked = self._train_and_validation(config), self._liked(config)
        self._check_not_empty(train, val, config)
        if (
            self.raw
            and data_config(config).scale.lower() != ANY
            and not np.ptp(np.append(self.past.rating, self.test.rating))
        ):
            raise InputError(
                f"{self.name}: every rating is {train.rating[0]:g}, so there is nothing to predict. Check "
                "the rating column (--columns rating=NAME), or add --task topn, which learns lists alone."
            )
        known = with_listed(seen := train.vocabularies(), listed)
        splits = {
            "train": train.examples(known, liked, only_known=True),
            "val": self._capped(val).examples(known, liked),
            "test": self.test_examples(config, known),
        }
        sizes = _sizes(seen, len(train), train)
        new = {
            n: (p.user == UNKNOWN) | p.has_unseen_item(sizes["items"])
            for n, p in splits.items()
            if p and n != "train"
        }
        notes = {
            "liked": f"a rating of {liked:g} or more",
            "users": f"{sizes['users']:,}",
            "unknown user or item": ", ".join(
                f"{name} {flag.double().mean():.1%}" for name, flag in new.items()
            ),
            "scale": f"{splits['train'].rating.min():g} to {splits['train'].rating.max():g}",
        }
        report = self._report("ratings", splits, val, sizes["items"], notes)
        report = replace(report, repeats=self.dropped.get(RATED_AGAIN, 0) / report.rows)
        return Dataset(splits["train"], splits["val"] or None, splits["test"], known, sizes, report)

    def update(self, config: RunConfig, listed: Ids = ()) -> UpdateData | None:
        (train, val), liked = self._train_and_validation(config), self._liked(config)
        if not (new := val if self.test_is_given else val.joined(self.test)):
            return None
        rows, latest = train.joined(new), self._capped(new[-CHECK_EXAMPLES:])
        known = with_listed(seen := rows.vocabularies(), listed)
        examples = rows.examples(known, liked, only_known=True)
        assert examples.position is not None
        return UpdateData(
            examples,
            known,
            _sizes(seen, len(rows), train),  # the levels stay, since they shape the weights
            torch.nonzero(examples.position >= len(train))[:, 0],
            lambda vocabularies: latest.examples(vocabularies, liked),
        )

    def _keys(self, rows: Rows, held_out: NDArray[np.bool_]) -> EventKeys:
        """From the (user, item) pair alone: a pair rated again is still an edge that was learned."""
        keys, timed = rows.pairs(), rows.time is not None
        timestamps = rows.timestamps
        return EventKeys(
            keys, timestamps, timed, held_out, fingerprint(keys, rows.rating + 0.0, timestamps * timed)
        )


def _ordered(rows: Rows, order: str) -> tuple[Rows, str]:
    """`rows` with those to hold out last, and that order in words."""
    if rows.time is None or order == "random":
        return rows, _ORDERS["random"]
    rows, why = rows[np.argsort(rows.time, kind="stable")], ""
    if order == "auto":
        order = "user" if (why := why_not_by_time(rows)) else "time"
    return rows[rows.by_position_in_history()] if order == "user" else rows, _ORDERS[order] + why


def _sizes(known: Mapping[str, Vocabulary], ratings: int, graded: Rows) -> dict[str, int]:
    levels = min(max(2, len(pd.unique(graded.rating))), MAX_LEVELS)
    return {"users": len(known["users"]), "items": len(known["items"]), "ratings": ratings, "levels": levels}
