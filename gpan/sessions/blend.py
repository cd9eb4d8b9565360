"""A network's scores, blended with counts by weights that are fitted on sessions it has not trained on.

A network is overconfident on what it has memorised, and blind to trends. The best mix differs from log to
log, so the weights are fitted and not configured.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpan.core.dataset import Queries
from gpan.core.model import Scorer
from gpan.core.scores import NO_COLUMN, Entries, Scores, pair_keys, pairs_of
from gpan.sessions.calibration import held_out
from gpan.sessions.data import Examples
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
PRIOR_STRENGTH = 10.0
SEEN_WINDOW, PAIR_WINDOW = 200, 30
"""The last clicks that count as repeats, and those whose partners count."""
SHARE_UNIT = 1 / 300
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

    def of_pairs(self, keys: Tensor, best: Tensor) -> Tensor:
        """The scores at ascending `pair_keys`. An unknown item gets its row's `best`."""
        (row, item), dense = pairs_of(keys), self.scores.dense
        column = self.scores.shortlist.column(item)
        found = dense.view(-1).index_select(0, row * dense.shape[1] + column.clamp(min=0))
        if len(outside := (column == NO_COLUMN).nonzero()[:, 0]):
            row, item, last = row[outside], item[outside], len(self.catalogue) - 1
            products = self.vectors.index_select(0, row) * self.catalogue.index_select(
                0, item.clamp(max=last)
            )
            found[outside] = torch.where(item > last, best[row], products.sum(1))
        if self.bonus:
            wanted = pair_keys(self.bonus.row, self.bonus.item)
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
        self.register_load_state_dict_pre_hook(_resize_pair_buffers)  # type: ignore[no-untyped-call]

    @property
    def counts(self) -> ClickStatistics:
        return ClickStatistics(*(self.get_buffer(spec.name) for spec in fields(ClickStatistics)))

    def fit_statistics(self, train: Examples) -> None:
        self._register_statistics(
            ClickStatistics.of(train.whole(), len(self.counts.trend)).to(self.weights.device)
        )
        self._others = None

    def scorer(self, network: Callable[[Queries], Iterator[NetworkScores]]) -> Scorer:
        """The network's scores, blended in place."""
        counts = self.counts
        return lambda queries: (
            found[0] for found in _blended(network(queries), queries, counts, self.weights)
        )

    def fit(
        self, chunks: Iterator[NetworkScores], queries: Queries, targets: Tensor, train: Examples
    ) -> None:
        """Choose the weights that best pick each target out of its best candidates.

        `queries` are the examples held out of `train`, and are scored with the counts of its other sessions.
        """
        if self._others is None:
            others = train.whole()[~held_out(train)]
            self._others = ClickStatistics.of(others, len(self.counts.trend)).to(self.weights.device)
        prior, trend = self.weights.new_tensor(self.prior), F.pad(self._others.trend, (0, 1))
        signals, chosen, done = [], [], 0
        for chunk, keys, values in _blended(chunks, queries, self._others, prior):
            score, items = chunk.best(min(CANDIDATES, len(trend) - 1))
            wanted = pair_keys(torch.arange(len(chunk), device=items.device)[:, None], items)
            at = torch.searchsorted(keys, wanted).clamp(max=len(keys) - 1)
            own = values[at] * (keys[at] == wanted)[..., None]
            rest = torch.cat([trend[items.clamp(max=len(trend) - 1), None], own], 2)
            network = (score - rest @ prior[1:]) / prior[0]
            found, place = (items == targets[done : done + len(chunk), None]).max(1)
            signals.append(torch.cat([network[..., None], rest], 2)[found])
            chosen.append(place[found])
            done += len(chunk)
        self.weights.copy_(fit_softmax_regression(torch.cat(signals), torch.cat(chosen), prior))

    def _register_statistics(self, counts: ClickStatistics) -> None:
        for spec in fields(counts):
            self.register_buffer(spec.name, getattr(counts, spec.name))


def fit_softmax_regression(signals: Tensor, chosen: Tensor, prior: Tensor) -> Tensor:
    """[examples, candidates, n], [examples] -> the n weights of a softmax regression, by Newton's method."""
    signals = (signals - signals[torch.arange(len(chosen)), chosen][:, None]).double()
    weights = prior = prior.double()

    def loss(weights: Tensor) -> Tensor:
        return (signals @ weights).logsumexp(1).sum() + PRIOR_STRENGTH / 2 * (weights - prior).square().sum()

    for _ in range(30):
        weighted = signals * (signals @ weights).softmax(1)[..., None]
        means = weighted.sum(1)
        gradient = means.sum(0) + PRIOR_STRENGTH * (weights - prior)
        hessian = weighted.flatten(0, 1).T @ signals.flatten(0, 1) - means.T @ means
        step = torch.linalg.solve(hessian + PRIOR_STRENGTH * torch.eye(len(prior)).to(hessian), gradient)
        if step.abs().max() < 1e-4:
            break
        before = loss(weights)
        while loss(weights - step) > before:
            step /= 2
        weights = weights - step
    return weights


def _blended(
    chunks: Iterator[NetworkScores], queries: Queries, counts: ClickStatistics, weights: Tensor
) -> Iterator[tuple[Scores, Tensor, Tensor]]:
    """For each chunk: the blended scores, the ascending `pair_keys` that have signals, and those signals."""
    items, done, lengths = len(counts.trend), 0, queries.lengths.clamp(1, SEEN_WINDOW).log()
    trend, listed_trend = F.pad(counts.trend, (0, 1)) * weights[1], None
    for network in chunks:
        chunk = network.scores
        if listed_trend is None:
            listed_trend = trend.index_select(0, chunk.shortlist.items)
        keys, values = _signals(queries[done : done + len(chunk)], counts)
        (row, item), repeated, best = pairs_of(keys), values[:, 0], chunk.dense.amax(1)
        own = network.of_pairs(keys, best)
        more = [repeated * lengths[done + row], repeated * (own - best[row]), item >= items]
        values = torch.column_stack([values, *more])[:, : len(weights) - 2].to(own.dtype)
        blended = weights[0] * own + trend.index_select(0, item.clamp(max=items)) + values @ weights[2:]
        torch.add(listed_trend, chunk.dense, alpha=weights[0].item(), out=chunk.dense)
        done += len(chunk)
        yield chunk.with_entries(Entries(row, item, blended)), keys, values


def _signals(queries: Queries, counts: ClickStatistics) -> tuple[Tensor, Tensor]:
    """The ascending `pair_keys` of the queries' own and co-clicked items, and [pairs, 6] signals."""
    items = len(counts.trend)
    query, item, back = queries.last(SEEN_WINDOW).entries()
    recency, paired = 1 / (1 + back), (back < PAIR_WINDOW) & (item < items)
    click_weights = torch.stack([recency, torch.ones_like(recency)], 1) * paired[:, None]
    click_weights /= (
        click_weights.new_zeros(len(queries), 2).index_add_(0, query, click_weights)[query].clamp(min=1e-9)
    )

    source = item.clamp(max=items - 1)
    start = counts.first[source]
    lengths = (counts.first[source + 1] - start) * paired
    click = torch.repeat_interleave(lengths)
    first_pair = (start + lengths - lengths.cumsum(0)).index_select(0, click)
    pair = torch.arange(len(click), device=click.device) + first_pair
    partners = pair_keys(query.index_select(0, click), counts.partner.index_select(0, pair))
    keys, place = torch.cat([pair_keys(query, item), partners]).unique(return_inverse=True)

    def total(values: Tensor, entries: slice) -> Tensor:
        return values.new_zeros(len(keys)).index_add_(0, place[entries], values)

    own, others = slice(len(item)), slice(len(item), None)
    near, after = counts.shares.index_select(0, pair).to(click_weights.dtype).T / SHARE_UNIT
    late, even = click_weights.index_select(0, click).T
    times, recency_sum = total(torch.ones_like(recency), own), total(recency, own)
    shares = [total(share, others) * (times == 0) for share in (near * late, after * late, near * even)]
    signals = [
        (times > 0).to(times.dtype),
        *torch.stack([3 * recency_sum, F.relu(times - 1), *shares]).log1p(),
    ]
    return keys, torch.stack(signals, 1)


def _resize_pair_buffers(blend: Blend, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    """Resize the pair buffers before loading, since their size depends on the training data."""
    for name in ("partner", "shares"):
        if prefix + name in state:
            blend.register_buffer(name, blend.get_buffer(name).new_empty(state[prefix + name].shape))
