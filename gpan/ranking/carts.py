"""Baskets in a log, and the questions by which the ranker learns what completes one."""

from dataclasses import replace

import numpy as np
import torch

from gpan.core.dataset import UNKNOWN, Queries
from gpan.core.histories import Histories
from gpan.core.scores import Entries
from gpan.core.sorting import distinct
from gpan.events.moments import run_starts
from gpan.ranking.events import ITEM_BITS, Flags, FlatEvents, Floats, Integers
from gpan.ranking.replay import Past, Questions

MIN_ORDER_SHARE = 0.05
"""Moments are the baskets if this share of the events is in one with several items."""
SAMPLED_HISTORIES = 20_000
VISIT_PAUSE = 1800
"""Otherwise sessions are, and a user's history is cut at pauses of over so many seconds."""
MIN_BASKETS, QUESTIONS, MAX_ROUNDS = 100, 5000, 4
"""With fewer held-out baskets there is no head. Up to QUESTIONS, each is asked again with another half."""
POPULARITY_DISCOUNT = 0.1
CART_PRIOR = {"network.log_probability": 0.3, "popularity.share": 0.3, "earlier_sessions.count": 1.0}


def has_orders(histories: Queries) -> bool:
    """Whether enough events share their moment with another item's."""
    if histories.moment is None:
        return False
    events = FlatEvents.of(histories[:: 1 + len(histories) // SAMPLED_HISTORIES])
    sizes = np.bincount(distinct((_starts(events, True).cumsum() << 32) + events.item) >> 32)
    return bool(sizes[sizes > 1].sum() > MIN_ORDER_SHARE * sizes.sum())


def baskets_of(histories: Queries, by_moment: bool) -> Queries:
    """The moments or else the visits that have several events. Each keeps its history's `earlier`."""
    events, at = FlatEvents.of(histories), histories.positions()[1]
    first = np.flatnonzero(_starts(events, by_moment, of_users=isinstance(histories, Histories)))
    sizes = np.diff(first, append=len(at))
    first, sizes = first[sizes > 1], sizes[sizes > 1]
    start, end = torch.from_numpy(at[first]), torch.from_numpy(at[first] + sizes)
    return replace(histories[torch.from_numpy(events.row[first])], start=start, end=end)


def counted_apart(past: Past, by_moment: bool) -> Past | None:
    """The baskets, unless most histories are just one: then the model's own counts are those of baskets."""
    if not (by_moment or isinstance(past.histories, Histories)):
        return None
    baskets = baskets_of(past.histories, by_moment)
    whole = torch.isin(baskets.start, past.histories.start) & torch.isin(baskets.end, past.histories.end)
    return replace(past, histories=baskets) if whole.sum() < 0.9 * len(baskets) else None


def as_carts(keys: Integers, count: int, earlier: Queries | None, *, of_users: bool) -> Queries:
    """`count` queries from the `distinct` keys of their items. So a cart's order cannot matter."""
    carts = Queries.of(keys & ITEM_BITS, np.bincount(keys >> 32, minlength=count))
    if of_users:
        liked = torch.ones(len(keys), dtype=torch.bool)
        carts = Histories(carts.values, carts.start, carts.end, liked, torch.full((count,), UNKNOWN))
    return replace(carts, moment=torch.zeros(len(keys), dtype=torch.int32), earlier=earlier)


def halves(baskets: Queries, rng: np.random.Generator) -> Questions:
    """A random half of a basket is given, and the rest are the targets. Every other one has no `earlier`."""
    baskets = baskets[torch.from_numpy(rng.permutation(MAX_ROUNDS * len(baskets)) % len(baskets))][:QUESTIONS]
    events, earlier = FlatEvents.of(baskets), baskets.earlier
    keys = distinct(((events.row << 32) + events.item)[events.liked])
    row = keys >> 32
    sizes = np.bincount(row)[row]
    place = np.lexsort((rng.random(len(keys)), row)).argsort() - row.searchsorted(row)
    given, wanted = place < sizes // 2, place >= sizes // 2
    if earlier is not None:
        earlier = replace(earlier, end=earlier.end.where(torch.arange(len(earlier)) % 2 == 0, earlier.start))
    weight = (sizes[wanted] / 2).astype(np.float32) ** -0.5  # so that no large order decides
    return Questions(
        as_carts(keys[given], len(baskets), earlier, of_users=isinstance(baskets, Histories)),
        Entries(*map(torch.from_numpy, (row[wanted], keys[wanted] & ITEM_BITS, weight))),
    )


def popularity_discount(popularity: Floats) -> Floats:
    """[items] shares -> what is taken off each score, since best sellers go with everything."""
    return np.asarray(POPULARITY_DISCOUNT * np.log1p(popularity * np.count_nonzero(popularity)), np.float32)


def _starts(events: FlatEvents, by_moment: bool, *, of_users: bool = False) -> Flags:
    """For each event, whether it begins a basket. A user's history without times has none."""
    if by_moment and events.moment is not None:
        return np.asarray(run_starts(events.row, events.moment) | (events.moment == UNKNOWN))
    if not of_users:
        return run_starts(events.row)
    if events.seconds is None:
        return np.ones(len(events.row), bool)
    return run_starts(events.row) | ~(np.diff(events.seconds, prepend=0) <= VISIT_PAUSE)
