"""Rules applied to any model's ranking: which items fill a list's places, and in which order."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.dataset import Queries, Vocabulary
from gpan.core.errors import InputError
from gpan.core.model import ListScorer
from gpan.core.reasons import NEW
from gpan.items.where import GROUP_BITS, NO_GROUP, Groups
from gpan.recommender.answer import Unknown
from gpan.recommender.item_filter import ItemFilter

Numbers = NDArray[np.int64]
Scores = NDArray[np.float64]
Seen = Callable[[slice], tuple[Tensor, Tensor]]
"""For some of the queries: the (row among those, item) pairs that they have seen."""

PINNED = "pinned"
FETCHED_PER_PLACE = 3
"""Rules choose among this many of the model's best items for each place, before any more are fetched."""
MAX_DEPTH = 1000
"""No boost reaches further down the model's ranking, unless `k` itself does."""
EXPLORED = 256
"""Each query compares this many of the new items, and each query other ones."""
LEADERS = 3
"""A new item is chosen for its likeness to this many of the model's best."""
NO_IDS = np.zeros(0, object)
NO_ITEMS = np.zeros(0, np.int64)


class Lists(NamedTuple):
    """The rows of an answer in the model's numbers, in order of query and place."""

    query: Numbers
    place: Numbers
    """From 0."""
    item: Numbers
    score: Scores
    rule: NDArray[np.object_] | None = None
    """PINNED or NEW where a rule gave the item its place, else "". None if there was no such rule."""


class Factors(NamedTuple):
    """What a boost divides each item's place by. Places mean the same for every model, and scores do not."""

    of_item: NDArray[np.float64]
    """[items + 1]: the last entry stands for all unknown items."""
    spread: float
    """The largest over the smallest."""


@dataclass(frozen=True)
class Selection:
    """`Rules`, looked up for one model. It serves any number of calls, with any of that model's scorers."""

    items: Vocabulary
    exclude_seen: bool
    only_seen: bool = False
    filters: tuple[ItemFilter, ...] = ()
    caps: Mapping[Groups, int] = field(default_factory=dict)
    pins: Numbers = field(default_factory=lambda: NO_ITEMS)
    """Those that the filters leave."""
    boost: Factors | None = None
    explore: float = 0
    new_items: Numbers = field(default_factory=lambda: NO_ITEMS)
    """Those that the filters leave, ascending."""
    features: Tensor | None = None
    fields: Mapping[str, Callable[[Numbers], NDArray[Any]]] = field(default_factory=dict)
    unknown: Unknown = field(default_factory=dict)
    notes: Sequence[str] = ()
    """What in the rules matches nothing, or is overruled by another."""
    live_items: int = 0
    """How many items past `items` came with live events. Any query may get those."""

    def lists(
        self, scorer: ListScorer, queries: Queries, k: int, seen: Seen, unknown: NDArray[np.object_] = NO_IDS
    ) -> Lists:
        """Up to `k` items for each query. `unknown` are the ids that the queries number past `items`."""
        ranking = _Ranking(self, scorer, queries, seen, unknown)
        k = min(checked_k(k), ranking.longest)
        if not (self.only_seen or self.caps or len(self.pins) or self.boost or len(self.new_items)):
            scores, items = ranking.best(0, len(queries), k)
            is_listed = scores > -np.inf
            query, place = is_listed.nonzero()
            return Lists(query, place, items[is_listed], scores[is_listed])
        depth = FETCHED_PER_PLACE * k
        if self.boost:
            depth = max(depth, int(min(k * self.boost.spread, MAX_DEPTH)))
        rows: list[_Row] = []
        lengths = []
        for start in ranking.starts(depth):
            own = _List(ranking, start, k).filled()
            rows += own
            lengths.append(len(own))
        query = np.arange(len(queries)).repeat(lengths)
        columns = list(zip(*rows, strict=True)) or [()] * 3
        return Lists(
            query,
            np.arange(len(query)) - query.searchsorted(query),
            np.array(columns[0], np.int64),
            np.array(columns[1], float),
            np.array(columns[2], object),
        )


def checked_k(k: object) -> int:
    """A caller's `k`, or an InputError."""
    if not isinstance(k, int | np.integer) or k < 1:
        raise InputError(f"k must be a whole number of at least 1, not {k!r}.")
    return int(k)


_Row = tuple[int, float, str, list[int]]
"""An item, its score, the rule that offers it or "", and its groups under all caps."""


class _Start(NamedTuple):
    """The beginning of the model's ranking for one query."""

    query: int
    scores: Scores
    items: Numbers
    is_all: bool
    """Whether the filters leave no other item."""
    seen: Numbers


@dataclass(frozen=True)
class _Ranking:
    """The model's own order of the items that the filters leave, for the queries of one call."""

    selection: Selection
    scorer: ListScorer
    queries: Queries
    seen: Seen
    unknown: NDArray[np.object_]

    @property
    def longest(self) -> int:
        """No list can be longer."""
        own = int(self.queries.lengths.numpy().max(initial=0)) if len(self.unknown) else 0
        return len(self.selection.items) + min(len(self.unknown), own + self.selection.live_items)

    def best(
        self, first: int, end: int, count: int, allowed: NDArray[np.bool_] | None = None
    ) -> tuple[Scores, Numbers]:
        """[end - first, count] scores, padded with -inf, and items. Only `allowed` ones, if that is given."""
        filters = self.selection.filters
        if allowed is not None:
            filters += (ItemFilter.of_flags(self.selection.items, allowed, allows_unknown=True),)
        scores = np.full((end - first, count), -np.inf)
        items = np.zeros(scores.shape, np.int64)
        done = 0
        for chunk in self.scorer(self.queries[first:end]) if end > first else ():
            for own in filters:
                chunk = own.apply(chunk, self.unknown)
            rows = slice(done, done + len(chunk))
            done = rows.stop
            seen = self.seen(slice(first + rows.start, first + done)) if self.selection.exclude_seen else None
            values, numbers = chunk.best(count, seen=seen)
            scores[rows, : values.shape[1]] = values.numpy()
            items[rows, : values.shape[1]] = numbers.numpy()
        return scores, items

    def starts(self, depth: int) -> Iterator[_Start]:
        """Each query's best `depth` items. With `only_seen` it has a filter of its own, so it goes alone."""
        depth = min(depth, self.longest)
        together = None if self.selection.only_seen else self.best(0, len(self.queries), depth)
        for query, seen in enumerate(self._seen_by_query()):
            if together:
                scores, items = together[0][query], together[1][query]
                is_all = depth == self.longest
            else:
                own = len(np.unique(seen))
                found = self.best(query, query + 1, max(1, min(depth, own)), self.flags(seen))
                scores, items = found[0][0], found[1][0]
                is_all = depth >= own
            count = int(np.count_nonzero(scores > -np.inf))
            yield _Start(query, scores[:count], items[:count], is_all or count < depth, seen)

    def flags(self, items: Numbers) -> NDArray[np.bool_]:
        """For each item of the catalogue and each `unknown` one, whether it is among `items`."""
        found = np.zeros(len(self.selection.items) + len(self.unknown), bool)
        found[items] = True
        return found

    def _seen_by_query(self) -> list[Numbers]:
        selection = self.selection
        adds_items = len(selection.pins) or len(selection.new_items)
        if not (len(self.queries) and (selection.only_seen or (selection.exclude_seen and adds_items))):
            return [NO_ITEMS] * len(self.queries)
        row, item = (own.numpy() for own in self.seen(slice(None)))
        order = row.argsort(kind="stable")
        return np.split(item[order], row[order].searchsorted(np.arange(1, len(self.queries))))


class _List:
    """One query's list, which is filled from its first place on."""

    def __init__(self, ranking: _Ranking, start: _Start, k: int) -> None:
        self._ranking = ranking
        self._selection = ranking.selection
        self._start = start
        self._k = k
        self._rows: dict[int, _Row] = {}
        self._limits = {groups.column: limit for groups, limit in self._selection.caps.items()}
        self._room: dict[int, int] = {}
        self._full: set[int] = set()

    def filled(self) -> list[_Row]:
        """The pins, and then the best items that the caps admit, with new ones at even distances."""
        ranked = filter(self._fits, self._ranked())
        for row in islice(self._pins(), self._k):
            self._add(row)
        if len(self._selection.new_items):
            self._explore(ranked)
        self._fill(ranked, self._k)
        return list(self._rows.values())

    def _fill(self, offers: Iterator[_Row], length: int) -> None:
        for row in islice(offers, max(0, length - len(self._rows))):
            self._add(row)

    def _explore(self, ranked: Iterator[_Row]) -> None:
        """Fill the list up to its last place for a new item. One that ranks there by itself counts too."""
        items, new = self._start.items, self._selection.new_items
        # The query's own number from 0 to 1 rounds the quota, so that the share holds for short lists too.
        draw = zlib.crc32(items[: self._k].tobytes())
        quota = int(self._k * self._selection.explore + (draw + 0.5) / 2**32)
        is_new = new.take(new.searchsorted(items), mode="clip") == items
        fetched = set(items[is_new].tolist())
        offers = filter(self._fits, self._new(is_new, draw))
        for due in range(1, quota + 1):
            place = math.ceil(due * self._k / quota)
            self._fill(ranked, place - 1)
            if sum(row[2] == NEW or row[0] in fetched for row in self._rows.values()) < due:
                self._fill(offers, min(self._k, len(self._rows) + 1))

    def _fits(self, row: _Row) -> bool:
        return row[0] not in self._rows and self._full.isdisjoint(row[3])

    def _add(self, row: _Row) -> None:
        self._rows[row[0]] = row
        for group in row[3]:
            if group != NO_GROUP:
                room = self._room.get(group, self._limits[group >> GROUP_BITS]) - 1
                self._room[group] = room
                if room <= 0:
                    self._full.add(group)

    def _offers(self, items: Numbers, scores: Scores, rule: str) -> Iterator[_Row]:
        caps = [groups.of(items) for groups in self._selection.caps]
        groups = np.concatenate(caps, 1).tolist() if caps else repeat([])
        return zip(items.tolist(), scores.tolist(), repeat(rule), groups, strict=False)

    def _pins(self) -> Iterator[_Row]:
        """They take the score of the model's best item."""
        pins, seen = self._selection.pins, self._start.seen
        if not len(pins):
            return iter(())
        if len(seen) or self._selection.only_seen:
            pins = pins[_among(pins, seen) == self._selection.only_seen]
        return self._offers(
            pins, np.full(len(pins), self._start.scores[0] if len(self._start.scores) else 0), PINNED
        )

    def _ranked(self) -> Iterator[_Row]:
        """The model's items, the first of them boosted. It fetches more only as the list asks for them."""
        query, scores, items, is_all, _ = self._start
        if boost := self._selection.boost:
            places = np.arange(1, len(items) + 1) / boost.of_item.take(items, mode="clip")
            order = places.argsort(kind="stable")
            scores, items = scores[order], items[order]
        yield from self._offers(items, scores, "")
        count = len(items)
        while not is_all:
            count = min(4 * count, max(count, MAX_DEPTH))
            found = self._ranking.best(query, query + 1, count, self._still_open())
            listed = found[0][0] > -np.inf
            is_all = not listed.all()
            yield from self._offers(found[1][0][listed], found[0][0][listed], "")

    def _still_open(self) -> NDArray[np.bool_]:
        """The items that could still get a place. Leaving out the others makes every fetch find one."""
        allowed = ~self._ranking.flags(np.fromiter(self._rows, np.int64))
        if self._selection.only_seen:
            allowed &= self._ranking.flags(self._start.seen)
        for groups in self._selection.caps:
            allowed[groups.members(list(self._full))] = False
        return allowed

    def _new(self, is_new: NDArray[np.bool_], draw: int) -> Iterator[_Row]:
        """The new items that the model has fetched, and then others, at the lowest score of the fetched.

        A model that has learned nothing of an item may not rank it at all. So the others are a sample, in
        order of how like the model's best items their rows of the item table are.
        """
        _, scores, items, _, seen = self._start
        if is_new.any():
            yield from self._offers(items[is_new], scores[is_new], NEW)
        sample, features = self._selection.new_items, self._selection.features
        size = max(EXPLORED, self._k)
        if len(sample) > size:
            sample = sample.take(np.arange(size) + draw % len(sample), mode="wrap")
        if len(seen):
            sample = sample[~_among(sample, seen)]
        if features is not None:
            leaders = items[items < len(features)][:LEADERS]
            vectors = (
                features.index_select(0, torch.from_numpy(np.concatenate([sample, leaders]))).float().numpy()
            )
            likeness = vectors[: len(sample)] @ vectors[len(sample) :].sum(0)
            sample = sample[(-likeness).argsort(kind="stable")]
        yield from self._offers(sample, np.full(len(sample), scores[-1] if len(scores) else 0), NEW)


def _among(items: Numbers, others: Numbers) -> NDArray[np.bool_]:
    """`np.isin`, without its overhead on short arrays."""
    return np.fromiter(map(set(others.tolist()).__contains__, items.tolist()), bool, len(items))
