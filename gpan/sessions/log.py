"""A log of sessions, and its split into training, validation and test examples."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.config import RunConfig
from gpan.core.dataset import DataReport, Dataset, Ids, Vocabulary, fingerprint, hash_ids
from gpan.core.errors import InputError
from gpan.core.learned import EventKeys, LearnedEvents
from gpan.core.log import CHECK_EXAMPLES, EventGroups, UpdateData
from gpan.events.encoding import type_vocabulary
from gpan.events.moments import SETS
from gpan.sessions.config import SessionDataConfig
from gpan.sessions.data import Examples, Sessions

MIN_VALIDATION = 2000
"""Examples. Fewer could not tell two epochs apart."""
SINGLE, RARE = "one-click sessions", "clicks on rare items"


@dataclass(frozen=True)
class SessionLog:
    """Sessions to learn from, and later ones to test on."""

    name: str
    past: Sessions
    test: Sessions
    notes: Mapping[str, str] = field(default_factory=dict)
    dropped: Mapping[str, int] = field(default_factory=dict)
    """The rows that are in neither split, by reason."""
    digest: str = ""
    """The fingerprint of the events as read, where that is more than the two splits hold."""
    raw: bool = False
    max_share: float = 1.0
    cleaned: tuple[str, ...] = ()
    """The reasons in `dropped` that are cleaning rules."""
    sets: bool = False
    """Whether most sessions are sets, such as baskets."""

    @property
    def item_ids(self) -> NDArray[np.object_]:
        return self.past.ids

    @property
    def test_is_given(self) -> bool:
        return self.test.ids is not self.past.ids

    @cached_property
    def fingerprint(self) -> str:
        return self.digest or digest_of(self.past, self.test)

    @cached_property
    def _sessions(self) -> Sessions:
        """All but a ready-made test split."""
        return self.past if self.test_is_given else self.past.joined(self.test)

    @cached_property
    def events(self) -> EventKeys:
        return self._sessions.events(held_out_from=len(self.past.clicks))

    @cached_property
    def groups(self) -> EventGroups:
        session = self._sessions.session_of_clicks()
        return EventGroups(session, session, np.diff(session, prepend=-1) == 0)

    def with_test(
        self, train: NDArray[np.bool_], test: NDArray[np.bool_], positions: NDArray[np.int64]
    ) -> Self:
        sessions, flags = self._sessions, np.zeros(len(train), bool)
        flags[positions] = True
        starts = np.cumsum(sessions.lengths) - sessions.lengths
        later = replace(sessions, is_target=flags).only(test[starts])
        return replace(
            self,
            past=sessions.only(train[starts]),
            test=later,
            notes={**self.notes, "test": f"{len(later):,} sessions that are held out"},
            dropped={**self.dropped, "before the window": int((~train & ~test).sum())},
            digest=self.fingerprint,
        )

    def without_learned_test(self, learned: LearnedEvents) -> Self:
        if not self.raw or (events := self.test.events(0)).timed != learned.timed:
            return self
        return replace(
            self,
            test=replace(
                self.test, is_target=self.test.targets() & ~learned.contains(events, assume_same_keys=True)
            ),
        )

    def test_examples(self, config: RunConfig, vocabularies: Mapping[str, Vocabulary]) -> Examples:
        return self.test.examples(vocabularies["items"], vocabularies)

    def split(self, config: RunConfig, listed: Ids = ()) -> Dataset[Examples]:
        held_out = self._validation_sessions(config)
        earlier, val = self.past.cut(len(self.past) - held_out)
        frequent = self._without_rare(earlier, config)
        train = frequent.without_singles() if self.raw else frequent
        if earlier and not train:
            raise InputError(
                f"{self.name}: dropping the items that are clicked fewer than {_data(config).min_item_count} "
                f"times leaves none of the {len(earlier):,} training sessions. Lower data.min_item_count."
            )
        dropped = Counter(self.dropped)
        dropped[RARE] += len(earlier.clicks) - len(frequent.clicks)
        dropped[SINGLE] += len(frequent.clicks) - len(train.clicks)
        items = (seen := Vocabulary.shuffled(train.items())).followed_by(listed)
        known = {"items": items, **_types(train)}
        scored = val.capped(self.max_share)
        if _data(config).sample_validation:
            budget = validation_budget(len(train.clicks) - len(train), len(seen))
            scored = _evenly_sampled(scored, budget).capped(self.max_share)  # a share of the sample, too
        unscored = sum(
            len(s.clicks) - len(s) - int(s.targets().sum())
            for s in (scored, self.test)
            if s.is_target is not None
        )
        splits = {
            "train": train.examples(items, known),
            "val": scored.examples(items, known),
            "test": self.test.examples(items, known),
        }
        for name in ("train", "val") if held_out else ("train",):
            if not splits[name]:
                raise InputError(
                    f"{self.name}: with data.validation={config.data.validation}, the {name} part has no "
                    "session of two clicks or more. Change data.validation, or give more sessions."
                )
        return Dataset(
            splits["train"],
            splits["val"] or None,
            splits["test"] or None,
            known,
            self._sizes(train, seen, known),
            self._report(splits, (held_out, len(scored)), dropped, (len(seen), len(items)), unscored),
        )

    def update(self, config: RunConfig, listed: Ids = ()) -> UpdateData | None:
        edge = len(self.past) - self._validation_sessions(config)
        sessions = replace(self._sessions, is_target=None)
        if edge == len(sessions):
            return None
        frequent = self._without_rare(sessions, config)
        train, first_new = frequent.without_singles(), int((frequent.lengths[:edge] - 1).clip(min=0).sum())
        items = (seen := Vocabulary.shuffled(train.items())).followed_by(listed)
        trained = self._without_rare(sessions.cut(edge)[0], config).without_singles()
        known = {"items": items, **_types(trained)}  # the types keep the numbers that the model learned
        examples = train.examples(items, known)
        from_the_end = np.cumsum(sessions.lengths[edge:][::-1] - 1)
        latest = sessions.cut(
            max(edge, len(sessions) - 1 - int(np.searchsorted(from_the_end, CHECK_EXAMPLES)))
        )[1]
        return UpdateData(
            examples,
            known,
            self._sizes(train, seen, known),
            torch.arange(first_new, len(examples)),
            lambda known: latest.capped(self.max_share).examples(known["items"], known),
        )

    def _sizes(self, train: Sessions, items: Vocabulary, known: Mapping[str, Vocabulary]) -> dict[str, int]:
        flags = {"weighted": train.weights is not None, SETS: self.sets}
        sizes = {name: len(ids) for name, ids in known.items()}
        return (
            sizes
            | {"items": len(items), "clicks": len(train.clicks)}
            | {key: 1 for key in flags if flags[key]}
        )

    def _validation_sessions(self, config: RunConfig) -> int:
        share = config.data.validation
        return max(1, round(share * len(self.past))) if share else 0

    def _without_rare(self, sessions: Sessions, config: RunConfig) -> Sessions:
        """Only the sessions that are trained on may decide what is rare."""
        return sessions.without_rare(_data(config).min_item_count) if self.raw else sessions

    def _report(
        self,
        splits: Mapping[str, Examples],
        validation: tuple[int, int],
        dropped: Counter[str],
        items: tuple[int, int],
        unscored: int,
    ) -> DataReport:
        """`items` counts the seen ones, and the whole catalogue."""
        filled = {name: split for name, split in splits.items() if split}
        repeated = {name: _share(split.repeated) for name, split in filled.items()}
        unknown = {name: _share(split.unrankable(items[1], True)) for name, split in filled.items()}
        held_out, scored = validation
        sampled = f", of which {scored:,} are scored (data.sample_validation)" * (scored < held_out)
        notes = {
            "validation": f"the latest {held_out:,} of {len(self.past):,} sessions{sampled}"
            if held_out
            else "none",
            "repeated targets": ", ".join(f"{name} {share:.1%}" for name, share in repeated.items()),
            "unknown targets": ", ".join(f"{name} {share:.1%}" for name, share in unknown.items()),
        }
        rows = len(self.past.clicks) + len(self.test.clicks) + sum(self.dropped.values())
        if self.raw:
            notes = {"kept": f"{rows - dropped.total():,} clicks", **notes}
        if self.raw and unscored:
            notes["not scored"] = (
                f"{unscored:,} clicks, so that no one session decides a figure (data.max_share)"
            )
        return DataReport(
            task="sessions",
            source=self.name,
            fingerprint=self.fingerprint,
            rows=rows,
            dropped=dict(+dropped),
            items=items[0] if self.raw else len(self.past.items()),
            examples={name: len(split) for name, split in splits.items()},
            notes={**self.notes, **notes},
            cleaned={rule: self.dropped.get(rule, 0) for rule in self.cleaned},
            repeats=[*repeated.values()][-1],
        )


def validation_budget(train_examples: int, items: int) -> int:
    """The validation examples that take about an eighth of the time of a default GPAN's epoch.

    Ranking one example costs as much as a training example does, and as much again for every 8,000 items.
    """
    return max(MIN_VALIDATION, int(train_examples / 8 / (1 + items / 8000)))


def _evenly_sampled(sessions: Sessions, examples: int) -> Sessions:
    """Whole sessions at even steps, with about so many `examples`."""
    share = examples / max(1, int(sessions.targets().sum()))
    return (
        sessions if share >= 1 else sessions.only(np.diff(np.ceil(np.arange(len(sessions) + 1) * share)) > 0)
    )


def _types(train: Sessions) -> dict[str, Vocabulary]:
    return {} if train.table is None else type_vocabulary(train.table)


def digest_of(*splits: Sessions, more: Sequence[Any] = ()) -> str:
    """The fingerprint of some splits' sessions."""
    weights = (s.weights for s in splits if s.weights is not None)
    return fingerprint(
        *((hash_ids(s.ids), s.clicks) for s in splits), *(s.lengths for s in splits), *weights, *more
    )


def _data(config: RunConfig) -> SessionDataConfig:
    assert isinstance(config.data, SessionDataConfig)
    return config.data


def _share(flags: Tensor) -> float:
    return np.count_nonzero(flags.numpy()) / len(flags)
