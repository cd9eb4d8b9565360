"""The signals by which the ranker orders candidates.

To add some, write a function from `Candidates` to named [candidates] arrays, under `@signals(REASON)`. The
next training weighs them, and stored models pass over them. A function leaves out the signals whose data is
missing, and a query that lacks the data gets 0. A value may depend on its query and its item, and on no other
candidate.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import gpan.core.reasons as why
from gpan.core.errors import InputError
from gpan.core.sorting import distinct
from gpan.ranking.candidates import OWN_FADE, Candidates, Chunk
from gpan.ranking.content import PROFILES
from gpan.ranking.counts import BY_TYPE, EVENTS, FADING, FIRST_SEEN, HISTORIES, LIKES, TYPES
from gpan.ranking.events import Floats, Integers, log1p
from gpan.ranking.kernels import AFTER, BEFORE, NEAR, WALK
from gpan.ranking.pairs import pair_signals, pair_sums

Values = dict[str, NDArray[Any]]

UNKNOWN_LOG_PROBABILITY = -8.0
COMPARED = 32
"""The latest events of a query that are compared with a candidate one by one."""
SEEDS = 24
"""A query's strongest partners, from which a second step is walked."""
DAY = 86_400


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


def signals_of(candidates: Candidates, groups: Collection[str] = GROUPS) -> Values:
    """By names such as `repeats.count`: the group's, and then the signal's own."""
    if missing := [group for group in groups if group not in GROUPS]:
        raise InputError(f"The model reads the signals {missing[0]!r}. Use the gpan that trained it.")
    return {
        f"{group}.{name}": values
        for group in groups
        for name, values in GROUPS[group].compute(candidates).items()
    }


@signals(why.BEHAVIOUR)
def network(c: Candidates) -> Values:
    """Each network's log probability, and the candidate's cosine with the query's items."""
    found: Values = {}
    for number in range(len(c.chunk.encoded)):
        own = _of_network(c, number)
        found |= {f"{name}_{number}" if number else name: values for name, values in own.items()}
    return found


@signals(None)
def query(c: Candidates) -> Values:
    """The query as a whole, which tells the ranker how far to trust the other signals."""
    events, counts = c.events, c.chunk.sources.counts
    lengths = np.maximum(events.lengths, 1)
    found = {
        "length": log1p(lengths),
        "steps": log1p(np.append(events.steps_back, 0)[events.start[:-1]] * (events.lengths > 0)),
        "distinct": np.bincount(distinct(c.chunk.keys) >> 32, minlength=len(lengths)) / lengths,
        "unknown": _unknown_share(c.chunk),
    }
    if counts:
        items = counts.items[events.item]
        log_events = log1p(items[:, EVENTS])
        found["last_popularity"] = events.last(log_events)
        found["popularity"] = events.total(log_events) / lengths
        found["last_repeat_rate"] = events.last(_repeat_rate(items))
    return {name: c.of_query(values) for name, values in found.items()}


@signals(why.POPULAR)
def popularity(c: Candidates) -> Values:
    """How often the item is chosen, liked, chosen again, and in events of each type."""
    sources = c.chunk.sources
    share = sources.popularity(c.item)
    found: Values = {"share": np.log(share * np.float32(sources.known_count) + np.float32(0.1))}
    if counts := sources.counts:
        items, totals = c.item_counts, counts.totals
        usual = float(totals[LIKES] / max(1, totals[EVENTS]))
        found["likes"] = log1p(items[:, LIKES])
        found["liked_share"] = np.log((items[:, LIKES] + 2 * usual) / (items[:, EVENTS] + 2) + 0.01)
        found["repeat_rate"] = _repeat_rate(items)
        if sources.is_live:  # some items mostly begin sessions, and no network knows which of the new ones
            pairs = counts.row_totals[c.item]
            for name, channel in (("follows", BEFORE), ("is_followed", AFTER)):
                found[name] = np.log((pairs[:, channel] + 1) / (items[:, EVENTS] + 2))
        for number, column in enumerate(range(BY_TYPE.start + 1, BY_TYPE.stop), 1):
            if usual := float(totals[column] / max(1, totals[EVENTS])):
                found[f"type_{number}"] = np.log((items[:, column] + 1) / (items[:, EVENTS] * usual + 1))
    return found


@signals(why.TRENDING)
def trends(c: Candidates) -> Values:
    """How much more the item is chosen lately than over the whole log, for each span; and its age."""
    if not (counts := c.chunk.sources.counts):
        return {}
    items = c.item_counts
    shares = (counts.totals[FADING] / max(1, counts.totals[LIKES])).astype(np.float32)
    rises = np.log((items.T[FADING] + 0.5) / (shares[:, None] * items[:, LIKES] + 0.5))
    found = {f"span_{number}": rise for number, rise in enumerate(rises)}
    age = (float(counts.clock[0]) - items[:, FIRST_SEEN]) / float(counts.clock[1])
    return found | {"age": np.log(np.minimum(np.maximum(age, 0), 0.5) + 1e-4) * (items[:, EVENTS] > 0)}


@signals(why.NEW)
def arrival(c: Candidates) -> Values:
    """Whether the networks do not know the item."""
    return {"unknown": ~c.known & ~c.is_own, "unknown_own": ~c.known & c.is_own}


@signals(why.REPEAT)
def repeats(c: Candidates) -> Values:
    """Whether, how often and how lately the query itself has the item."""
    events, steps = c.events, c.events.steps_back
    return {
        "own": c.is_own,
        "count": np.log(np.maximum(c.own(np.ones(len(steps))), 1)),
        "lately": log1p(3 * c.own(1 / (1 + steps))),
        "share": c.own(events.shares((1.0 + steps) ** -0.5)),
        "last": c.own(steps == 0),
        "second_last": c.own(steps == 1),
        "third_last": c.own(steps == 2),
        "first": c.own(events.back == events.lengths[events.row] - 1),
        "fading_by_steps": log1p(c.own(events.liked * np.exp(steps / -8))),
        "fading_fast": log1p(c.own(events.liked * np.exp(events.back / -30))),
        "fading_slowly": log1p(c.own(events.liked * np.exp(events.back / -OWN_FADE))),
    }


@signals(why.WITH)
def nearby(c: Candidates) -> Values:
    """How often the item comes near the query's items, or in one history with them."""
    found = _of_group(c.pairs, "nearby.")
    if counts := c.chunk.sources.counts:
        partners, strengths = c.chunk.partners
        seeds, start = partners[:, :SEEDS].ravel(), np.arange(len(partners) + 1) * SEEDS
        weights = strengths[:, :SEEDS].ravel() * counts.rarity[seeds] / partners.shape[1]
        found["two_step_walk"] = _cosine(c, start, seeds, WALK, weights)
    return found


@signals(why.WITH)
def baskets(c: Candidates) -> Values:
    """For a cart: how often the item is in one basket with its items, and in any."""
    if not (counts := c.chunk.sources.baskets):
        return {}
    pairs = pair_signals(counts, c.events, c.chunk.listed, c.start, c.item)
    held = counts.items[c.item][:, HISTORIES]
    return _of_group(pairs, "nearby.") | {"count": log1p(held)}


@signals(why.AFTER)
def sequence(c: Candidates) -> Values:
    """How often the item follows the query's items, or comes before them."""
    return _of_group(c.pairs, "sequence.")


@signals(why.REPEAT)
def times(c: Candidates) -> Values:
    """How long ago the query had the item, against its usual gap; and how long it stayed on it."""
    events = c.events
    if events.seconds is None:
        return {}
    age = _now(c)[events.row] - events.seconds
    timed = np.isfinite(age)
    age = np.where(timed, age, 0).clip(min=0)
    since = np.append(age, 0)[c.latest_event]
    oldest = np.zeros(len(c) + 1)
    np.maximum.at(oldest, c.event_places, age)
    count = c.own(timed)
    usual_gap = (oldest[:-1] - since) / np.maximum(count - 1, 1)
    stay = (age - np.append(age[1:], 0)).clip(0, 600) * (events.back > 0)
    found: Values = {
        "since": log1p(since),
        "usual_gap": log1p(usual_gap),
        "overdue": np.log((since + 60) / (usual_gap + 60)).clip(-3, 3) * (count > 1),
        "stay": log1p(c.own(stay)),
    }
    return found | {f"{n}_days": log1p(c.own(timed * np.exp(age / (-n * DAY)))) for n in (7, 30, 90)}


@signals(why.REPEAT)
def types(c: Candidates) -> Values:
    """The query's events of each type: on the item, and last of all."""
    if (kinds := c.events.type) is None:
        return {}
    found: Values = {}
    for number in range(TYPES):
        found[f"own_{number}"] = log1p(c.own(kinds == number))
        found[f"last_{number}"] = c.of_query(c.events.last(kinds == number))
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
    # An item's likeness to itself says nothing.
    cosines = table.cosines(c.chunk.profiles, c.row, c.item) * ~c.is_own
    is_cold = np.maximum(~c.known, c.of_query(_unknown_share(c.chunk)))
    unseen = c.events.total(c.events.shares(table.weights(c.events)) * ~c.chunk.known)
    nearest = table.nearest(c.events, c.row, c.item)[0] * ~c.is_own
    found: Values = {"unseen": c.of_query(unseen), "nearest": nearest, "cold_nearest": nearest * is_cold}
    for profile, by_column in zip(PROFILES, cosines, strict=True):
        for column, values in enumerate(by_column):
            found[f"{profile}_{column}"] = values
            found[f"cold_{profile}_{column}"] = values * is_cold
    return found


def _of_network(c: Candidates, number: int) -> Values:
    chunk, events = c.chunk, c.events
    encoded, item = chunk.encoded[number], np.where(c.known, c.item, -1)
    is_compared = chunk.known & events.liked & (events.back < COMPARED)
    like_last, like_mean, like_nearest = encoded.network.likeness(events, is_compared, c.row, item)[0]
    logit = encoded.logits(c.row, item)
    if encoded.bonus is not None:
        keys, amounts = encoded.bonus
        logit += c.own(amounts, c.places(keys))
    best = chunk.best[number]
    top = best.logits.max(1, initial=-1e4)
    spread = np.log(np.maximum(np.exp(best.logits - top[:, None]).sum(1), 1))
    total = c.of_query(top + spread)
    return {
        "log_probability": np.where(c.known, logit - total, ~c.is_own * np.float32(UNKNOWN_LOG_PROBABILITY)),
        "like_last": like_last,
        "like_mean": like_mean,
        "like_nearest": like_nearest,
        "total": total,
        "spread": c.of_query(spread),
        "best": c.of_query(np.maximum(top, best.own_logit) * ~chunk.is_empty),
    }


def _of_group(signals: dict[str, Floats], prefix: str) -> Values:
    return {name.removeprefix(prefix): values for name, values in signals.items() if name.startswith(prefix)}


def _cosine(c: Candidates, start: Integers, item: Integers, channel: int, weights: NDArray[Any]) -> Floats:
    """As a `PairSignal` that is a cosine, from other lists of items than the queries'."""
    counts = c.chunk.sources.baskets or c.chunk.sources.counts
    assert counts
    weights = weights * counts.inverse_root[item] / counts.units[channel]
    sums = pair_sums(counts, (start, item, weights[:, None]), [channel], (c.start, c.item))[0]
    return log1p(sums * counts.inverse_root[c.item])


def _now(c: Candidates) -> NDArray[np.float64]:
    """[queries]: a session's last event. A user's list is for the time of the latest event counted."""
    events, counts = c.events, c.chunk.sources.counts
    assert events.seconds is not None
    last = np.append(events.seconds, np.nan)[events.start[1:] - 1]
    return np.asarray(np.fmax(last, counts.latest_time) if counts and c.chunk.of_users else last)


def _unknown_share(chunk: Chunk) -> NDArray[np.float64]:
    """[queries]: the share of each, with late events weighing more, that the networks do not know."""
    events = chunk.events
    if chunk.known.all():
        return np.zeros(len(chunk))
    return events.total(events.shares((1.0 + events.back) ** -0.5) * ~chunk.known)


def _repeat_rate(items: Floats) -> Floats:
    return np.asarray((items[:, EVENTS] - items[:, HISTORIES] + 0.5) / (items[:, EVENTS] + 5))
