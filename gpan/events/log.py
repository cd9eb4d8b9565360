"""A log of events: how it is split, held out from and learned to its end; and what a task adds to it."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.config import RunConfig
from gpan.core.dataset import DataReport, Dataset, Ids, ItemFeatures, Queries, S, Split, Vocabulary
from gpan.core.errors import InputError
from gpan.core.task import EncodedQueries, M, Task, Vocabularies
from gpan.events.cleaning.rules import RULES
from gpan.events.encoding import type_vocabulary
from gpan.events.events import Events, Rule
from gpan.events.learned import EventKeys, LearnedEvents
from gpan.events.moments import SETS
from gpan.events.splits import (
    are_examples,
    capped,
    group_starts,
    measurable,
    possible_examples,
    start_of_group,
)

CHECK_EXAMPLES = 2000


@dataclass(frozen=True)
class UpdateData:
    """What brings a model from its training split up to the end of its log."""

    train: Split
    """The whole log."""
    vocabularies: Vocabularies
    sizes: Mapping[str, int]
    new: Tensor
    """The numbers of the examples that were not in the training split."""
    latest: Callable[[Vocabularies], Split]
    """About CHECK_EXAMPLES of those, to measure a model with these vocabularies on."""
    features: ItemFeatures | None = None


@dataclass(frozen=True)
class EventGroups:
    """How a log's events belong together. Each has an entry for every one of `Log.events`."""

    group: NDArray[np.int64]
    """What is held out whole, such as a session; numbered in the order that the log is split in."""
    unit: NDArray[np.integer]
    """The session or user."""
    is_example: NDArray[np.bool_]


@dataclass(frozen=True)
class Log(ABC):
    """Events as read, with their test split set aside."""

    task: ClassVar[str]
    noun: ClassVar[str]
    """What messages call the events."""

    name: str
    rows: Events
    """All but a ready-made test split, in the order that the log is split in: what is held out is last."""
    test: Events
    test_is_given: bool = True
    """Whether the test split came ready-made. Then no model ever learns it. If not, it ends `rows`."""
    fingerprint: str = ""
    notes: Mapping[str, str] = field(default_factory=dict)
    dropped: Mapping[str, int] = field(default_factory=dict)
    """The rows that are in no split, by reason."""
    max_share: float = 1.0
    """Of a figure's examples, the most that one session or user may have."""
    raw: bool = False
    """Whether it is the user's own, and no benchmark."""
    cleaned: tuple[str, ...] = ()
    """The reasons in `dropped` that are cleaning rules."""
    tests_after_validation: bool = True
    """Whether the validation events are part of a user's history in the test."""

    # What a task adds

    @abstractmethod
    def _validation_start(self, config: RunConfig) -> int:
        """The row of `past` at which validation begins."""

    @abstractmethod
    def _left_out(self, events: Events, edge: int, config: RunConfig) -> dict[str, NDArray[np.int64]]:
        """By reason, the indices of `events` that are not trained on. From `edge` on they are an update's."""

    @abstractmethod
    def _check(self, train: Events, val: Events, config: RunConfig) -> None:
        """Refuse a split that cannot be trained or measured on."""

    @abstractmethod
    def _training(self, events: Events, known: Vocabularies, config: RunConfig) -> Split:
        """The examples to train on."""

    @abstractmethod
    def _held_out(
        self, events: Events, known: Vocabularies, config: RunConfig, before: Events | None
    ) -> Split:
        """The examples to measure on. `before` are the earlier events, if the model lacks some of them."""

    @abstractmethod
    def _sizes(self, events: Events, train: Events, config: RunConfig) -> dict[str, int]:
        """What a model of `events` needs besides its vocabularies' sizes. `train` is the training split."""

    @abstractmethod
    def _described(self, data: Dataset[Any], val: Events, scored: Events, config: RunConfig) -> DataReport:
        """The report of `data`, with the task's notes. `scored` is the part of `val` that is measured."""

    @abstractmethod
    def _keys(self, events: Events, held_out: NDArray[np.bool_]) -> EventKeys:
        """What recognises these events in the next export."""

    def _scored(self, val: Events, train: Events, config: RunConfig) -> Events:
        return capped(val, self.max_share)

    @property
    def _timeline(self) -> NDArray[np.int64] | slice:
        """The indices that put `rows` oldest first."""
        return slice(None)

    # Splitting

    @property
    def past(self) -> Events:
        """Training and validation."""
        return self.rows if self.test_is_given else self.rows[: len(self.rows) - len(self.test)]

    def split(self, config: RunConfig, listed: Ids = ()) -> Dataset[Any]:
        """Cut validation from training. The ids known are training's, and then the other `listed` items."""
        edge = self._validation_start(config)
        left_out = self._left_out(self.rows[:edge], edge, config)
        train = self.rows[:edge].without(*left_out.values())
        val = self.past[edge:]
        before_test = self.past.without(*left_out.values()) if val and self.tests_after_validation else None
        self._check(train, val, config)
        for name, part in {"training": train, "validation": val, "test": self.test}.items():
            if "goal" in part.columns and part and not measurable(part).any():
                raise InputError(
                    f"{self.name}: the {name} part has no event of the goal's type to rank for (data.goal). "
                    "Give more data, or a more frequent type."
                )
        known, sizes = self._vocabularies(train, train, listed, config)
        scored = self._scored(val, train, config)
        splits = {
            "train": self._training(train, known, config),
            "val": self._held_out(scored, known, config, None),
            "test": self._held_out(self.test, known, config, before_test),
        }
        dropped = Counter(self.dropped)
        dropped.update({reason: len(indices) for reason, indices in left_out.items()})
        report = DataReport(
            task=self.task,
            source=self.name,
            fingerprint=self.fingerprint,
            rows=len(self.past) + len(self.test) + sum(self.dropped.values()),
            dropped=dict(+dropped),
            items=sizes["items"],
            examples={name: len(split) for name, split in splits.items()},
            notes=self.notes,
            cleaned={rule: self.dropped.get(rule, 0) for rule in self.cleaned},
        )
        data = Dataset(splits["train"], splits["val"] or None, splits["test"] or None, known, sizes, report)
        report = self._described(data, val, scored, config)
        unscored = sum((measurable(part) & ~are_examples(part)).sum() for part in (scored, self.test))
        if unscored and (self.raw or self.max_share < 1):
            why = f"so that no one {self.rows.owner_role} decides a figure (data.max_share)"
            report = replace(report, notes={**report.notes, "not scored": f"{unscored:,} {self.noun}, {why}"})
        return replace(data, report=report)

    def test_examples(self, config: RunConfig, vocabularies: Vocabularies) -> Split:
        """The test split, for a saved model."""
        return self._held_out(self.test, vocabularies, config, None)

    def update(self, config: RunConfig, listed: Ids = ()) -> UpdateData | None:
        """The data for updating a model on the whole log, or None if `split` already trains on all of it."""
        edge = self._validation_start(config)
        if edge == len(self.rows):
            return None
        train = self.rows[:edge].without(*self._left_out(self.rows[:edge], edge, config).values())
        left_out = self._left_out(self.rows, edge, config).values()
        whole = self.rows.without(*left_out)
        known, sizes = self._vocabularies(whole, train, listed, config)
        examples = self._training(whole, known, config)

        def whole_before(row: int) -> Events:
            return whole[: row - sum(int((indices < row).sum()) for indices in left_out)]

        new = self.rows[edge:]
        checked = np.flatnonzero(measurable(new))[-CHECK_EXAMPLES:]
        first = edge + start_of_group(new, int(checked.min(initial=len(new))))
        latest = capped(self.rows[first:], self.max_share)
        return UpdateData(
            examples,
            known,
            sizes,
            torch.nonzero(examples.time_order() >= int(possible_examples(whole_before(edge)).sum()))[:, 0],
            lambda vocabularies: self._held_out(latest, vocabularies, config, whole_before(first)),
        )

    # Retraining

    @cached_property
    def events(self) -> EventKeys:
        """The keys of `rows`, oldest first."""
        held_out = np.zeros(len(self.rows), bool)
        held_out[len(self.past) :] = True
        return self._keys(self.rows[self._timeline], held_out[self._timeline])

    @cached_property
    def groups(self) -> EventGroups:
        columns: Any = group_starts(self.rows).cumsum() - 1, self.rows.owners, measurable(self.rows)
        return EventGroups(*(column[self._timeline] for column in columns))

    def with_test(
        self, train: NDArray[np.bool_], test: NDArray[np.bool_], positions: NDArray[np.int64]
    ) -> Self:
        """The log split anew by masks on its `events`. Only those at `positions` are test examples."""
        place = np.arange(len(self.rows))[self._timeline]
        rows = self.rows[np.concatenate([np.sort(place[train]), place[test]])]
        is_example = np.zeros(len(test), bool)
        is_example[positions] = True
        return replace(
            self,
            rows=rows,
            test=rows[int(train.sum()) :].with_columns(example=is_example[test]),
            test_is_given=False,
            dropped={**self.dropped, "before the window": int((~train & ~test).sum())},
        )

    def without_learned_test(self, learned: LearnedEvents) -> Self:
        """Without the examples of a ready-made test split that a model has learned."""
        if not self.raw or (self.test.times is not None) != learned.timed:
            return self
        keys = self._keys(self.test, np.ones(len(self.test), bool))
        known = learned.contains(keys, assume_same_keys=self.rows.owner_role == "session")
        return replace(self, test=self.test.with_columns(example=are_examples(self.test) & ~known))

    def _vocabularies(
        self, events: Events, train: Events, listed: Ids, config: RunConfig
    ) -> tuple[Vocabularies, dict[str, int]]:
        """Those of a model of `events`, and its sizes. Types keep the numbers that they had in `train`."""
        seen = {"users": Vocabulary.shuffled(events.distinct_owners())} if events.owner_role == "user" else {}
        seen |= {"items": Vocabulary.shuffled(events.distinct_items()), **type_vocabulary(train)}
        sizes = {name: len(ids) for name, ids in seen.items()} | self._sizes(events, train, config)
        if events.mostly_sets:
            sizes[SETS] = 1
        return seen | {"items": seen["items"].followed_by(listed)}, sizes


@dataclass(frozen=True)
class TableQueries:
    """The queries in a table of events."""

    owners: "pd.Index[Any]"
    """The session or user that each query belongs to. The index is named after that role."""
    lookup: Callable[[slice], EncodedQueries]
    """Some of the queries."""


class EventTask(Task[S, M]):
    """A task as the catalog sees it. Models need only `Task`."""

    cleaning_rules: Mapping[str, Rule] = RULES
    query_columns: str
    """The set of columns that the reader looks for in a file of queries."""

    @abstractmethod
    def demo(self) -> Log:
        """Generated data, on which a model can beat the trivial baseline."""

    @abstractmethod
    def prepare(self, tables: Sequence[Events], config: Any) -> Log:
        """Make a log of a user's cleaned events. A second table is its ready-made test split."""

    def convert(self, log: Log, config: Any) -> Log:
        """Make a log of this task's from another task's benchmark, where the catalog allows that."""
        raise NotImplementedError

    @abstractmethod
    def queries_in(
        self, model: M, known: Vocabularies, table: Events, owners: NDArray[np.object_], until: int
    ) -> Callable[[slice], EncodedQueries]:
        """The lookup of a query for each of the sessions or users `owners`.

        `table` is oldest first, and the model has learned no event that is later than `until`.
        """

    def seen_items(self, model: M, queries: Queries) -> tuple[Tensor, Tensor]:
        return queries.entries()[:2]

    def history_columns(self, model: M) -> str | None:
        """As `query_columns`, for the events of the users, if the model can use them."""
        return None
