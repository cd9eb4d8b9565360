"""A model's scores, combined linearly with the similarity of each item's features to the query's.

An item that the model scores keeps that score as one signal. Any other, which is unseen or off the model's
shortlist, is scored by its features alone.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from gpan.core.dataset import CPU, ItemFeatures, Queries
from gpan.core.item_matrix import ItemMatrix
from gpan.core.lookup import find_keys
from gpan.core.scores import NO_COLUMN, Entries, Scores, Shortlist, pair_keys, pairs_of
from gpan.items.clusters import MAX_EXACT, ClusterIndex
from gpan.items.profiles import Profiles

MODEL, POPULARITY, OWN, OWN_RECENCY, OWN_MODEL = range(5)
UNSCORED, UNSCORED_LENGTH, UNSCORED_POPULARITY, ROOM, COSINES = range(5, 10)
"""The places of the signals. From COSINES on they are [scored or not, mean or last item, columns]."""
GAIN = 4.0
"""Multiplies the signals whose weights are large, so that one strength of the prior suits all."""
RETRIEVED = 64
"""Items that each query takes from the index."""
ABSENT = -1e4


@dataclass(frozen=True)
class Standing:
    """What is known of each item of the catalogue beside its features. All are [items], on the CPU."""

    is_seen: Tensor
    popularity: Tensor
    """Its share of the events."""
    in_room: Tensor
    """Whether, if the model does not score it, it shares the room that was fitted for new items."""
    offset: Tensor
    """Added to its score if the model does not score it."""
    hidden: Tensor | None = None
    """In calibration: the items of the model's that are treated as if it had never had them."""


class ContentLayout:
    """The catalogue, arranged for scoring: the model's shortlist, more columns, and an index of the rest."""

    def __init__(self, features: ItemFeatures, standing: Standing, shortlist: Shortlist) -> None:
        device, head, count = shortlist.items.device, shortlist.items.cpu(), len(features)
        is_other = torch.ones(count, dtype=torch.bool).index_fill_(0, head, False)
        others = (is_other if standing.hidden is None else is_other | standing.hidden).nonzero()[:, 0]
        if standing.hidden is not None:  # so that ties do not favour them, and with them the targets
            others = others[torch.randperm(len(others), generator=torch.Generator().manual_seed(0))]
        is_exact = torch.full(others.shape, len(others) <= MAX_EXACT)
        is_exact |= (others >= count - features.added) & (features.added <= MAX_EXACT)
        items, rest = torch.cat([head, others[is_exact]]), others[~is_exact]
        self.index = ClusterIndex(features, rest) if len(rest) else None
        rest = rest[standing.popularity[rest].argsort(descending=True, stable=True)]
        columns = torch.full((count + 1,), NO_COLUMN).index_copy_(0, head, torch.arange(len(head)))
        columns[items[len(head) :]] = torch.arange(len(head), len(items))
        self.shortlist = Shortlist(*(t.to(device) for t in (items, rest, standing.popularity[rest], columns)))

        popularity = (standing.popularity * int(standing.is_seen.sum()) + 0.1).log()
        of_items = [popularity, torch.ones(count), standing.in_room.float(), standing.offset]
        self.of_items = F.pad(torch.stack(of_items, 1), (0, 0, 0, 1)).to(device)
        """[items + 1, 4]. The last row stands for all unknown items."""
        self.scored, self.unscored = (
            ItemMatrix(torch.cat([features.values[own].to(device), self.of_items[own.to(device)]], 1))
            for own in (head, items[len(head) :])
        )
        self.mean_features = features.values[head[:MAX_EXACT]].float().mean(0).to(device)
        self.features, self.head, self.is_seen = features, len(head), standing.is_seen
        self.has_score = F.pad(standing.is_seen, (0, 1)).to(device)
        self.hidden = None if standing.hidden is None else F.pad(standing.hidden, (0, 1)).to(device)
        widths = torch.tensor(features.widths)
        self.blocks = torch.eye(len(widths)).repeat_interleave(widths, 0).to(device)
        """[width, columns]: 1 where a feature belongs to a column of the table."""


class ContentChunk:
    """A chunk of queries with the model's scores for them, which it overwrites."""

    def __init__(
        self, layout: ContentLayout, queries: Queries, base: Scores, weights: Tensor, out: Tensor
    ) -> None:
        """`weights` is [2, signals]: for a query of seen items, and for one of unseen items.

        `out` is [queries, the layout's columns], and takes the scores.
        """
        self.layout, self.base, self._out, dense = layout, base, out, base.dense
        self.profiles = Profiles.of(queries.to(CPU), layout.features, layout.is_seen).to(dense.device)
        row, item = pairs_of(self.profiles.own)
        self._own_scores = self._base_scores(row, item)
        column = base.shortlist.column(item)
        dense[row[column != NO_COLUMN], column[column != NO_COLUMN]] = ABSENT
        if layout.hidden is not None:
            dense.masked_fill_(layout.hidden[base.shortlist.items], ABSENT)
        self.weights = torch.lerp(weights[:1], weights[1:], self.profiles.unseen_share[:, None])
        best, scratch = dense.amax(1), out[:, : layout.head]
        self.total = best + torch.sub(dense, best[:, None], out=scratch).clamp_(min=-30).exp_().sum(1).log()
        """Of the items that are new to the query. Less this, a score is a logarithm of a probability."""
        self.total = self.total.where(self.total > ABSENT / 2, 0.0)
        if (is_empty := self.profiles.length == 0).any():  # the model's fallback stands, above all others
            fallback = weights.new_zeros(weights.shape[1])
            fallback[MODEL], fallback[UNSCORED] = 1.0, -10.0
            self.weights = self.weights.where(~is_empty[:, None], fallback)
            self.total = self.total.where(~is_empty, 0.0)

    def content_vectors(self) -> Tensor:
        """[queries, 2, width]: what multiplies the features of a scored item, and of an unscored one."""
        of_features = self.weights[:, COSINES:].unflatten(1, (2, 2, -1)) @ self.layout.blocks.T
        return torch.sum(self.profiles.vectors[:, None] * of_features, 2).mul_(GAIN)

    def scores(self) -> Scores:
        """The combined scores, by the chunk's [queries, signals] `weights`."""
        layout, weights, head, out = self.layout, self.weights.T, self.layout.head, self._out
        scored, unscored = self.content_vectors().unbind(1)
        zero, length = torch.zeros_like(self.total), self.profiles.length.clamp(min=1).log()
        terms = [weights[POPULARITY], -weights[MODEL] * self.total, zero, zero]
        layout.scored.multiply(torch.cat([scored, torch.stack(terms, 1)], 1), out[:, :head])
        out[:, :head].addcmul_(self.base.dense, weights[MODEL, :, None])
        if layout.hidden is not None:
            out[:, :head].masked_fill_(layout.hidden[self.base.shortlist.items], -torch.inf)
        if out.shape[1] > head:
            constant = GAIN * weights[UNSCORED] + weights[UNSCORED_LENGTH] * length
            terms = [weights[UNSCORED_POPULARITY], constant, GAIN * weights[ROOM], zero + 1]
            layout.unscored.multiply(torch.cat([unscored, torch.stack(terms, 1)], 1), out[:, head:])
        keys = [self.profiles.own]
        if extra := self.base.extra:
            keys.append(pair_keys(extra.row, extra.item))
        if layout.index:
            keys.append(pair_keys(*layout.index.search(unscored.cpu(), RETRIEVED)).to(out.device))
        row, item = pairs_of(torch.cat(keys).unique())
        signals, offsets = self.signals(row, item)
        values = (signals * self.weights[row]).sum(1) + offsets
        return Scores(out, layout.shortlist).with_entries(Entries(row, item, values))

    def signals(self, row: Tensor, item: Tensor) -> tuple[Tensor, Tensor]:
        """[pairs, signals] and [pairs]: a pair's score is the product with its weights, plus the offset."""
        layout, profiles = self.layout, self.profiles
        at, own = find_keys(profiles.own, pair_keys(row, item))
        base, item = self._base_scores(row, item), item.clamp(max=len(layout.features))
        if layout.hidden is not None:
            base = base.where(~layout.hidden[item], torch.nan)
        base = torch.where(own, F.pad(self._own_scores, (0, 1))[at], base)
        unscored, model = base.isnan() & ~own, (base - self.total[row]).nan_to_num_(0.0)
        popularity, _, in_room, offset = layout.of_items[item].unbind(1)
        signals = base.new_zeros(len(row), self.weights.shape[1])
        columns = [
            model,
            popularity * ~unscored,
            GAIN * own,
            GAIN * own * F.pad(profiles.recency, (0, 1))[at],
        ]
        columns += [model * own, GAIN * unscored, profiles.length.clamp(min=1).log()[row] * unscored]
        signals[:, :COSINES] = torch.stack([*columns, popularity * unscored, GAIN * in_room * unscored], 1)
        # An item's likeness to itself says nothing of its features.
        if len(alike := (~own & (item < len(layout.features))).nonzero()[:, 0]):
            values = layout.features.values.index_select(0, item[alike].cpu()).to(base)
            cosines = profiles.vectors.index_select(0, row[alike]).mul_(values[:, None]) @ layout.blocks
            signals[:, COSINES:].unflatten(1, (2, -1))[alike, unscored[alike].long()] = (
                GAIN * cosines.flatten(1)
            )
        return signals, offset * unscored

    def _base_scores(self, row: Tensor, item: Tensor) -> Tensor:
        """The model's scores for some pairs, or NaN where it has none."""
        base, has_score = self.base, self.layout.has_score
        column = base.shortlist.column(item)
        listed = (column != NO_COLUMN) & has_score[item.clamp(max=len(has_score) - 1)]
        scores = base.dense[row, column].where(listed, torch.nan)
        if not base.extra:
            return scores
        keys, order = pair_keys(base.extra.row, base.extra.item).sort()
        at, found = find_keys(keys, pair_keys(row, item))
        return torch.where(found, F.pad(base.extra.value[order], (0, 1))[at], scores)
