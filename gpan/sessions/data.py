"""Click sessions, and their split into training, validation and test examples."""

from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from typing import Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.config import DataConfig, RunConfig, setting
from gpan.core.dataset import UNKNOWN, Dataset, Part, Queries, Report, Vocabulary, fingerprint, hash_ids
from gpan.core.errors import InputError
from gpan.core.holdout import Cut, Holdout, too_little
from gpan.sessions.sorting import stable_order
from gpan.sessions.timeline import cut_latest

SINGLE, RARE = "one-click sessions", "clicks on rare items"


@dataclass(frozen=True)
class SessionDataConfig(DataConfig):
    """All but `validation` shape a raw log only: a benchmark comes prepared."""

    test: float = setting(0.1, at_least=0, below=1)
    test_days: float = setting(0.0, at_least=0)
    idle_minutes: float = setting(30.0, above=0)
    min_item_count: int = setting(5, at_least=1)
    event_types: str = setting("")

    @property
    def types(self) -> list[str]:
        """`view,cart`, or a config file's list, which arrives as its text."""
        return [kind for part in self.event_types.split(",") if (kind := part.strip(" []'\""))]


@dataclass(frozen=True)
class Examples(Part):
    """Prefixes of sessions, without the items that the model does not know, and the click after each."""

    prefixes: Queries
    targets: Tensor
    """The next item, or UNKNOWN."""
    repeated: Tensor
    """Whether the target is in its prefix."""
    session: Tensor

    def __len__(self) -> int:
        return len(self.targets)

    def whole(self) -> Queries:
        """A training part's sessions, oldest first, each with its last click."""
        last = self.prefixes[self.session.unique_consecutive(return_counts=True)[1].cumsum(0) - 1]
        return replace(last, end=last.end + 1)


@dataclass(frozen=True)
class Sessions:
    """Sessions end to end, oldest first. A click is its item's position in `ids`."""

    ids: NDArray[np.object_]
    clicks: NDArray[np.int64]
    lengths: NDArray[np.int64]
    asked: NDArray[np.bool_] | None = None
    """For each click, whether it is an example's target. By default all are, but each session's first."""
    origin: NDArray[np.int64] | None = None
    """For ready-made examples, the visit that each was cut from."""

    @classmethod
    def of(cls, sessions: Sequence[Sequence[str]], *, last_only: bool = False) -> Self:
        """With `last_only`, each is one ready-made example: a prefix and its answer."""
        clicks, ids = pd.factorize(np.array(list(chain.from_iterable(sessions)), dtype=object))
        lengths = np.array([len(session) for session in sessions], np.int64)
        if not last_only:
            return cls(ids, clicks.astype(np.int64), lengths)
        asked = np.isin(np.arange(len(clicks)), np.cumsum(lengths) - 1)
        # A visit's examples stand together, each one click longer or shorter than the one before.
        apart = [one[:-1] != other and other[:-1] != one for one, other in pairwise(sessions)]
        return cls(ids, clicks.astype(np.int64), lengths, asked, np.cumsum([0, *apart]))

    def __len__(self) -> int:
        return len(self.lengths)

    def cut(self, count: int) -> tuple[Self, Self]:
        """The first `count` sessions, and the rest."""
        edge = self.lengths[:count].sum()
        return (
            replace(self, clicks=self.clicks[:edge], lengths=self.lengths[:count]),
            replace(self, clicks=self.clicks[edge:], lengths=self.lengths[count:]),
        )

    def without_singles(self) -> Self:
        """One click is no example: it has no prefix."""
        longer = self.lengths > 1
        if longer.all():
            return self
        return replace(
            self, clicks=self.clicks[np.repeat(longer, self.lengths)], lengths=self.lengths[longer]
        )

    def without_rare(self, at_least: int) -> Self:
        """Without the clicks on items that these sessions click fewer than `at_least` times."""
        counts = np.bincount(self.clicks, minlength=len(self.ids))
        if (counts[counts > 0] >= at_least).all():
            return self
        keep = (counts >= at_least)[self.clicks]
        lengths = np.add.reduceat(keep, np.cumsum(self.lengths) - self.lengths, dtype=np.int64)
        return replace(self, clicks=self.clicks[keep], lengths=lengths)

    def items(self) -> NDArray[np.object_]:
        """The ids that are clicked at least once."""
        return self.ids[np.bincount(self.clicks, minlength=len(self.ids)) > 0]

    def examples(self, vocabulary: Vocabulary) -> Examples:
        with ThreadPoolExecutor(1) as pool:  # NumPy sorts without the interpreter's lock
            repeated = pool.submit(self._repeated)
            ends = np.cumsum(self.lengths)
            if self.asked is not None:
                asked = np.flatnonzero(self.asked)
                session = np.searchsorted(ends, asked, side="right")
            else:
                session = np.repeat(np.arange(len(self)), self.lengths - 1)
                asked = np.arange(1, len(session) + 1)
                asked += session  # each session's first click is passed over
            numbers = vocabulary.encode(self.ids)[self.clicks]
            prefixes, targets = (numbers, (ends - self.lengths)[session], asked), numbers[asked]
        visit = session if self.origin is None else self.origin[session]
        return Examples(
            Queries.known(*prefixes) if UNKNOWN in numbers else Queries(*map(torch.from_numpy, prefixes)),
            *map(torch.from_numpy, (targets, repeated.result()[asked], visit)),
        )

    def _repeated(self) -> NDArray[np.bool_]:
        """For each click, whether its session has had that item before."""
        pairs = np.repeat(np.arange(len(self)) * len(self.ids), self.lengths)
        pairs += self.clicks
        order = stable_order(pairs)
        pairs = pairs[order]
        repeated = np.zeros(len(pairs), bool)
        repeated[order[1:][pairs[1:] == pairs[:-1]]] = True
        return repeated


@dataclass(frozen=True)
class SessionLog:
    """Sessions to learn from, and later ones to test on."""

    name: str
    past: Sessions
    test: Sessions
    notes: Mapping[str, str] = field(default_factory=dict)
    dropped: Mapping[str, int] = field(default_factory=dict)
    """The rows that are in neither part, by reason."""
    digest: str = ""
    """The fingerprint of the events as read, where that is more than the two parts hold."""
    raw: bool = False
    """Rare items are still to be dropped, which only the training part may decide."""
    moments: NDArray[np.int64] | None = None
    """When each click of both parts came, which only retraining keeps: its time if `timed`, else its row."""
    timed: bool = False

    def holdout(self, count: int | None, window: int | None, after: int | None) -> Holdout:
        parts = [self.past, self.test] if self.test.ids is self.past.ids else [self.past]
        clicks, lengths = (
            np.concatenate([s.clicks for s in parts]),
            np.concatenate([s.lengths for s in parts]),
        )
        if window and not self.timed:
            raise InputError(f"--window needs times, and {self.name} has none.")
        moments = np.arange(len(clicks)) if self.moments is None else self.moments
        edges, latest = cut_latest(lengths, moments, count, window, after), int(moments.max())
        old, kept = Sessions(self.past.ids, clicks, lengths).cut(edges.first)
        if len(kept) < 2:
            raise too_little(self.name, "one session", window, latest)
        past, test = kept.cut(edges.edge - edges.first)
        log = replace(
            self,
            past=past,
            test=replace(test, asked=edges.asked),
            notes={**self.notes, "test": f"the latest {len(test):,} sessions"},
            dropped={**self.dropped, "before the window": len(old.clicks)},
            digest=self._fingerprint(),
        )
        cut = Cut(
            count, window, len(kept.clicks), int(edges.asked.sum()), edges.trained_until, latest, self.timed
        )
        return Holdout(log, log.digest, cut)

    def split(
        self, config: RunConfig, vocabularies: Mapping[str, Vocabulary] | None = None
    ) -> Dataset[Examples]:
        share = config.data.validation
        held_out = max(1, round(share * len(self.past))) if share else 0
        train, val = self.past.cut(len(self.past) - held_out)
        dropped = Counter(self.dropped)
        if self.raw:
            assert isinstance(config.data, SessionDataConfig)
            least, frequent = config.data.min_item_count, train.without_rare(config.data.min_item_count)
            kept = frequent.without_singles()
            if train and not kept and not vocabularies:
                raise InputError(
                    f"{self.name}: dropping the items that are clicked fewer than {least} times leaves "
                    f"none of the {len(train):,} training sessions. Lower data.min_item_count."
                )
            dropped[RARE] += len(train.clicks) - len(frequent.clicks)
            dropped[SINGLE] += len(frequent.clicks) - len(kept.clicks)
            train = kept
        trained = train.items()
        items = vocabularies["items"] if vocabularies else Vocabulary.shuffled(trained)
        parts = {
            "train": train.examples(items),
            "val": val.examples(items),
            "test": self.test.examples(items),
        }
        for name in ("train", "val") if share else ("train",):
            if not parts[name] and not vocabularies:
                raise InputError(
                    f"{self.name}: with data.validation={share}, the {name} part has no session of two "
                    "clicks or more. Change data.validation, or give more sessions."
                )
        return Dataset(
            parts["train"],
            parts["val"] or None,
            parts["test"] or None,
            {"items": items},
            {"items": len(items), "clicks": len(train.clicks)},
            self._report(parts, held_out, dropped, len(trained if self.raw else self.past.items())),
        )

    def _fingerprint(self) -> str:
        return self.digest or digest_of(self.past, self.test)

    def _report(
        self, parts: Mapping[str, Examples], held_out: int, dropped: Counter[str], items: int
    ) -> Report:
        both = (self.past, self.test)
        filled = {name: part for name, part in parts.items() if part}
        notes = {
            "validation": f"the latest {held_out:,} of {len(self.past):,} sessions" if held_out else "none",
            "repeated targets": _shares({name: part.repeated for name, part in filled.items()}),
            "unknown targets": _shares({name: part.targets == UNKNOWN for name, part in filled.items()}),
        }
        rows = sum(len(s.clicks) for s in both) + sum(self.dropped.values())
        if self.raw:
            notes = {"kept": f"{rows - dropped.total():,} clicks", **notes}
        return Report(
            task="sessions",
            source=self.name,
            fingerprint=self._fingerprint(),
            rows=rows,
            dropped=dict(+dropped),
            items=items,
            examples={name: len(part) for name, part in parts.items()},
            notes={**self.notes, **notes},
        )


def digest_of(*parts: Sessions) -> str:
    return fingerprint(*(hash_ids(s.ids)[s.clicks] for s in parts), *(s.lengths for s in parts))


def _shares(flags: Mapping[str, Tensor]) -> str:
    return ", ".join(
        f"{name} {np.count_nonzero(flag.numpy()) / len(flag):.1%}" for name, flag in flags.items()
    )
