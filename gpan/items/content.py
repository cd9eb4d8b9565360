"""Adds an item table's features to a model's scores, by weights that are fitted on held-out events.

The network itself never sees a feature. So features that carry nothing get no weight and do no harm, and a
new item needs no training.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import gpan.items.content_scores as at
from gpan.core.dataset import FEATURE_COLUMNS, ItemFeatures, Queries
from gpan.core.embedding import unit_length
from gpan.core.model import Scorer
from gpan.core.regression import fit_softmax_regression
from gpan.core.scores import Entries, Scores
from gpan.items.clusters import CHUNK_ROWS
from gpan.items.content_scorer import ContentScorer
from gpan.items.content_scores import GAIN, ContentChunk, Standing
from gpan.items.ridge import fit_ridge

SHORTLISTED_CANDIDATES, OTHER_CANDIDATES = 96, 48
MAX_SIGNAL_VALUES = 1 << 25
"""In one fit. A table of many columns is fitted on fewer examples."""
UNSEEN_EXAMPLES = 1500
"""For the weights of a query of unseen items."""
HIDDEN_SHARE, MAX_HIDDEN = 0.1, 2000
"""The seen items that a fit treats as unseen, so that any log has examples of those."""
MIN_ARRIVALS = 0.02
"""As a share of the seen items: the fewest new ones among which their room is taken to be divided."""
PRIOR_COSINE = 4.0
"""The weight of the cosines, shared among the columns, where nothing else is known of an item or a query."""
NETWORK_COSINE = 3.0
"""In `vectors`: the weight of the network's cosine, beside the fitted weights of the columns'."""


@dataclass(frozen=True)
class HeldOut:
    """Events that a model has not learned, and what was known without them."""

    queries: Queries
    targets: Entries
    """Each event's query, its item, and how much it counts; in order of query."""
    scorer: Scorer
    is_seen: Tensor
    popularity: Tensor
    """Both are [the model's items]."""
    exclude_seen: bool
    season: float
    """Their `season_offset`."""

    def every(self, stride: int) -> Self:
        """With only some of the queries, at even steps."""
        kept = self.targets[self.targets.row % stride == 0]
        return replace(self, queries=self.queries[::stride], targets=replace(kept, row=kept.row // stride))


class ContentRanker(nn.Module):
    """The weights of a model's own score, of each column's cosine with the query, and of being new."""

    weights: Tensor
    """[2, signals]: for a query of seen items, and for one of unseen items. Any other gets a mix."""
    pool: Tensor
    """[3]: the items that were unseen in the fit, those of them that then had an event, and its season."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        super().__init__()
        self.items, self.columns = sizes["items"], sizes[FEATURE_COLUMNS]
        self.register_buffer("weights", self._prior())
        self.register_buffer("pool", torch.zeros(3))

    def scorer(
        self, model: Scorer, features: ItemFeatures, popularity: Tensor, window: int | None
    ) -> ContentScorer:
        """`model` scores the seen items, and `popularity` is their shares of the events."""
        (pool, arrivals, season), listed = self.pool.tolist(), len(features) - features.added
        is_seen, fewest = torch.arange(len(features)) < self.items, max(arrivals, MIN_ARRIVALS * self.items)
        # New items share their room: more of them get less each, but one alone does not get it all.
        share = season + math.log(max(pool, fewest) / max(len(features) - self.items, fewest))
        offset, in_room = share * ~is_seen, torch.ones_like(is_seen)
        # An item added since has had no chance yet, so it starts no lower than a seen one like it would.
        if (added := -math.log(max(1, features.added / fewest))) > share + GAIN * self.weights[0, at.ROOM]:
            offset[listed:], in_room[listed:] = added, False
        standing = Standing(is_seen, self._padded(popularity, features), in_room, offset)
        return ContentScorer(model, features, standing, self.weights, window)

    def fit(self, features: ItemFeatures, held_out: HeldOut, window: int | None) -> None:
        """Choose the weights that best pick each held-out event out of its best candidates."""
        if not len(held_out.targets.row):
            return
        is_seen, popularity = (self._padded(c, features) for c in (held_out.is_seen, held_out.popularity))
        chance = torch.from_numpy(np.random.default_rng(0).random(len(features)))
        hidden = is_seen & (chance < min(HIDDEN_SHARE, MAX_HIDDEN / self.items))
        standing = Standing(is_seen, popularity * ~hidden, ~hidden, 0 * popularity, hidden | ~is_seen)
        prior = self._prior().to(self.weights)
        most = MAX_SIGNAL_VALUES // (SHORTLISTED_CANDIDATES + OTHER_CANDIDATES) // prior.shape[1]
        held_out = held_out.every(math.ceil(len(held_out.targets.row) / most))
        search, strides = prior.clone(), (1, math.ceil(len(held_out.targets.row) / UNSEEN_EXAMPLES))
        search[:, at.COSINES :] = prior[1, at.COSINES :]
        parts: list[list[tuple[Tensor, ...]]] = [[], []]
        scorer = ContentScorer(held_out.scorer, features, standing, prior, window)
        for number, (rows, chunk) in enumerate(scorer.chunks(held_out.queries)):
            own = held_out.targets[(held_out.targets.row >= rows.start) & (held_out.targets.row < rows.stop)]
            seen = held_out.queries[rows].entries()[:2] if held_out.exclude_seen else None
            for kind in (kind for kind, stride in enumerate(strides) if number % stride == 0):
                chunk.weights = search[kind].expand_as(chunk.weights)
                parts[kind].append(_examples(chunk, replace(own, row=own.row - rows.start), seen))
        for kind, examples in enumerate(parts):
            signals, chosen, valid, importance, unseen_share = map(torch.cat, zip(*examples, strict=True))
            if kind:  # any query can stand for one of unseen items, if the model's scores are taken away
                signals[..., at.MODEL] = signals[..., at.OWN_MODEL] = 0
            used = unseen_share < (math.inf if kind else 0.5)
            self.weights[kind] = fit_softmax_regression(
                signals[used], chosen[used], prior[kind], importance=importance[used], valid=valid[used]
            )
        self.pool.copy_(torch.tensor([(~is_seen).sum(), (~is_seen[: self.items]).sum(), held_out.season]))

    def vectors(self, learned: Tensor, features: ItemFeatures) -> Tensor:
        """[seen items, dim] -> [items, dim + width], whose cosines weigh the network and the columns.

        An unseen item's `learned` vector is a ridge regression from its features.
        """
        predicted = fit_ridge(features.values, learned := unit_length(learned.cpu()))
        trust = GAIN * self.weights[0, at.COSINES :].cpu().view(2, 2, -1)[0].sum(0)
        scales = (trust.clamp(min=0) / NETWORK_COSINE).sqrt().repeat_interleave(torch.tensor(features.widths))
        vectors = torch.empty(len(features), learned.shape[1] + len(scales))
        for first in range(0, len(features), CHUNK_ROWS):
            rows = slice(first, first + CHUNK_ROWS)
            values, own = features.values[rows].float(), learned[rows]
            network = torch.cat([own, unit_length(predicted(values[len(own) :]))])
            vectors[rows] = unit_length(torch.cat([network, values * scales], 1))
        return vectors

    def _prior(self) -> Tensor:
        prior = torch.zeros(2, at.COSINES + 4 * self.columns)
        prior[:, at.COSINES :] = PRIOR_COSINE / GAIN / 2 / self.columns
        prior[0, at.COSINES : at.COSINES + 2 * self.columns] = 0
        prior[0, at.MODEL], prior[0, at.UNSCORED] = 1.0, -(math.log(self.items) + 1) / GAIN
        prior[1, at.POPULARITY], prior[1, at.OWN], prior[1, at.OWN_RECENCY] = 0.5, 1.5, 0.25
        return prior

    def _padded(self, of_seen: Tensor, features: ItemFeatures) -> Tensor:
        return F.pad(of_seen.cpu(), (0, len(features) - self.items))


def _examples(
    chunk: ContentChunk, targets: Entries, seen: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, ...]:
    """For the targets that are among their query's candidates, what `fit_softmax_regression` takes.

    Items off the model's shortlist have places of their own, so that neither kind can crowd the other out.
    """
    scores = chunk.scores()
    head = scores.dense[:, : chunk.layout.head]
    own_list, whole_list = (replace(s, rest=s.rest[:0]) for s in (chunk.base.shortlist, scores.shortlist))
    first = Scores(head, own_list).best(SHORTLISTED_CANDIDATES, seen)
    head.fill_(-torch.inf)
    second = replace(scores, shortlist=whole_list).best(OTHER_CANDIDATES, seen)
    values, items = (torch.cat(pair, 1)[targets.row] for pair in zip(first, second, strict=True))
    spare = (0, SHORTLISTED_CANDIDATES + OTHER_CANDIDATES - items.shape[1])
    valid, items = F.pad(values > -torch.inf, spare), F.pad(items, spare)
    found, chosen = ((items == targets.item[:, None]) & valid).max(1)
    found &= chunk.profiles.length[targets.row] > 0
    row, items = targets.row[found], items[found]
    signals = chunk.signals(row.repeat_interleave(items.shape[1]), items.flatten())[0]
    of_examples = chosen[found], valid[found], targets.value[found], chunk.profiles.unseen_share[row]
    return signals.unflatten(0, items.shape), *of_examples
