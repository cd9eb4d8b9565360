"""Ratings, and their split into training, validation and test examples."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.config import DataConfig, RunConfig, setting
from gpan.core.dataset import UNKNOWN, Dataset, Part, Report, Vocabulary, fingerprint, hash_ids
from gpan.core.errors import InputError

TEST_SHARE = 0.1
AUTO = "auto"
MOST_LEVELS = 11
DAY = 86_400 * 10**9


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
class Ratings(Part):
    """In order of user, then item. Outside training, either may be UNKNOWN."""

    user: Tensor
    item: Tensor
    rating: Tensor
    liked: Tensor
    day: Tensor
    """Days since 1970 (UTC), or all 0 where the data has no times."""

    def __len__(self) -> int:
        return len(self.rating)


@dataclass(frozen=True)
class Rows:
    """Ratings in the user's ids. `user` and `item` are positions in `user_ids` and `item_ids`."""

    user_ids: NDArray[np.object_]
    item_ids: NDArray[np.object_]
    user: NDArray[np.int32]
    item: NDArray[np.int32]
    rating: NDArray[np.float64]
    time: NDArray[np.int64] | None = None

    @classmethod
    def of(cls, table: pd.DataFrame) -> Self:
        """From the columns user and item (text), rating and, if there is one, time (nanoseconds)."""
        user, item = pd.Categorical(table["user"]), pd.Categorical(table["item"])
        return cls(
            user.categories.to_numpy(object),
            item.categories.to_numpy(object),
            user.codes.astype(np.int32),
            item.codes.astype(np.int32),
            table["rating"].to_numpy(np.float64),
            table["time"].to_numpy(np.int64) if "time" in table else None,
        )

    def __len__(self) -> int:
        return len(self.rating)

    def __getitem__(self, index: slice | NDArray[np.int64] | NDArray[np.bool_]) -> Self:
        time = None if self.time is None else self.time[index]
        return replace(
            self, user=self.user[index], item=self.item[index], rating=self.rating[index], time=time
        )

    def pairs(self) -> NDArray[np.uint64]:
        """A pseudo-random number for each rating, from its two ids alone: the split's only dice."""
        return _scrambled(_scrambled(hash_ids(self.user_ids))[self.user] ^ hash_ids(self.item_ids)[self.item])

    def latest(self) -> Self:
        """Each pair's latest rating (of equal times, the later row), in the order of `pairs`."""
        rows = self if self.time is None else self[np.argsort(self.time, kind="stable")]
        pair = rows.user.astype(np.int64) * len(self.item_ids) + rows.item
        rows = rows[~pd.Index(pair).duplicated(keep="last")]
        return rows[np.argsort(rows.pairs())]

    def thinned(self, share: float) -> Self:
        """Without `share` of the ratings. What a smaller share removes, a larger one removes too."""
        return self[np.argsort(_scrambled(self.pairs()))[round(share * len(self)) :]] if share else self

    def vocabularies(self) -> dict[str, Vocabulary]:
        sides = {"users": (self.user_ids, self.user), "items": (self.item_ids, self.item)}
        return {
            name: Vocabulary.shuffled(ids[np.bincount(used, minlength=len(ids)) > 0])
            for name, (ids, used) in sides.items()
        }

    def examples(self, known: Mapping[str, Vocabulary], liked: float, *, only_known: bool = False) -> Ratings:
        user = known["users"].encode(self.user_ids)[self.user]
        item = known["items"].encode(self.item_ids)[self.item]
        order = np.argsort(user * (len(known["items"]) + 1) + item, kind="stable")
        if only_known:
            order = order[((user != UNKNOWN) & (item != UNKNOWN))[order]]
        day = np.zeros(len(self)) if self.time is None else self.time // DAY
        columns = user, item, self.rating.astype(np.float32), self.rating >= liked, day.astype(np.int32)
        return Ratings(*(torch.from_numpy(column[order]) for column in columns))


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


def _scrambled(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function, written out so that no library's upgrade can move a split."""
    numbers = (numbers ^ (numbers >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> 27)) * np.uint64(0x94D049BB133111EB)
    return numbers ^ (numbers >> np.uint64(31))
