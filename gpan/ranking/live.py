"""What a model knows of the events since its training, and the queries that draw on it.

Events are `Rows` with the columns
- `item`, its id; and `item_hash`
- `session` and `user`, hashes of their ids, or 0; and `known_user`, the model's number for that user
- `time`, or NO_TIME; and `order`, which is that time or else the latest before it arrived
- `type`, `liked`, and `id`, a hash or 0
- `is_old`: whether the model may have learned it
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, Self, cast

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from gpan.core.dataset import NO_TIME, UNKNOWN, Ids, Queries, Vocabulary, hash_ids, splitmix64
from gpan.core.errors import InputError, unknown
from gpan.core.histories import Histories, is_list
from gpan.core.ids import as_ids
from gpan.core.model import Model, RatingPredictor
from gpan.core.reasons import Explainer
from gpan.core.sorting import among, occurrences
from gpan.core.task import EncodedQueries, Vocabularies
from gpan.events.cleaning.config import CleaningConfig
from gpan.events.cleaning.times import latest_possible
from gpan.events.encoding import TYPES
from gpan.events.events import DAY, MINUTE
from gpan.events.moments import SETS, run_starts, set_order
from gpan.ranking.counts import FADING, Counts
from gpan.ranking.events import Flags, FlatEvents, Integers
from gpan.ranking.kernels import SHARED_REACH
from gpan.ranking.model import RankedModel
from gpan.ranking.reasons import explain
from gpan.ranking.recent import KEPT, RecentEvents, Rows
from gpan.ranking.scoring import Ranking

QUERY_KEYS = ("user", "session", "items")
COUNTED_PER_ID, COUNTED_PER_ITEM = 100, 3
"""What one session or user adds to the counts: its first so many events, and so many on one item."""
MAX_NEW_ITEMS = 50_000
"""Past this many, the half with the fewest recent events is dropped."""
LATE, EARLY = 60 * MINUTE, DAY
"""An event so far before the present is not counted, and one so far after it does not move the present."""
TIMES_KEPT = 200
"""The present is the median time of the latest so many events, so that no single wrong clock sets it."""
LAST = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Live:
    """A model with later events. It is never changed, so threads can answer from it while more arrive."""

    model: Model[Any]
    vocabularies: Vocabularies
    until: int
    """The time of the latest event that the model has learned, or NO_TIME."""
    frozen: Ranking | None
    """The model's own ranking, if it has counts."""
    recent: RecentEvents
    times: Integers
    """Of the latest TIMES_KEPT events to arrive."""
    latest: int
    """The highest `order` so far."""
    counts: Counts | None = None
    """None until an event is counted."""
    new_items: Vocabulary = field(default_factory=lambda: Vocabulary(()))
    """The counted items that the model does not know. Their numbers follow those of its vocabulary."""
    is_idle: bool = False
    """Whether it ranks by the model's own counts."""

    @classmethod
    def of(cls, model: Model[Any], vocabularies: Vocabularies, until: int, scorer: object) -> Self:
        """With no events yet. `scorer` is the model's."""
        frozen = scorer if isinstance(scorer, Ranking) and scorer.sources.counts else None
        recent = RecentEvents((_rows([]).with_columns(key=np.zeros(0, np.uint64)),))
        return cls(model, vocabularies, until, frozen, recent, np.full(TIMES_KEPT, until), until)

    @cached_property
    def ranking(self) -> Ranking | None:
        """For the live counts, if there are any in use."""
        if self.is_idle or not (self.frozen and self.counts):
            return None
        ranked = next(own for own in self.model.modules() if isinstance(own, RankedModel))  # or a rater's
        return ranked.live(self.frozen, self.counts)

    @property
    def explainer(self) -> Explainer | None:
        """For its `ranking`."""
        return partial(explain, self.ranking) if self.ranking else None

    @property
    def listed_items(self) -> Vocabulary:
        """Those of the `new_items` that its `ranking` can recommend."""
        return self.new_items if self.ranking else Vocabulary(())

    def add(self, events: Mapping[str, NDArray[Any]]) -> Self:
        """With events whose `item`, `session`, `user`, `type` and `id` are text, or "" for a gap."""
        rows, live = self._numbered(events), self
        step = MAX_NEW_ITEMS // 2
        for first in range(0, len(rows), step):
            live = live._with_rows(rows.take(slice(first, first + step)))
        return live

    def lookup(
        self, events: Mapping[str, NDArray[Any]], role: str, owners: Ids
    ) -> Callable[[slice], EncodedQueries]:
        """A query for each of these sessions or users, whose `events` join the live ones uncounted."""
        rows = self._numbered(events)
        untimed = rows["time"] == NO_TIME
        filed = self._filed(rows.with_columns(is_old=rows["is_old"] | untimed))
        is_new, pairs = filed["is_new"], filed["key"] ^ filed["item_hash"]
        new = filed.take(is_new)
        is_held = among(pairs[is_new], pairs[~is_new]) & (new["time"] == NO_TIME)
        live = replace(self, recent=self.recent.add(new.take(~is_held), 0))

        def encode(rows: slice) -> EncodedQueries:
            queries = [{role: owner} for owner in owners[rows]]
            encoded = live.encode(queries)
            return replace(encoded, unknown_ids=[*live.unknown_ids(queries), *encoded.unknown_ids])

        return encode

    def moved_to(self, other: Self) -> Self:
        """These events for `other`, whose vocabulary of items goes on from this one's."""
        other = replace(other, recent=self.recent, times=self.times, latest=self.latest, is_idle=self.is_idle)
        if not self.counts:
            return other
        items = other.vocabularies["items"]
        numbers, new_items = items.extend(self.new_items.ids)
        numbers = np.append(np.arange(len(self.vocabularies["items"])), numbers)
        counts = self.counts.renumbered(numbers, len(items) + len(new_items))
        return replace(other, counts=counts, new_items=Vocabulary(new_items))

    def encode(self, queries: Sequence[Any]) -> EncodedQueries:
        """Each query is a list of items, a user's id, or a dict with any of QUERY_KEYS."""
        users, sessions, lists = _parts(queries, takes_ids=self._stored is not None)
        if self._stored is not None and self.model.exclude_seen:
            lists = [list(dict.fromkeys(ids)) for ids in lists]
        lengths = np.array([len(ids) for ids in lists], np.int64)
        rows = _rows(list(chain.from_iterable(lists))).with_columns(row=np.arange(len(lists)).repeat(lengths))
        known_user, earlier = self._known_users(users), None
        if any(users) or any(sessions):
            own, earlier = self._held(_hashes(users, "user"), _hashes(sessions, "session"), rows)
            known_user[own["row"]] = np.maximum(known_user[own["row"]], own["known_user"])
            is_listed = among(_pairs(own)[::-1], _pairs(rows))[::-1]
            rows = Rows.joined([rows, own.take(~is_listed)])
        rows = self._in_order(rows)
        item, unknown_items = self.numbers(rows["item"])
        is_known = self._is_listed(item)
        used = is_known | self.model.repeats_unknown
        encoded = self._queries(rows.take(used), item[used], known_user)[0]
        is_empty = np.bincount(rows["row"][is_known], minlength=len(users)) == 0
        if self._stored is not None:
            is_empty = encoded.is_empty
        elif earlier:
            earlier = self._in_order(earlier)
            item = self.numbers(earlier["item"])[0]
            used = self._is_listed(item)
            encoded = replace(encoded, earlier=self._queries(earlier.take(used), item[used], known_user)[0])
        listed = self.listed_items.ids
        past = np.append(listed, unknown_items) if len(unknown_items) else listed
        raters = torch.from_numpy(known_user) if isinstance(self.model, RatingPredictor) else None
        return EncodedQueries(encoded, past, is_empty, raters, unknown_items.tolist())

    def unknown_ids(self, queries: Sequence[Any]) -> list[str]:
        """The users and sessions of the queries of which nothing is known, and then the unknown items."""
        users, sessions, lists = _parts(queries, takes_ids=self._stored is not None)
        bare = np.flatnonzero(
            (self._known_users(users) == UNKNOWN) & np.array([not ids for ids in lists], bool)
        )
        for role, ids in (("session", sessions), ("user", users)):
            if len(bare):
                bare = bare[~self.recent.holds(_hashes([ids[n] for n in bare], role))]
        strangers = dict.fromkeys(users[n] or sessions[n] for n in bare)
        items = np.array(list(chain.from_iterable(lists)), object)
        return [*filter(None, strangers), *self.numbers(items)[1]]

    @cached_property
    def _stored(self) -> Histories | None:
        """The training users' histories, if the model's queries are users."""
        return getattr(self.model, "histories", None)

    @property
    def _present(self) -> int:
        return int(np.sort(self.times)[TIMES_KEPT // 2 - 1])

    def _known_users(self, ids: Ids) -> Integers:
        return np.full(len(ids), UNKNOWN) if self._stored is None else self.vocabularies["users"].encode(ids)

    def numbers(self, ids: NDArray[np.object_]) -> tuple[Integers, NDArray[np.object_]]:
        """As `Vocabulary.extend`, for the model's items and then the `listed_items`."""
        items = self.vocabularies["items"]
        numbers = items.encode(ids)
        is_new = numbers == UNKNOWN
        later, unknown_items = self.listed_items.extend(ids[is_new])
        numbers[is_new] = len(items) + later
        return numbers, unknown_items

    def _is_listed(self, items: Integers) -> Flags:
        if self.ranking:
            return self.ranking.sources.is_listed(items)
        return items < self.model.catalogue_size

    def _numbered(self, events: Mapping[str, NDArray[Any]]) -> Rows:
        """As rows in order of time. One with no time, or an impossible one, follows all that came before."""
        time = np.where(events["time"] > latest_possible(), NO_TIME, events["time"])
        order = np.where(time == NO_TIME, np.maximum.accumulate(time.clip(min=self.latest)), time)
        codes, types = pd.factorize(events["type"])
        weights = cast(CleaningConfig, self.model.config.data).weights
        rows = _rows(events["item"]).with_columns(
            session=_hashes(events["session"], "session"),
            user=_hashes(events["user"], "user"),
            known_user=self._known_users(events["user"]),
            time=time,
            order=order,
            type=self.vocabularies.get(TYPES, Vocabulary(())).encode(types).astype(np.int8)[codes],
            liked=events["liked"],
            id=_hashes(events["id"], "id"),
            is_old=(time != NO_TIME) & (time <= self.until),
            weight=np.array([weights.get(name, 1.0) for name in types])[codes],
        )
        return rows.sorted_by("order").with_columns(number=self.recent.arrived + np.arange(len(rows)))

    def _filed(self, new: Rows) -> Rows:
        """All events of the sessions and users of the `new` ones, by `key` and arrival, and each just once.

        An event is there for its session and again for its user.
        """
        parts = [new.with_columns(key=new[role]).take(new[role] != 0) for role in ("session", "user")]
        new = Rows.joined(parts).sorted_by("number")
        held = self.recent.find(np.unique(new["key"]))
        held = held.with_columns(weight=np.ones(len(held)))
        rows = Rows.joined([new.take(slice(0)), held, new])
        rows = rows.with_columns(is_new=np.arange(len(rows)) >= len(held)).sorted_by("key")
        what = splitmix64(splitmix64(rows["key"] + rows["type"].astype(np.uint64)) ^ rows["item_hash"])
        is_copy = (rows["time"] != NO_TIME) & pd.Index(what + rows["time"].view(np.uint64)).duplicated()
        is_copy |= (rows["id"] != 0) & pd.Index(what + rows["id"]).duplicated()
        return rows.take(~(rows["is_new"] & np.isin(rows["number"], rows["number"][is_copy])))

    def _with_rows(self, new: Rows) -> Self:
        rows = self._filed(new)
        is_new = rows["is_new"]
        is_over = occurrences(rows["key"]) >= COUNTED_PER_ID
        is_over |= occurrences(rows["key"] ^ rows["item_hash"]) >= COUNTED_PER_ITEM
        counted = is_new & ~rows["is_old"] & ~np.isin(rows["number"], rows["number"][is_over])
        counted &= rows["order"] >= max(NO_TIME, self._present - LATE)
        by_time = np.lexsort((rows["order"], rows["key"]))[::-1]
        is_latest = np.empty(len(rows), bool)  # else a long history that is sent again would displace its end
        is_latest[by_time] = occurrences(rows["key"][by_time]) < KEPT
        times = np.unique(rows["time"][is_new & ~is_over & ~rows["is_old"]])
        live = replace(
            self,
            recent=self.recent.add(rows.take(is_new & is_latest), len(new)),
            times=np.append(self.times, times[times != NO_TIME])[-TIMES_KEPT:],
            latest=max(self.latest, int(new["order"][-1])),
            is_idle=False,
        )
        # Items are paired within a session, or within a user's history if that is what the model learned.
        first, second = ("session", "user") if self._stored is None else ("user", "session")
        is_own = rows["key"] == np.where(rows[first] != 0, rows[first], rows[second])
        is_own &= np.isin(rows["key"], rows["key"][counted & is_own])
        if not (self.frozen and is_own.any()):
            return live
        return live._with_counts(rows.with_columns(counted=counted).take(is_own).sorted_by("key", "order"))

    def _with_counts(self, rows: Rows) -> Self:
        """Count the `rows` that are flagged `counted`. The others are their histories."""
        assert self.frozen and self.frozen.sources.counts
        items = self.vocabularies["items"]
        live = replace(self, counts=self.counts or self.frozen.sources.counts.grown(len(items)))
        live = live._with_items(rows["item"][rows["counted"]])
        assert live.counts
        starts = run_starts(rows["key"]) if self._stored is not None else self._visit_starts(rows, "key")
        known_user = rows["known_user"][starts]
        rows = self._in_order(rows.with_columns(row=starts.cumsum() - 1))
        item = items.encode(rows["item"])
        later = live.new_items.encode(rows["item"][item == UNKNOWN])
        item[item == UNKNOWN] = np.where(later == UNKNOWN, UNKNOWN, len(items) + later)
        rows, item = rows.take(item != UNKNOWN), item[item != UNKNOWN]
        histories, rows = self._queries(rows, item, known_user)
        added = np.bincount(rows["row"], minlength=len(histories))
        events = FlatEvents.of(histories.last(SHARED_REACH + int(added.max())))
        at = np.flatnonzero(events.back < added[events.row])
        weight = np.ones(len(events.row))
        weight[at] = rows["weight"]
        at = at[rows["counted"]][rows["number"][rows["counted"]].argsort()]
        age = np.full(len(events.row), -1)
        age[at] = np.arange(len(at))[::-1]
        if events.seconds is not None:
            is_early = events.seconds > (self._present + EARLY) / 1e9
            events = replace(events, seconds=np.where(is_early, np.nan, events.seconds))
        return replace(live, counts=live.counts.add(events, age, weight)) if len(at) else self

    def _with_items(self, ids: NDArray[np.object_]) -> Self:
        """With rows of the counts for these items."""
        items, counts, new_items = self.vocabularies["items"], self.counts, self.new_items
        assert counts
        ids = pd.unique(ids)
        ids = ids[items.encode(ids) == UNKNOWN]
        missing = np.count_nonzero(new_items.encode(ids) == UNKNOWN)
        if not missing:
            return self
        if len(new_items) + missing > MAX_NEW_ITEMS:
            lately = counts.items[np.arange(len(items), len(counts))][:, FADING.start]
            kept = np.argsort(-lately, kind="stable")[: MAX_NEW_ITEMS // 2]
            numbers = np.append(np.arange(len(items)), np.full(len(new_items), UNKNOWN))
            numbers[len(items) + kept] = len(items) + np.arange(len(kept))
            counts = counts.renumbered(numbers, len(items) + len(kept))
            new_items = Vocabulary(new_items.ids[kept])
        new_items = new_items.followed_by(ids)
        return replace(self, counts=counts.grown(len(items) + len(new_items)), new_items=new_items)

    def _visit_starts(self, rows: Rows, owner: str) -> Flags:
        """Where a session starts. A user's events that name none are cut at pauses, as in training."""
        pause = cast(Any, self.model.config.data).idle_minutes * MINUTE
        starts = run_starts(rows[owner], rows["session"])
        order = rows["order"].astype(float)
        starts[1:] |= (np.diff(order) > pause) & (rows["session"][1:] == 0)
        return starts

    def _held(
        self, users: NDArray[np.uint64], sessions: NDArray[np.uint64], listed: Rows
    ) -> tuple[Rows, Rows | None]:
        """The live events of some queries: their own and, for a session model, those of earlier sessions.

        A query that names no live session goes on from its user's latest, unless its `listed` items differ.
        """
        own = self.recent.find(sessions)
        signed_in = own.take((own["user"] != 0) & (users[own["row"]] == 0))
        users = users.copy()
        users[signed_in["row"]] = signed_in["user"]
        others = self.recent.find(users)
        has_session = np.bincount(own["row"], minlength=len(users)) > 0
        if self._stored is not None:
            own = own.take(own["user"] == 0)
            return Rows.joined([others, own]).sorted_by("row", "order", "number"), None
        own = own.sorted_by("row", "order")
        began = np.full(len(users), LAST)
        np.minimum.at(began, own["row"], own["order"])
        is_other = ~has_session[others["row"]] | (others["session"] != sessions[others["row"]])
        others = others.take(is_other & (others["order"] <= began[others["row"]])).sorted_by("row", "order")
        visit = self._visit_starts(others, "row").cumsum()
        is_current = visit == visit[others["row"].searchsorted(others["row"], "right") - 1]
        differs = (
            is_current & np.isin(others["row"], listed["row"]) & ~np.isin(_pairs(others), _pairs(listed))
        )
        is_current &= ~has_session[others["row"]] & ~np.isin(others["row"], others["row"][differs])
        return Rows.joined([own, others.take(is_current)]), others.take(~is_current)

    def _in_order(self, rows: Rows) -> Rows:
        """By `row` and time, with the column `moment`. As in training, events at one exact time are a set."""
        rows = rows.sorted_by("row", "order")
        starts = run_starts(rows["row"], rows["order"])
        if self.model.sizes.get(SETS):
            starts[1:] &= run_starts(rows["row"], rows["session"])[1:] | (rows["session"][1:] == 0)
        else:
            starts |= (rows["time"] == NO_TIME) | (rows["time"] % MINUTE == 0)
        rows = rows.with_columns(moment=starts.cumsum(dtype=np.int32))
        return rows if starts.all() else rows.take(set_order(rows["moment"], rows["item_hash"], rows["type"]))

    def _queries(self, rows: Rows, item: Integers, known_user: Integers) -> tuple[Queries, Rows]:
        """The `rows`, each after its user's stored history; and those of them that this does not hold."""
        lengths = np.bincount(rows["row"], minlength=len(known_user))
        columns: dict[str, Any] = {name: torch.from_numpy(rows[name]) for name in ("time", "type", "moment")}
        queries = replace(Queries.of(item, lengths), **columns)
        if self._stored is None:
            return queries, rows
        stored = self._stored.of_users(torch.from_numpy(known_user))
        liked = torch.from_numpy(rows["liked"])
        queries = Histories(queries.values, queries.start, queries.end, liked, stored.user, **columns)
        is_new = stored.lacks(queries, rows["is_old"], repeats=not self.model.exclude_seen)
        return stored.followed_by(queries.only(is_new)), rows.take(is_new)


def _rows(items: Ids) -> Rows:
    """Events of which only the items are known. They come after all others."""
    item = np.asarray(items, object)
    nobody = np.zeros(len(item), np.uint64)
    return Rows(
        {
            "item": item,
            "item_hash": hash_ids(item),
            "session": nobody,
            "user": nobody,
            "known_user": np.full(len(item), UNKNOWN),
            "time": np.full(len(item), NO_TIME),
            "order": np.full(len(item), LAST),
            "type": np.full(len(item), UNKNOWN, np.int8),
            "liked": np.ones(len(item), bool),
            "id": nobody,
            "is_old": np.zeros(len(item), bool),
            "number": np.zeros(len(item), np.int64),
        }
    )


def _hashes(ids: Ids, role: str) -> NDArray[np.uint64]:
    """0 for an empty id. A session and a user with the same id get different hashes."""
    ids = np.asarray(ids, object)
    return np.where(ids == "", 0, pd.util.hash_array(ids, hash_key=role.ljust(16), categorize=False))


def _pairs(rows: Rows) -> NDArray[np.uint64]:
    """A hash of each event's query and item."""
    return np.asarray(rows["item_hash"] + rows["row"].astype(np.uint64))


def _parts(queries: Sequence[Any], *, takes_ids: bool) -> tuple[list[str], list[str], list[list[str]]]:
    """Each query's user, session and items, which are empty where it has none."""
    users, sessions, lists = [], [], []
    for query in queries:
        if not isinstance(query, Mapping):
            query = {"user": query} if takes_ids and not is_list(query) else {"items": query}
        for key in query.keys() - QUERY_KEYS:
            raise unknown("key of a query", str(key), QUERY_KEYS)
        given = {key: value for key, value in query.items() if value is not None}
        if not given:
            raise InputError("A query needs a user, a session or items.")
        users.append(given.get("user", ""))
        sessions.append(given.get("session", ""))
        items = as_ids(given.get("items", []), "A query's items, as in [['a', 'b'], {'session': 's'}],")
        lists.append([item for item in items if item])
    return as_ids(users, "users"), as_ids(sessions, "sessions"), lists
