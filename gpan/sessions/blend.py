"""A network's scores, blended with counts by weights that are fitted on sessions it has not trained on.

A network is overconfident on what it has memorised, and blind to trends. The best mix differs from log to
log, so the weights are fitted and not configured.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from gpan.core.buffers import resize_on_load
from gpan.core.dataset import CPU, Queries
from gpan.core.model import Scorer
from gpan.core.regression import fit_softmax_regression
from gpan.core.scores import NO_COLUMN, Entries, Scores, pair_keys
from gpan.sessions.calibration import held_out
from gpan.sessions.data import Examples
from gpan.sessions.signals import signals_of
from gpan.sessions.statistics import ClickStatistics

PRIOR = {
    "network": 0.6,
    "trend": 0.3,
    "repeated": 1.0,
    "repeated_lately": 0.5,
    "repeated_often": 0.3,
    "near_the_last_clicks": 0.3,
    "after_the_last_clicks": 0.2,
    "near_the_session": 0.1,
    "repeated_in_a_long_session": 0.0,
    "network_on_repeats": -0.2,
    "unknown": 0.0,
}
"""The signals, and their weights before fitting."""
CANDIDATES = 100


@dataclass(frozen=True)
class NetworkScores:
    """A network's scores for the shortlist, and what it takes to score any other pair."""

    scores: Scores
    vectors: Tensor
    """[queries, dim]"""
    catalogue: Tensor
    """[items, dim]"""
    bonus: Entries | None
    """To be added to the products of some pairs outside the shortlist."""

    def of_pairs(self, row: Tensor, item: Tensor, best: Tensor) -> Tensor:
        """The scores of distinct pairs in ascending order. An unknown item gets its row's `best`."""
        dense, column = self.scores.dense, self.scores.shortlist.column(item)
        found = dense.take(column.add(row, alpha=dense.shape[1]))
        if len(outside := (column == NO_COLUMN).nonzero()[:, 0]):
            own_row, own_item, last = row[outside], item[outside], len(self.catalogue) - 1
            products = self.vectors.index_select(0, own_row) * self.catalogue.index_select(
                0, own_item.clamp(max=last)
            )
            found[outside] = torch.where(own_item > last, best[own_row], products.sum(1))
        if self.bonus:
            keys, wanted = pair_keys(row, item), pair_keys(self.bonus.row, self.bonus.item)
            at = torch.searchsorted(keys, wanted).clamp(max=len(keys) - 1)
            found.index_add_(0, at, self.bonus.value * (keys[at] == wanted))
        return found


class Blend(nn.Module):
    """A linear blend of a network's scores with trend, repeat and co-click signals."""

    weights: Tensor

    def __init__(self, items: int, repeats_unknown: bool) -> None:
        super().__init__()
        self.prior = [weight for name, weight in PRIOR.items() if repeats_unknown or name != "unknown"]
        self.register_buffer("weights", torch.tensor(self.prior))
        no_pairs = torch.zeros(items + 1).long(), torch.zeros(0).int(), torch.zeros(0, 2).half()
        self._register_statistics(ClickStatistics(torch.zeros(items), *no_pairs))
        self._others: ClickStatistics | None = None
        resize_on_load(self, "partner", "shares")

    @property
    def counts(self) -> ClickStatistics:
        return ClickStatistics(*(self.get_buffer(spec.name) for spec in fields(ClickStatistics)))

    def fit_statistics(self, train: Examples) -> None:
        self._register_statistics(
            ClickStatistics.of(train.whole(), len(self.counts.trend)).to(self.weights.device)
        )
        self._others = None

    def scorer(
        self, network: Callable[[Queries], Iterator[NetworkScores]], counts: ClickStatistics | None = None
    ) -> Scorer:
        """The network's scores, blended in place with its own counts or with these."""
        blend = _Blender(counts or self.counts, self.weights)
        return lambda queries: (found[0] for found in blend.chunks(network(queries), queries))

    def other_counts(self, train: Examples) -> ClickStatistics:
        """Those of the sessions that are not held out."""
        if self._others is None:
            self._others = ClickStatistics.of(train.whole()[~held_out(train)], len(self.counts.trend))
        return self._others

    def fit(
        self, chunks: Iterator[NetworkScores], queries: Queries, targets: Entries, train: Examples
    ) -> None:
        """Choose the weights that best pick each target out of its best candidates.

        `queries` are the examples held out of `train`, and are scored with the counts of its other sessions.
        """
        prior, others = self.weights.new_tensor(self.prior), self.other_counts(train)
        trend, blend = F.pad(others.trend, (0, 1)).to(prior), _Blender(others, prior)
        examples, done = [], 0
        for chunk, pairs, values in blend.chunks(chunks, queries):
            score, items = chunk.best(min(CANDIDATES, len(trend) - 1))
            asked = targets[done : (done := done + len(chunk))]
            found, place = (items == asked.item[:, None]).max(1)
            rows, keys = found.nonzero(), pair_keys(pairs.row, pairs.item)
            score, items = score[found], items[found]
            wanted = pair_keys(rows, items)
            at = torch.searchsorted(keys, wanted).clamp(max=len(keys) - 1)
            own = torch.from_numpy(values).to(prior).T[at] * (keys[at] == wanted)[..., None]
            rest = torch.cat([trend[items.clamp(max=len(trend) - 1), None], own], 2)
            network = (score - rest @ prior[1:]) / prior[0]
            examples.append((torch.cat([network[..., None], rest], 2), place[found], asked.value[found]))
        signals, chosen, importance = map(torch.cat, zip(*examples, strict=True))
        self.weights.copy_(fit_softmax_regression(signals, chosen, prior, importance=importance))

    def _register_statistics(self, counts: ClickStatistics) -> None:
        for spec in fields(counts):
            self.register_buffer(spec.name, getattr(counts, spec.name))


class _Blender:
    """Applies fixed weights to chunks of a network's scores."""

    def __init__(self, counts: ClickStatistics, weights: Tensor) -> None:
        self.counts, self.weights = counts.to(CPU), weights.cpu().numpy()
        self.trend = F.pad(self.counts.trend, (0, 1)).numpy() * self.weights[1]
        self._listed_trend: Tensor | None = None

    def chunks(
        self, chunks: Iterator[NetworkScores], queries: Queries
    ) -> Iterator[tuple[Scores, Entries, NDArray[Any]]]:
        """For each chunk: the blended scores, the pairs that have signals, and those [signals, pairs]."""
        weights, done, unknown = self.weights, 0, len(self.trend) - 1
        queries = queries.to(CPU)
        for network in chunks:
            chunk, dense = network.scores, network.scores.dense
            if self._listed_trend is None:
                self._listed_trend = (
                    torch.from_numpy(self.trend).to(dense).index_select(0, chunk.shortlist.items)
                )
            found = signals_of(queries[done : done + len(chunk)], self.counts)
            row, item = (torch.from_numpy(column).to(dense.device) for column in (found.query, found.item))
            best = dense.amax(1)
            own = network.of_pairs(row, item, best).cpu().numpy()
            behind = found.values[0] * (own - best.cpu().numpy()[found.query])
            values = np.vstack([found.values, behind, found.item >= unknown])[: len(weights) - 2]
            blended = (
                weights[0] * own
                + self.trend.take(found.item, mode="clip")
                + np.einsum("s,sp", weights[2:], values)
            )
            torch.add(self._listed_trend, dense, alpha=float(weights[0]), out=dense)
            done += len(chunk)
            pairs = Entries(row, item, torch.from_numpy(blended).to(dense))
            yield chunk.with_entries(pairs), pairs, values
