"""Ratings, and their split into training, validation and test examples."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpan.core.config import DataConfig, RunConfig, setting
from gpan.core.dataset import UNKNOWN, Dataset, Report, Vocabulary, fingerprint
from gpan.core.errors import InputError
from gpan.core.holdout import Cut, Holdout, holdout_size, too_little
from gpan.ratings.rows import Ratings, Rows

TEST_SHARE = 0.1
AUTO = "auto"
MOST_LEVELS = 11


@dataclass(frozen=True)
class RatingDataConfig(DataConfig):
    sparsity: float = setting(0.0, at_least=0, below=1)
    liked: str = AUTO
    cut: str = AUTO

    def __post_init__(self) -> None:
        self.rating("liked")
        self.rating("cut")

    def rating(self, key: str) -> float | None:
        """The value of `liked` or `cut` as a number, or None where it is left to the model."""
        text = getattr(self, key)
        if text.lower() == AUTO:
            return None
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise InputError(f"data.{key} must be a rating or {AUTO}, not {text!r}.")
        return number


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

    @classmethod
    def of(cls, name: str, rows: Rows, test: Rows | None = None, *, by_time: bool = True) -> Self:
        """Keep one rating a pair, and set the test part aside unless it is given."""
        rows = replace(rows, row=np.arange(len(rows))) if rows.time is None else rows
        kept, given = rows.latest(), None if test is None else test.latest()
        read = [kept] if given is None else [kept, given]
        digest = fingerprint(*(c for r in read for c in (r.pairs(), r.rating + 0.0, r.time) if c is not None))
        order = "at random (seeded)"
        if by_time and kept.time is not None:
            kept, order = kept[np.argsort(kept.time, kind="stable")], "by time"
        dropped = {"pair rated again later": len(rows) + len(test or ()) - sum(map(len, read))}
        if given is None:
            edge = len(kept) - round(TEST_SHARE * len(kept))
            past, given, total = kept[:edge], kept[edge:], len(kept)
            split = f"{order}; {TEST_SHARE:.0%} of the ratings are the test part"
        else:
            past = kept[~pd.Index(kept.pairs()).isin(given.pairs())]
            total, dropped["pair is in the test part"] = len(past), len(kept) - len(past)
            split = f"the test part is given; validation is cut {order}"
        return cls(name, past, given, total, digest, dropped, {"split": split})

    def holdout(self, count: int | None, window: int | None, after: int | None) -> Holdout:
        rows, timed = self.past.joined(self.test), self.past.time is not None
        moments = rows.time if timed else rows.row
        assert moments is not None
        if window and not timed:
            raise InputError(f"--window needs times, and {self.name} has none.")
        order = np.lexsort((rows.pairs(), moments))
        rows, moments, latest = rows[order], moments[order], int(moments.max())
        first = int(np.searchsorted(moments, max(int(moments[0]), latest - window))) if window else 0
        if len(rows) - first < 2:
            raise too_little(self.name, "one rating", window, latest)
        edge = len(rows) - holdout_size(count, len(rows) - first)
        until = int(moments[edge - 1])
        if after is not None:
            edge, until = max(edge, int(np.searchsorted(moments, after, side="right"))), max(until, after)
        log = replace(
            self,
            past=rows[first:edge],
            test=rows[edge:],
            total=len(rows) - first,
            dropped={**self.dropped, "before the window": first},
            notes={**self.notes, "split": f"the latest {len(rows) - edge:,} ratings are the test part"},
        )
        return Holdout(
            log, self.fingerprint, Cut(count, window, log.total, len(log.test), until, latest, timed)
        )

    def split(
        self, config: RunConfig, vocabularies: Mapping[str, Vocabulary] | None = None
    ) -> Dataset[Ratings]:
        data = config.data
        assert isinstance(data, RatingDataConfig)
        edge = max(0, len(self.past) - round(data.validation * self.total))
        train, val = self.past[:edge].thinned(data.sparsity), self.past[edge:]
        self._check_filled({"test": self.test} if vocabularies else {"test": self.test, "train": train}, data)
        if data.validation and not vocabularies:
            self._check_filled({"validation": val}, data)
        known, liked = vocabularies or train.vocabularies(), data.rating("liked")
        if liked is None:
            liked = _liked_from(self.past.rating if self.past else self.test.rating)
        parts = {
            "train": train.examples(known, liked, only_known=True),
            "val": val.examples(known, liked),
            "test": self.test.examples(known, liked),
        }
        dropped = {
            **self.dropped,
            "removed by data.sparsity": edge - len(train),
            "unknown to the saved model": len(train) - len(parts["train"]),
        }
        sizes = {
            "users": len(known["users"]),
            "items": len(known["items"]),
            "ratings": len(parts["train"]),
            "levels": min(max(2, len(pd.unique(train.rating))), MOST_LEVELS),
        }
        report = self._report(parts, sizes, liked, {reason: n for reason, n in dropped.items() if n})
        return Dataset(parts["train"], parts["val"] or None, parts["test"], known, sizes, report)

    def _check_filled(self, parts: Mapping[str, Rows], data: RatingDataConfig) -> None:
        for name, part in parts.items():
            if not part:
                remedy = {"test": "", "train": ", or lower data.validation or data.sparsity"}.get(
                    name, ", or raise data.validation"
                )
                raise InputError(
                    f"{self.name}: the {name} part is empty after splitting {self.total:,} ratings with "
                    f"data.validation={data.validation} and data.sparsity={data.sparsity}. "
                    f"Give more ratings{remedy}."
                )

    def _report(
        self, parts: Mapping[str, Ratings], sizes: Mapping[str, int], liked: float, dropped: Mapping[str, int]
    ) -> Report:
        examples = {name: len(part) for name, part in parts.items()}
        new = {n: (p.user == UNKNOWN) | (p.item == UNKNOWN) for n, p in parts.items() if p and n != "train"}
        notes = {
            **self.notes,
            "liked": f"a rating of {liked:g} or more",
            "users": f"{sizes['users']:,}",
            "unknown user or item": ", ".join(
                f"{name} {flag.double().mean():.1%}" for name, flag in new.items()
            ),
        }
        if parts["train"]:
            notes["scale"] = f"{parts['train'].rating.min():g} to {parts['train'].rating.max():g}"
        return Report(
            task="ratings",
            source=self.name,
            fingerprint=self.fingerprint,
            rows=sum(examples.values()) + sum(dropped.values()),
            dropped=dropped,
            items=sizes["items"],
            examples=examples,
            notes=notes,
        )


def _liked_from(ratings: NDArray[np.float64]) -> float:
    """4 of 5 and 8 of 10. A scale that this does not fit, such as -1 to 1, has its top quarter liked."""
    low, high = float(ratings.min()), float(ratings.max())
    return high * 4 / 5 if 0 <= low < high * 4 / 5 else low + 0.75 * (high - low)
