"""The signals by which the ranker orders candidates.

To add some, write a function from `Candidates` to named [candidates] arrays, under `@signals(REASON)`. The
next training weighs them, and stored models pass over them. A function leaves out the signals whose data is
missing, and a query that lacks the data gets 0. A value may depend on its query and its item, and on no other
candidate.

A call to NumPy takes longer than one query's arithmetic. So the larger groups work in a compiled loop, and
give a [signals, candidates] block under a tuple of names.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

import gpan.core.reasons as why
from gpan.core.errors import InputError
from gpan.ranking.candidates import OWN_FADE, Candidates
from gpan.ranking.content import PROFILES
from gpan.ranking.counts import BY_TYPE, EVENTS, FADING, FIRST_SEEN, HISTORIES, LIKES, SPANS, TYPES
from gpan.ranking.events import Floats, Integers, log1p
from gpan.ranking.kernels import AFTER, BEFORE, NEAR, WALK, Array, kernel
from gpan.ranking.pairs import NEARBY, SEQUENCE, pair_signals, pair_sums

Name = str | tuple[str, ...]
Values = dict[Name, NDArray[Any]]

UNKNOWN_LOG_PROBABILITY = -8.0
COMPARED = 32
"""The latest events of a query that are compared with a candidate one by one."""
SEEDS = 24
"""A query's strongest partners, from which a second step is walked."""
DAY, DAYS = 86_400, (7, 30, 90)
FIRST_SPAN, FIRST_TYPE = FADING.start, BY_TYPE.start


@dataclass(frozen=True)
class SignalGroup:
    """A function that gives some signals, and the reason that they stand for, if any."""

    compute: Callable[[Candidates], Values]
    reason: str | None


GROUPS: dict[str, SignalGroup] = {}


def signals(reason: str | None) -> Callable[[Callable[[Candidates], Values]], Callable[[Candidates], Values]]:
    """Register a group of signals under its function's name."""

    def register(compute: Callable[[Candidates], Values]) -> Callable[[Candidates], Values]:
        GROUPS[compute.__name__] = SignalGroup(compute, reason)
        return compute

    return register


@dataclass(frozen=True, eq=False)
class Signals(Mapping[str, Floats]):
    """By names such as `repeats.count`: the group's, and then the signal's own."""

    names: tuple[str, ...]
    table: Floats
    """[names + 1, candidates], with a last row of zeros"""

    def __getitem__(self, name: str) -> Floats:
        return np.asarray(self.table[self.names.index(name)])

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def stacked(self, names: Sequence[str]) -> Floats:
        """[names, candidates]. A signal that is missing is 0."""
        return self.table.take(_places(self.names, tuple(names)), 0)


def signals_of(candidates: Candidates, groups: Collection[str] = GROUPS) -> Signals:
    """Those of some groups."""
    keys = []
    blocks: list[NDArray[Any]] = []
    for group in groups:
        if group not in GROUPS:
            raise InputError(f"The model reads the signals {group!r}. Use the gpan that trained it.")
        found = GROUPS[group].compute(candidates)
        keys.append((group, tuple(found)))
        blocks += found.values()
    names = _names(tuple(keys))
    table = np.concatenate([*blocks, np.zeros(len(candidates), np.float32)], axis=None, dtype=np.float32)
    return Signals(names, table.reshape(len(names) + 1, len(candidates)))


@lru_cache
def _names(keys: tuple[tuple[str, tuple[Name, ...]], ...]) -> tuple[str, ...]:
    blocks = [(group, [key] if isinstance(key, str) else key) for group, own in keys for key in own]
    return tuple(f"{group}.{name}" for group, names in blocks for name in names)


@lru_cache
def _places(given: tuple[str, ...], wanted: tuple[str, ...]) -> Integers:
    return np.array([given.index(name) if name in given else len(given) for name in wanted], np.int64)


@lru_cache
def _numbered(prefix: str, count: int, first: int = 0) -> tuple[str, ...]:
    return tuple(f"{prefix}_{number}" for number in range(first, count))


@signals(why.BEHAVIOUR)
def network(c: Candidates) -> Values:
    """Each network's log probability, and the candidate's cosine with the query's items."""
    found: Values = {}
    chunk, events = c.chunk, c.events
    is_compared = chunk.known & events.liked & (events.back < COMPARED)
    for number, (encoded, best) in enumerate(zip(chunk.encoded, chunk.best, strict=True)):
        names = ("log_probability", "like_last", "like_mean", "like_nearest", "total", "spread", "best")
        likeness = encoded.network.likeness(events, is_compared, c.row, c.item)[0]
        found[tuple(f"{name}_{number}" for name in names) if number else names] = _network(
            c.start,
            encoded.logits(c.keys),
            likeness,
            c.known,
            c.is_own,
            best.logits,
            best.own,
            chunk.is_empty,
        )
    return found


@kernel
def _network(
    start: Array,
    logits: Array,
    likeness: Array,
    known: Array,
    is_own: Array,
    best: Array,
    best_own: Array,
    is_empty: Array,
) -> Array:
    found = np.zeros((7, len(logits)), np.float32)
    log_probability, totals, spreads, largest = found[0], found[4], found[5], found[6]
    for query in range(len(best)):
        top, mass = np.float32(-1e4), np.float32(0)
        for logit in best[query]:
            top = max(top, logit)
        for logit in best[query]:
            mass += np.exp(logit - top)
        spread = np.log(max(mass, np.float32(1)))
        for place in range(start[query], start[query + 1]):
            if known[place]:
                log_probability[place] = logits[place] - (top + spread)
                for kind in range(3):
                    found[1 + kind, place] = likeness[kind, place]
            elif not is_own[place]:
                log_probability[place] = UNKNOWN_LOG_PROBABILITY
            totals[place], spreads[place] = top + spread, spread
            largest[place] = 0 if is_empty[query] else max(top, best_own[query])
    return found


@signals(None)
def query(c: Candidates) -> Values:
    """The query as a whole, which tells the ranker how far to trust the other signals."""
    chunk, events, counts = c.chunk, c.events, c.chunk.sources.counts
    shape = _query_shape(events.start, events.steps_back, chunk.own_keys, chunk.unknown_share)
    found: Values = {("length", "steps", "distinct", "unknown"): c.of_query(shape)}
    if counts:
        of_items = _query_items(events.start, counts.items[events.item])
        found["last_popularity", "popularity", "last_repeat_rate"] = c.of_query(of_items)
    return found


@kernel
def _query_shape(start: Array, steps_back: Array, own_keys: Array, unknown_share: Array) -> Array:
    found = np.zeros((4, len(start) - 1), np.float32)
    length, steps, distinct, unknown = found[0], found[1], found[2], found[3]
    for key in own_keys:
        distinct[key >> 32] += 1
    for query in range(len(start) - 1):
        events = start[query + 1] - start[query]
        length[query] = np.log1p(max(events, 1))
        steps[query] = np.log1p(steps_back[start[query]]) if events else 0
        distinct[query] /= max(events, 1)
        unknown[query] = unknown_share[query]
    return found


@kernel
def _query_items(start: Array, items: Array) -> Array:
    found = np.zeros((3, len(start) - 1), np.float32)
    last_popularity, popularity, last_repeat_rate = found[0], found[1], found[2]
    for query in range(len(start) - 1):
        for event in range(start[query], start[query + 1]):
            last_popularity[query] = np.log(np.float32(1) + items[event, EVENTS])
            last_repeat_rate[query] = _repeat_rate(items[event, EVENTS], items[event, HISTORIES])
            popularity[query] += last_popularity[query] / (start[query + 1] - start[query])
    return found


@kernel
def _repeat_rate(events: float, histories: float) -> float:
    return (events - histories + 0.5) / (events + 5)


@signals(why.POPULAR)
def popularity(c: Candidates) -> Values:
    """How often the item is chosen, liked, chosen again, and in events of each type."""
    sources = c.chunk.sources
    found: Values = {"share": np.log(sources.popularity(c.item) * sources.known_count + 0.1)}
    if counts := sources.counts:
        items = c.item_counts
        ratios, repeat_rate = _popularity(items, counts.totals)
        logs = np.log(ratios)
        found |= {("likes", "liked_share"): logs[:2], "repeat_rate": repeat_rate}
        if sources.is_live:  # some items mostly begin sessions, and no network knows which of the new ones
            pairs = counts.row_totals[c.item]
            for name, channel in (("follows", BEFORE), ("is_followed", AFTER)):
                found[name] = np.log((pairs[:, channel] + 1) / (items[:, EVENTS] + 2))
        found[_numbered("type", len(logs) - 1, 1)] = logs[2:]
    return found


@kernel
def _popularity(items: Array, totals: Array) -> tuple[Array, Array]:
    """The ratios of each item's counts to the usual ones, for the types that the log has; and a rate."""
    further_types = TYPES - 1
    while further_types and not totals[FIRST_TYPE + further_types]:
        further_types -= 1
    ratios, repeat_rate = (
        np.empty((2 + further_types, len(items)), np.float32),
        np.empty(len(items), np.float32),
    )
    per_event = 1 / max(1.0, totals[EVENTS])
    for place in range(len(items)):
        events, likes = items[place, EVENTS], items[place, LIKES]
        ratios[0, place] = 1 + likes
        ratios[1, place] = (likes + 2 * totals[LIKES] * per_event) / (events + 2) + 0.01
        for number in range(1, further_types + 1):
            usual = totals[FIRST_TYPE + number] * per_event
            ratios[1 + number, place] = (items[place, FIRST_TYPE + number] + 1) / (events * usual + 1)
        repeat_rate[place] = _repeat_rate(events, items[place, HISTORIES])
    return ratios, repeat_rate


@signals(why.TRENDING)
def trends(c: Candidates) -> Values:
    """How much more the item is chosen lately than over the whole log, for each span; and its age."""
    if not (counts := c.chunk.sources.counts):
        return {}
    ratios = _trends(c.item_counts, counts.totals, counts.clock)
    return {(*_numbered("span", len(SPANS)), "age"): np.log(ratios)}


@kernel
def _trends(items: Array, totals: Array, clock: Array) -> Array:
    ratios, half = np.ones((len(SPANS) + 1, len(items)), np.float32), np.float32(0.5)
    for span in range(len(SPANS)):
        share = np.float32(totals[FIRST_SPAN + span] / max(1.0, totals[LIKES]))
        for place in range(len(items)):
            ratios[span, place] = (items[place, FIRST_SPAN + span] + half) / (
                share * items[place, LIKES] + half
            )
    for place in range(len(items)):
        if items[place, EVENTS]:
            age = (np.float32(clock[0]) - items[place, FIRST_SEEN]) / clock[1]
            ratios[-1, place] = min(max(age, 0.0), 0.5) + 1e-4
    return ratios


@signals(why.NEW)
def arrival(c: Candidates) -> Values:
    """Whether the networks do not know the item."""
    unknown = ~c.known
    return {"unknown": unknown & ~c.is_own, "unknown_own": unknown & c.is_own}


@signals(why.REPEAT)
def repeats(c: Candidates) -> Values:
    """Whether, how often and how lately the query itself has the item."""
    events = c.events
    sums = ("own", "count", "lately", "share", "last", "second_last", "third_last", "first")
    names = (*sums, "fading_by_steps", "fading_fast", "fading_slowly")
    return {names: _repeats(events.start, events.steps_back, events.liked, c.event_places, len(c))}


@kernel
def _repeats(start: Array, steps_back: Array, liked: Array, places: Array, candidates: int) -> Array:
    found = np.zeros((11, candidates), np.float32)
    own, count, lately, share, first = found[0], found[1], found[2], found[3], found[7]
    by_step, fading = found[4:7], found[8:]
    for query in range(len(start) - 1):
        total = 0.0
        for event in range(start[query], start[query + 1]):
            total += 1 / np.sqrt(1 + steps_back[event])
        for event in range(start[query], start[query + 1]):
            place, steps, back = places[event], steps_back[event], start[query + 1] - 1 - event
            if place == candidates:
                continue
            own[place] = 1
            count[place] += 1
            lately[place] += 1 / (1 + steps)
            share[place] += 1 / np.sqrt(1 + steps) / total
            first[place] += event == start[query]
            if steps < len(by_step):
                by_step[steps, place] += 1
            for kind, age in enumerate((steps / 8, back / 30, back / OWN_FADE)):
                fading[kind, place] += liked[event] * np.exp(-age)
    for place in range(candidates):
        if own[place]:
            count[place], lately[place] = np.log(count[place]), np.log1p(3 * lately[place])
            for kind in range(3):
                fading[kind, place] = np.log1p(fading[kind, place])
    return found


@signals(why.WITH)
def nearby(c: Candidates) -> Values:
    """How often the item comes near the query's items, or in one history with them."""
    if not (counts := c.chunk.sources.counts):
        return {}
    partners, strengths = c.chunk.partners
    seeds, start = partners[:, :SEEDS].ravel(), np.arange(0, len(partners) * SEEDS + 1, SEEDS)
    weights = strengths[:, :SEEDS].ravel() * counts.rarity[seeds] / partners.shape[1]
    return {NEARBY: c.pairs[: len(NEARBY)], "two_step_walk": _cosine(c, start, seeds, WALK, weights)}


@signals(why.WITH)
def baskets(c: Candidates) -> Values:
    """For a cart: how often the item is in one basket with its items, and in any."""
    if not (counts := c.chunk.sources.baskets):
        return {}
    pairs = pair_signals(counts, c.events, c.chunk.listed, c.start, c.item)
    return {NEARBY: pairs[: len(NEARBY)], "count": log1p(counts.items[c.item][:, HISTORIES])}


@signals(why.AFTER)
def sequence(c: Candidates) -> Values:
    """How often the item follows the query's items, or comes before them."""
    return {SEQUENCE: c.pairs[len(NEARBY) :]} if c.chunk.sources.counts else {}


@signals(why.REPEAT)
def times(c: Candidates) -> Values:
    """How long ago the query had the item, against its usual gap; and how long it stayed on it.

    A session's present is its last event. A user's list is for the time of the latest event counted.
    """
    events, counts = c.events, c.chunk.sources.counts
    if events.seconds is None:
        return {}
    present = counts.latest_time if counts and c.chunk.of_users else np.nan
    names = ("since", "usual_gap", "overdue", "stay", *(f"{days}_days" for days in DAYS))
    return {names: _times(events.start, events.seconds, present, c.event_places, c.latest_event)}


@kernel
def _times(start: Array, seconds: Array, present: float, places: Array, latest: Array) -> Array:
    found = np.zeros((4 + len(DAYS), len(latest)), np.float32)
    since, usual_gap, overdue, stay, fading = found[0], found[1], found[2], found[3], found[4:]
    ages, oldest, count = np.zeros(len(seconds)), np.zeros(len(latest)), np.zeros(len(latest))
    for query in range(len(start) - 1):
        last = start[query + 1] - 1
        for event in range(last, start[query] - 1, -1):
            age, place = np.fmax(seconds[last], present) - seconds[event], places[event]
            ages[event] = max(age, 0.0) if np.isfinite(age) else 0.0
            if place == len(latest):
                continue
            oldest[place] = max(oldest[place], ages[event])
            if event < last:
                stay[place] += min(max(ages[event] - ages[event + 1], 0.0), 600.0)
            if np.isfinite(age):
                count[place] += 1
                for kind, days in enumerate(DAYS):
                    fading[kind, place] += np.exp(ages[event] / (-days * DAY))
    for place, event in enumerate(latest):
        if event >= 0:
            gap = (oldest[place] - ages[event]) / max(count[place] - 1, 1.0)
            since[place], usual_gap[place] = np.log1p(ages[event]), np.log1p(gap)
            if count[place] > 1:
                overdue[place] = min(max(np.log((ages[event] + 60) / (gap + 60)), -3.0), 3.0)
            for kind in range(3, len(found)):
                found[kind, place] = np.log1p(found[kind, place])
    return found


@signals(why.REPEAT)
def types(c: Candidates) -> Values:
    """The query's events of each type: on the item, and last of all."""
    if (kinds := c.events.type) is None:
        return {}
    found: Values = {}
    for number in range(TYPES):
        is_of_type = kinds == number
        found[f"own_{number}"] = log1p(c.own(is_of_type))
        found[f"last_{number}"] = c.of_query(c.events.last(is_of_type))
    return found


@signals(why.EARLIER)
def earlier_sessions(c: Candidates) -> Values:
    """Whether the visitor had the item in an earlier session, or items that go with it."""
    if not (earlier := c.chunk.earlier):
        return {}
    places, recency = c.places((earlier.row << 32) + earlier.item), 1 / (1 + earlier.steps_back)
    found: Values = {
        "length": c.of_query(log1p(earlier.lengths)),
        "count": log1p(c.own(np.ones(len(places)), places)),
        "lately": log1p(3 * c.own(recency, places)),
    }
    if earlier.type is not None:
        found |= {f"type_{n}": log1p(c.own(earlier.type == n, places)) for n in range(1, TYPES)}
    if c.chunk.sources.counts:
        found["near"] = _cosine(c, earlier.start, earlier.item, NEAR, recency)
    return found


@signals(why.CONTENT)
def content(c: Candidates) -> Values:
    """Each column's cosine with the query's items and with its last.

    They come again where the networks know too little of the item or the query, since they then count more.
    """
    if not (table := c.chunk.sources.content):
        return {}
    chunk, columns = c.chunk, len(table.features.widths)
    cosines = table.cosines(chunk.profiles, c.row, c.item).reshape(2 * columns, len(c))
    nearest = table.nearest(c.events, c.row, c.item)[0]
    unseen = chunk.share_of_unknown(table.weights)
    return {
        "unseen": c.of_query(unseen),
        _content_names(columns): _content(nearest, cosines, c.row, c.known, c.is_own, chunk.unknown_share),
    }


@lru_cache
def _content_names(columns: int) -> tuple[str, ...]:
    names = ["nearest", *(name for profile in PROFILES for name in _numbered(profile, columns))]
    return tuple(kind + name for name in names for kind in ("", "cold_"))


@kernel
def _content(
    nearest: Array, cosines: Array, row: Array, known: Array, is_own: Array, unknown: Array
) -> Array:
    found = np.zeros((2 + 2 * len(cosines), len(row)), np.float32)
    for place in range(len(row)):
        if not is_own[place]:  # an item's likeness to itself says nothing
            coldness = unknown[row[place]] if known[place] else 1
            for number in range(1 + len(cosines)):
                value = cosines[number - 1, place] if number else nearest[place]
                found[2 * number, place], found[2 * number + 1, place] = value, value * coldness
    return found


def _cosine(c: Candidates, start: Integers, item: Integers, channel: int, weights: NDArray[Any]) -> Floats:
    """As a `PairSignal` that is a cosine, from other lists of items than the queries'."""
    counts = c.chunk.sources.baskets or c.chunk.sources.counts
    assert counts
    weights = weights * counts.inverse_root[item] / counts.units[channel]
    sums = pair_sums(counts, (start, item, weights[:, None]), [channel], (c.start, c.item))[0]
    return log1p(sums * counts.inverse_root[c.item])
