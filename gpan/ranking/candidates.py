"""A chunk of queries, the items worth a closer look for each, and what signals may ask of the two."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gpan.core.dataset import Queries
from gpan.core.histories import Histories
from gpan.core.ranking import top_k
from gpan.core.sorting import distinct, union
from gpan.ranking import kernels
from gpan.ranking.content import Content
from gpan.ranking.counts import EVENTS, FADING, Counts, scratch
from gpan.ranking.events import ITEM_BITS, Flags, FlatEvents, Floats, Integers
from gpan.ranking.network import Encoded, Network, best_columns
from gpan.ranking.pairs import PAIRED, pair_signals, partner_weights

FROM_NETWORK, FROM_PAIRS, FROM_HISTORY, FROM_CONTENT, FROM_TRENDS = 64, 48, 160, 16, 8
"""How many candidates each source gives a query. Only FROM_HISTORY are items that it holds."""
FROM_LIVE_TRENDS, FROM_EARLIER_ORDERS = 48, 48
LIVE_SPAN = FADING.start + 2
"""The decayed count that says what is popular now."""
OWN_FADE = 300.0
"""A decay constant, counted in the query's events."""


@dataclass(frozen=True)
class Sources:
    """What a model knows, apart from its ranker."""

    networks: Sequence[Network]
    counts: Counts | None
    content: Content | None
    known: Flags
    """[catalogue + 1]: the items that the networks know. The last entry stands for all unknown items."""
    known_count: int
    """A scale that, unlike the catalogue's size, stays as items are added."""
    shares: Floats
    """[catalogue + 1]: each item's share of the training events."""
    leaders: Integers
    """Ascending. They hold the FROM_NETWORK items with the largest `shares`."""
    is_live: bool = False
    """Whether the counts are at most minutes old."""
    baskets: Counts | None = None
    """Where queries are carts: the counts of the log's baskets, if those are not its histories."""

    @property
    def size(self) -> int:
        """The items that have numbers, and one more."""
        return max(len(self.known), len(self.counts or ()) + 1)

    def popularity(self, items: Integers) -> Floats:
        """Each one's share of the events: of the latest ones, if the counts are live."""
        if self.counts and self.is_live:
            total = float(max(self.counts.totals[LIVE_SPAN], 1e-9))
            return np.asarray(self.counts.items[items][:, LIVE_SPAN] / total)
        return self.shares.take(items, mode="clip")

    def is_listed(self, items: Integers) -> Flags:
        """Whether each can be recommended to a query that does not hold it."""
        listed = self.known.take(items, mode="clip")
        if self.content:
            listed |= items < len(self.content.features)
        if self.counts and not listed.all():
            listed[~listed] = self.counts.items[items[~listed]][:, EVENTS] > 0
        return listed

    @cached_property
    def by_popularity(self) -> Integers:
        """The listed items, most popular first."""
        return self._in_order(np.arange(self.size))

    @cached_property
    def most_popular(self) -> Integers:
        """The start of `by_popularity`, without a pass over all items."""
        leaders = self.counts.leaders if self.counts and self.is_live else self.leaders
        return self._in_order(leaders)[:FROM_NETWORK]

    @cached_property
    def trending(self) -> Integers:
        """The most popular items over a long span and over a short one."""
        if not self.counts:
            return self.most_popular[:FROM_TRENDS]
        fading = self.counts.items[self.counts.leaders][:, [FADING.start + 1, FADING.stop - 2]]
        count = FROM_LIVE_TRENDS if self.is_live else FROM_TRENDS
        likes, places = top_k(torch.from_numpy(fading.T.copy()), count)
        return np.asarray(self.counts.leaders[distinct(places[likes > 0].numpy())])

    def _in_order(self, items: Integers) -> Integers:
        items = items[self.is_listed(items)]
        return items[np.argsort(-self.popularity(items), kind="stable")]


class Chunk:
    """Queries that are ranked together, and all that does not depend on the candidate."""

    def __init__(self, sources: Sources, queries: Queries, encoded: Sequence[Encoded]) -> None:
        self.sources, self.encoded = sources, encoded
        self.of_users = isinstance(queries, Histories)
        self.events = events = FlatEvents.of(queries)
        self.earlier = None if queries.earlier is None else FlatEvents.of(queries.earlier.last(PAIRED))
        self.known = sources.known.take(events.item, mode="clip")
        """[events]: whether the networks know the event's item."""
        self._knows_all = bool(self.known.all())
        self.listed = self.known if self._knows_all else sources.is_listed(events.item)
        self.is_empty = (events.lengths if self._knows_all else events.total(self.listed)) == 0
        """[queries]: those that get the fallback."""
        self.has_empty = bool(self.is_empty.any())
        self.keys = (events.row << 32) + events.item
        self.own_keys = distinct(self.keys)
        self.best = [own.best(self.own_keys, FROM_NETWORK) for own in encoded]

    def __len__(self) -> int:
        return self.events.queries

    @cached_property
    def unknown_share(self) -> NDArray[np.float64]:
        """[queries]: the share of each, with late events weighing more, that the networks do not know."""
        return self.share_of_unknown(lambda events: (1.0 + events.back) ** -0.5)

    def share_of_unknown(self, weights_of: Callable[[FlatEvents], NDArray[Any]]) -> NDArray[np.float64]:
        """The same, by other weights."""
        if self._knows_all:
            return np.zeros(len(self))
        return self.events.total(self.events.shares(weights_of(self.events)) * ~self.known)

    @cached_property
    def profiles(self) -> Floats:
        assert self.sources.content
        return self.sources.content.profiles(self.events)

    @cached_property
    def partners(self) -> tuple[Integers, Floats]:
        """[queries, FROM_PAIRS]: the other items most strongly paired with each query's, and how strongly."""
        counts, events = self.sources.baskets or self.sources.counts, self.events
        assert counts
        weights = partner_weights(
            events.start, events.steps_back, events.liked, counts.scales(events.item)[2]
        )
        sources, rows, marks = (
            (events.start, events.item, weights),
            counts.rows(events.item),
            scratch(len(counts)),
        )
        return kernels.best_partners(sources, rows, counts.rarity.parts, FROM_PAIRS, marks)

    def candidates(self, *, with_own: bool) -> "Candidates":
        """The union of what each source proposes. It depends on no filter."""
        sources, rows = self.sources, np.arange(len(self))[:, None] << 32
        keys = [(rows + best.items)[best.logits > -np.inf] for best in self.best]
        keys.append((rows + sources.trending).ravel())
        if sources.content:
            keys += sources.content.search(self.profiles, FROM_CONTENT)
        if self.earlier:
            listed = sources.is_listed(self.earlier.item)
            count = FROM_EARLIER_ORDERS if self.of_users else FROM_CONTENT
            keys.append(_most_used(self.earlier, listed, count))
        if self.has_empty:
            keys = [own[~self.is_empty[own >> 32]] for own in keys]
            keys.append((rows + sources.most_popular)[self.is_empty].ravel())
        if sources.counts:
            partners, strengths = self.partners
            keys.append((rows + partners)[strengths > 0])
        if with_own:
            are_few = len(self.own_keys) <= FROM_HISTORY
            keys.append(self.own_keys if are_few else _most_used(self.events, slice(None), FROM_HISTORY))
        return Candidates(self, union(*keys))

    def more_candidates(self, wanted: Flags, count: int, excluded: Flags, seen: Integers) -> Integers:
        """The keys of at least `count` items for each `wanted` query, if so many are left.

        Those are the items that are not `excluded`, and not among its keys in `seen`.
        """
        sources, rows = self.sources, np.arange(len(self))[:, None] << 32
        left = sources.by_popularity[~excluded[sources.by_popularity]]
        seen_by_row = np.bincount(seen >> 32, minlength=len(self))
        keys = [self.keys, *(rows[row] + left[: count + seen_by_row[row]] for row in np.flatnonzero(wanted))]
        if len(left) > count:
            for network, own in zip(sources.networks, self.encoded, strict=True):
                barred = torch.from_numpy(excluded[network.items]).to(own.device)
                columns = best_columns(own.products.masked_fill(barred, -torch.inf), count)
                keys.append((rows + network.items[columns]).ravel())
            if sources.content:
                keys += sources.content.search(self.profiles, count, excluded)
        found = np.concatenate(keys)
        return distinct(found[wanted[found >> 32]])


class Candidates:
    """Distinct (query, item) pairs of a chunk, in ascending order. Columns are [candidates]."""

    def __init__(self, chunk: Chunk, keys: Integers) -> None:
        self.chunk, self.events, self.keys = chunk, chunk.events, keys
        self.row, self.item, self.start, *of_events = kernels.laid_out(keys, chunk.keys, len(chunk))
        self.event_places: Integers = of_events[0]
        """[events]: the `places` of the queries' own items."""
        self.latest_event: Integers = of_events[1]
        """The query's latest event on the candidate, or -1."""
        self.is_own: Flags = self.latest_event >= 0
        self.known: Flags = chunk.sources.known.take(self.item, mode="clip")
        self.sizes: Integers = self.start[1:] - self.start[:-1]

    def __len__(self) -> int:
        return len(self.keys)

    @cached_property
    def item_counts(self) -> Floats:
        """[candidates, columns]: their rows of `Counts.items`."""
        assert self.chunk.sources.counts
        return self.chunk.sources.counts.items[self.item]

    @cached_property
    def pairs(self) -> Floats:
        """Their `pair_signals`, which two groups share."""
        assert self.chunk.sources.counts
        return pair_signals(self.chunk.sources.counts, self.events, self.chunk.listed, self.start, self.item)

    def places(self, keys: Integers) -> Integers:
        """The place of each of the `keys` among the candidates, or the one past the last."""
        return kernels.places(keys, self.keys) % (len(self) + 1)

    def of_query(self, values: NDArray[Any]) -> Floats:
        """[..., queries] -> [..., candidates]"""
        return values.astype(np.float32, copy=False).repeat(self.sizes, -1)

    def own(self, weights: NDArray[Any], places: Integers | None = None) -> Floats:
        """[events] -> [candidates]: the sum over the query's events on the candidate."""
        places = self.event_places if places is None else places
        return np.bincount(places, weights, len(self) + 1)[:-1].astype(np.float32)


def _most_used(events: FlatEvents, used: Flags | slice, count: int) -> Integers:
    """The keys of each query's `count` items with the most `used` events, of which late ones weigh more."""
    keys = ((events.row << 32) + events.item)[used]
    if events.lengths.max(initial=0) <= count:
        return keys
    keys, pair = np.unique(keys, return_inverse=True)
    order = np.lexsort((-np.bincount(pair, np.exp(events.back[used] / -OWN_FADE)), keys >> 32))
    return np.asarray(keys[order[np.arange(len(keys)) - keys.searchsorted(keys & ~ITEM_BITS) < count]])
