"""The users most likely to want an item: a shortlist by the network and the counts, then the ranker."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from gpan.core.histories import Histories
from gpan.core.scores import Entries
from gpan.core.sorting import distinct
from gpan.ranking.candidates import Candidates, Chunk
from gpan.ranking.events import FlatEvents, Floats, Integers
from gpan.ranking.kernels import WALK
from gpan.ranking.network import ENCODED_QUERIES
from gpan.ranking.scoring import Ranking

MIN_SHORTLIST, SHORTLIST_PER_PLACE = 1000, 2
"""How many users each of the sources proposes."""
ALIKE = 50
"""The items that stand in for one by their content."""
ACTIVITY_SPAN, ACTIVITY_POWER = 0.25, 1.0
"""The share of the log's period over which an event fades in a user's activity, and how much that counts."""


class Audience:
    """Ranks the training users for items."""

    def __init__(self, ranking: Ranking, histories: Histories) -> None:
        self._ranking, self._histories = ranking, histories
        self._events = FlatEvents.of(histories)

    def __call__(self, items: Integers, k: int, exclude_seen: bool) -> Entries:
        """The best `k` for each of `items`, in order: that item's place, the user, and the score.

        The score is the logarithm of the item's chance to be the user's next, times the user's activity.
        """
        size = max(MIN_SHORTLIST, SHORTLIST_PER_PLACE * k)
        shortlists = [self._shortlist(item, size, exclude_seen) for item in items.tolist()]
        query = np.arange(len(items)).repeat(list(map(len, shortlists)))
        user = np.concatenate([items[:0], *shortlists])
        users, row = np.unique(user, return_inverse=True)
        keys, pair = np.unique((row << 32) + items[query], return_inverse=True)
        chances = np.empty(len(keys))
        done = 0
        for chunk in self._ranking.chunks(self._histories[torch.from_numpy(users)]) if len(users) else ():
            own = slice(*keys.searchsorted([done << 32, done + len(chunk) << 32]))
            chances[own] = self._log_chances(chunk, keys[own] - (done << 32))
            done += len(chunk)
        score = chances[pair] + self._log_activity[user]
        order = np.lexsort((-score, query))
        best = order[np.arange(len(order)) - query.searchsorted(query) < k]
        return Entries(*(torch.from_numpy(column[best]) for column in (query, user, score)))

    def _log_chances(self, chunk: Chunk, keys: Integers) -> Floats:
        """Scores compare only within one user's list, so each is set against that user's usual candidates."""
        usual = chunk.candidates(with_own=self._ranking.repeats)
        both = Candidates(chunk, distinct(np.concatenate([usual.keys, keys])))
        scores = self._ranking.scores(both)
        is_usual = usual.places(both.keys) < len(usual)
        total = np.logaddexp.reduceat(np.where(is_usual, scores, -np.inf), both.start[:-1])[keys >> 32]
        at = both.places(keys)
        return np.asarray(scores[at] - np.where(is_usual[at], total, np.logaddexp(total, scores[at])))

    def _shortlist(self, item: int, size: int, exclude_seen: bool) -> Integers:
        events, sources = self._events, self._ranking.sources
        weights = np.zeros(len(sources.known))
        if sources.content:
            values = sources.content.features.values
            likeness, alike = (values @ values[item]).float().topk(min(ALIKE, len(values)))
            weights[alike.numpy()] = likeness.softmax(0).numpy()
        if (counts := sources.counts) and item < len(counts):
            pairs = counts.pairs(np.array([item]))
            partners = pairs.partners.astype(np.int64)
            strengths = pairs.values[:, WALK] * counts.inverse_root[partners]
            weights[partners] += strengths / max(strengths.sum(), 1e-9)
        weights[item] = 1
        guesses = [events.total(weights[events.item] * events.liked), self._log_activity]
        if sources.known[item]:
            vector = sources.networks[0].embeddings.vectors(torch.tensor([item]))[0]
            guesses.append((self._vectors @ vector).numpy() + self._log_activity)
        is_open = (events.lengths > 0) & ~(exclude_seen & (events.total(events.item == item) > 0))
        users = np.flatnonzero(is_open)
        return distinct(
            np.concatenate([users[np.argsort(-guess[users], kind="stable")[:size]] for guess in guesses])
        )

    @cached_property
    def _vectors(self) -> torch.Tensor:
        """[users, dim]"""
        histories, encode = self._histories, self._ranking.sources.networks[0].embeddings.encode
        firsts = range(0, len(histories), ENCODED_QUERIES)
        return torch.cat([encode(histories[first : first + ENCODED_QUERIES])[0] for first in firsts])

    @cached_property
    def _log_activity(self) -> NDArray[np.float64]:
        """[users]: from their liked events, of which late ones weigh more."""
        events, weights = self._events, self._events.liked.astype(float)
        if events.seconds is not None:
            age = events.seconds.max() - events.seconds
            weights *= np.exp(-age / max(1, ACTIVITY_SPAN * age.max()))
        return ACTIVITY_POWER * np.log1p(events.total(weights))
