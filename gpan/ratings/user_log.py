"""What all logs of users' events share: the order that they are split in, holdouts, and their report."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from gpan.core.caps import cap, last_of_each
from gpan.core.config import RunConfig
from gpan.core.dataset import DataReport, fingerprint
from gpan.core.errors import InputError
from gpan.core.event_table import CleaningSummary
from gpan.core.learned import EventKeys, LearnedEvents
from gpan.core.log import EventGroups
from gpan.events.moments import run_starts
from gpan.ratings.config import UserDataConfig
from gpan.ratings.rows import Rows

TEST_SHARE = 0.1


@dataclass(frozen=True)
class UserLog(ABC):
    """Events to learn from, in the order that validation is cut from the end of, and events to test on."""

    noun: ClassVar[str]
    """What messages call the events."""

    name: str
    past: Rows
    test: Rows
    total: int
    """The events that `data.validation` is a share of."""
    fingerprint: str
    dropped: Mapping[str, int] = field(default_factory=dict)
    notes: Mapping[str, str] = field(default_factory=dict)
    raw: bool = False
    max_share: float = 1.0
    cleaned: tuple[str, ...] = ()
    """The reasons in `dropped` that are cleaning rules."""
    is_example: NDArray[np.bool_] | None = None
    """The test events that are examples, if not all."""

    @abstractmethod
    def _keys(self, rows: Rows, held_out: NDArray[np.bool_]) -> EventKeys:
        """What recognises these events in the next export."""

    def cleaned_as(self, summary: CleaningSummary) -> Self:
        """This log as a user's own, with what reading and cleaning made of its rows."""
        dropped, notes = {**summary.dropped, **self.dropped}, {**summary.notes, **self.notes}
        return replace(self, dropped=dropped, notes=notes, raw=True, cleaned=summary.cleaning_reasons)

    @property
    def item_ids(self) -> NDArray[np.object_]:
        return self.past.item_ids

    @property
    def test_is_given(self) -> bool:
        return self.test.user_ids is not self.past.user_ids

    @cached_property
    def _timeline(self) -> tuple[Rows, NDArray[np.int64]]:
        """All but a ready-made test split, oldest first; and each one's place in the order of the split."""
        rows = self.past if self.test_is_given else self.past.joined(self.test)
        order = np.lexsort(
            (rows.pairs() if rows.moment is None or rows.row is None else rows.row, rows.timestamps)
        )
        return rows[order], order

    @cached_property
    def events(self) -> EventKeys:
        rows, place = self._timeline
        return self._keys(rows, place >= len(self.past))

    @cached_property
    def groups(self) -> EventGroups:
        rows, place = self._timeline
        group = place
        if rows.moment is not None:
            group = (run_starts(rows.moment[np.argsort(place)]).cumsum() - 1)[place]
        return EventGroups(group, rows.user, np.ones(len(rows), bool), rows.user_ids)

    def with_test(
        self, train: NDArray[np.bool_], test: NDArray[np.bool_], positions: NDArray[np.int64]
    ) -> Self:
        rows, place = self._timeline
        return replace(
            self,
            past=rows[train][np.argsort(place[train])],
            test=rows[positions],
            is_example=None,
            total=int((train | test).sum()),
            dropped={**self.dropped, "before the window": int((~train & ~test).sum())},
            notes={**self.notes, "split": f"{len(positions):,} {self.noun} are held out"},
        )

    def without_learned_test(self, learned: LearnedEvents) -> Self:
        if (self.test.time is not None) != learned.timed:
            return self
        new = ~learned.contains(self._keys(self.test, np.ones(len(self.test), bool)))
        return replace(self, is_example=new if self.is_example is None else new & self.is_example)

    @property
    def _test_rows(self) -> Rows:
        return self.test if self.is_example is None else self.test[self.is_example]

    def _capped(self, rows: Rows) -> Rows:
        return rows[under_user_cap(rows, self.max_share)]

    def _validation_size(self, share: float) -> int:
        return round(share * self.total)

    def _train_and_validation(self, config: RunConfig) -> tuple[Rows, Rows]:
        edge = self.past.whole_moments(max(0, len(self.past) - self._validation_size(config.data.validation)))
        return self.past[:edge].thinned(data_config(config).sparsity), self.past[edge:]

    def _liked(self, config: RunConfig) -> float:
        ratings = self.past.rating if self.past else self.test.rating
        return data_config(config).liked_from(float(ratings.min()), float(ratings.max()))

    def _check_not_empty(self, train: Rows, val: Rows, config: RunConfig) -> None:
        data = data_config(config)
        splits = {"test": self.test, "train": train} | ({"validation": val} if data.validation else {})
        for name, split in splits.items():
            if not split:
                remedy = {"test": "", "train": ", or lower data.validation or data.sparsity"}.get(
                    name, ", or raise data.validation"
                )
                raise InputError(
                    f"{self.name}: the {name} part is empty after splitting {self.total:,} {self.noun} with "
                    f"data.validation={data.validation} and data.sparsity={data.sparsity}. "
                    f"Give more {self.noun}{remedy}."
                )

    def _report(
        self, task: str, splits: Mapping[str, Sized], val: Rows, items: int, notes: Mapping[str, str]
    ) -> DataReport:
        """`val` is the validation part before any of it was left unscored."""
        examples = {name: len(split) for name, split in splits.items()}
        thinned = {"removed by data.sparsity": len(self.past) - examples["train"] - len(val)}
        dropped = {reason: count for reason, count in {**self.dropped, **thinned}.items() if count}
        notes = {**self.notes, **notes}
        if unscored := len(val) + len(self.test) - examples["val"] - examples["test"]:
            notes["not scored"] = (
                f"{unscored:,} {self.noun}, so that no one user decides a figure (data.max_share)"
            )
        return DataReport(
            task=task,
            source=self.name,
            fingerprint=self.fingerprint,
            rows=sum(examples.values()) + sum(dropped.values()) + unscored,
            dropped=dropped,
            items=items,
            examples=examples,
            notes=notes,
            cleaned={rule: self.dropped.get(rule, 0) for rule in self.cleaned},
        )


def digest_of(*parts: Rows) -> str:
    """The fingerprint of some events."""
    columns = (
        column for r in parts for column in (r.pairs(), r.rating + 0.0, r.time, r.weight, *r.details())
    )
    return fingerprint(*(column for column in columns if column is not None))


def why_not_by_time(rows: Rows) -> str:
    """For rows in order of time: why each user's latest events make a better test part; or empty."""
    edge = len(rows) - round(TEST_SHARE * len(rows))
    has_past = np.bincount(rows.user[:edge], minlength=len(rows.user_ids)) > 0
    later = rows.user[edge:]
    unknown = max((~has_past[users]).sum() / max(1, len(users)) for users in (later, np.unique(later)))
    # Where most users have only one event, they are unknown under any split.
    repeated = len(rows) - len(np.unique(rows.user)) >= 2 * TEST_SHARE * len(rows)
    reason = f", since by time {unknown:.0%} of the test part would be new users (data.split)"
    return reason if unknown > 0.5 and repeated else ""


def under_user_cap(rows: Rows, max_share: float) -> NDArray[np.bool_]:
    """For each row, whether it counts in a figure that no one user may decide."""
    return last_of_each(rows.user, cap(np.bincount(rows.user), max_share))


def data_config(config: RunConfig) -> UserDataConfig:
    assert isinstance(config.data, UserDataConfig)
    return config.data
