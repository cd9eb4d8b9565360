"""A network's scores, blended with counts by weights that are fitted on sessions it has not trained on.

A network is too sure of what it has memorised, and knows nothing of what is in fashion. How much to trust
it differs from log to log, so the weights are no setting.
"""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpan.core.dataset import Queries
from gpan.core.ranking import top_k
from gpan.sessions.data import Examples
from gpan.sessions.pairs import Counts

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
}
"""The signals, and their weights before any evidence."""
PRIOR_STRENGTH = 10.0
SEEN_WINDOW, PAIR_WINDOW = 200, 30
"""The last clicks that count as repeats, and those whose partners count."""
SHARE_UNIT = 1 / 300
HELD_OUT, HELD_OUT_SHARE = 5000, 0.1
EVERY = 3
CANDIDATES = 100


def held_out(train: Examples) -> Tensor:
    """For each session, whether it is kept from the gradient for `Blend.fit`.

    The latest sessions are the most like those to come. But only they show the newest items, so the network
    must have most of them.
    """
    sizes: Tensor = train.session.unique_consecutive(return_counts=True)[1]
    from_here = sizes.flip(0).cumsum(0).flip(0)
    latest = from_here <= EVERY * min(HELD_OUT, HELD_OUT_SHARE * len(train))
    return latest & (torch.arange(len(sizes), 0, -1, device=sizes.device) % EVERY == 0)


def lessons(train: Examples) -> Tensor:
    """For each example, whether the gradient may see it."""
    session: Tensor = train.session.unique_consecutive(return_inverse=True)[1]
    return ~held_out(train)[session]


def exam(train: Examples) -> tuple[Queries, Tensor]:
    """The held-out prefixes and targets. A target that no other session has would be unknown in real use."""
    taught = train.whole()[~held_out(train)].entries()[1]
    known = taught.bincount(minlength=int(train.targets.max()) + 1) > 0
    fair = ~lessons(train) & known[train.targets]
    return train.prefixes[fair], train.targets[fair]


class Blend(nn.Module):
    weights: Tensor

    def __init__(self, items: int) -> None:
        super().__init__()
        self.register_buffer("weights", torch.tensor([*PRIOR.values()]))
        nothing = torch.zeros(items + 1).long(), torch.zeros(0).int(), torch.zeros(0, 2).half()
        self._keep(Counts(torch.zeros(items), *nothing))
        self.register_load_state_dict_pre_hook(_make_room)  # type: ignore[no-untyped-call]

    @property
    def counts(self) -> Counts:
        return Counts(*(self.get_buffer(spec.name) for spec in fields(Counts)))

    def observe(self, train: Examples) -> None:
        sessions, items = train.whole(), len(self.counts.trend)
        self._keep(Counts.of(sessions, items).to(self.weights.device))
        self._others = Counts.of(sessions[~held_out(train)], items).to(self.weights.device)

    def scores(self, pieces: Iterator[Tensor], queries: Queries) -> Iterator[Tensor]:
        """The network's `pieces`, blended in place."""
        return (piece for piece, *_ in _blended(pieces, queries, self.counts, self.weights))

    def fit(self, pieces: Iterator[Tensor], queries: Queries, targets: Tensor) -> None:
        """Choose the weights that best pick each target out of its best candidates.

        `queries` are the held-out examples, and are scored with the counts of the other sessions.
        """
        prior, signals, chosen, done = self.weights.new_tensor([*PRIOR.values()]), [], [], 0
        for piece, places, values in _blended(pieces, queries, self._others, prior):
            score, items = top_k(piece, CANDIDATES)
            wanted = items + torch.arange(len(piece), device=piece.device)[:, None] * piece.shape[1]
            places, order = places.sort()
            at = torch.searchsorted(places, wanted).clamp(max=len(places) - 1)
            rest = torch.cat(
                [self._others.trend[items, None], values[order[at]] * (places[at] == wanted)[..., None]], 2
            )
            network = (score - rest @ prior[1:]) / prior[0]
            found, place = (items == targets[done : done + len(piece), None]).max(1)
            signals.append(torch.cat([network[..., None], rest], 2)[found])
            chosen.append(place[found])
            done += len(piece)
        self.weights.copy_(likeliest(torch.cat(signals), torch.cat(chosen), prior))

    def _keep(self, counts: Counts) -> None:
        for spec in fields(counts):
            self.register_buffer(spec.name, getattr(counts, spec.name))


def likeliest(signals: Tensor, chosen: Tensor, prior: Tensor) -> Tensor:
    """[examples, candidates, n], [examples] -> the n weights of a softmax regression, by Newton's method."""
    signals = (signals - signals[torch.arange(len(chosen)), chosen][:, None]).double()
    weights = prior = prior.double()

    def loss(weights: Tensor) -> Tensor:
        return (signals @ weights).logsumexp(1).sum() + PRIOR_STRENGTH / 2 * (weights - prior).square().sum()

    for _ in range(30):
        weighted = signals * (signals @ weights).softmax(1)[..., None]
        means = weighted.sum(1)
        slope = means.sum(0) + PRIOR_STRENGTH * (weights - prior)
        curve = weighted.flatten(0, 1).T @ signals.flatten(0, 1) - means.T @ means
        step = torch.linalg.solve(curve + PRIOR_STRENGTH * torch.eye(len(prior)).to(curve), slope)
        if step.abs().max() < 1e-4:
            break
        before = loss(weights)
        while loss(weights - step) > before:
            step /= 2
        weights = weights - step
    return weights


def _blended(
    pieces: Iterator[Tensor], queries: Queries, counts: Counts, weights: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each blended piece, the flat places in it that the session says something of, and its signals there."""
    trend, done, scratch = counts.trend * weights[1], 0, torch.empty(0)
    lengths = queries.lengths.clamp(1, SEEN_WINDOW).log()
    for piece in pieces:
        if len(scratch) < piece.numel():
            scratch = torch.empty(piece.numel(), dtype=torch.int32, device=piece.device)
        places, values = _signals(queries[done : done + len(piece)], counts, scratch)
        row, repeated = places // piece.shape[1], values[:, 0]
        behind = piece.view(-1)[places] - piece.amax(1)[row]
        values = torch.column_stack([values, repeated * lengths[done + row], repeated * behind])
        torch.add(trend, piece, alpha=weights[0].item(), out=piece)
        piece.view(-1).index_add_(0, places, values.to(piece.dtype) @ weights[2:])
        done += len(piece)
        yield piece, places, values


def _signals(queries: Queries, counts: Counts, scratch: Tensor) -> tuple[Tensor, Tensor]:
    items = len(counts.trend)
    query, item, back = queries.last(SEEN_WINDOW).entries()
    recency = 1 / (1 + back)
    says = torch.stack([recency, torch.ones_like(recency)], 1) * (back < PAIR_WINDOW)[:, None]
    says /= says.new_zeros(len(queries), 2).index_add_(0, query, says)[query]

    start = counts.first[item]
    lengths = (counts.first[item + 1] - start) * (back < PAIR_WINDOW)
    click = torch.repeat_interleave(lengths)
    pair = torch.arange(len(click), device=click.device) + (start + lengths - lengths.cumsum(0)).index_select(
        0, click
    )
    partners = (query * items).index_select(0, click) + counts.partner.index_select(0, pair)
    places = torch.cat([query * items + item, partners])

    # Of the entries that write their number to one place, one stays: they all add up under that one.
    numbers = torch.arange(len(places), dtype=scratch.dtype, device=places.device)
    owner = scratch.scatter_(0, places, numbers).index_select(0, places).long()
    stays = (owner == numbers).nonzero()[:, 0]

    def total(values: Tensor, entries: slice) -> Tensor:
        return values.new_zeros(len(places)).index_add_(0, owner[entries], values).index_select(0, stays)

    own, others = slice(len(item)), slice(len(item), None)
    near, after = counts.shares.index_select(0, pair).to(says.dtype).T / SHARE_UNIT
    late, even = says.index_select(0, click).T
    times, lately = total(torch.ones_like(recency), own), total(recency, own)
    paired = [total(share, others) * (times == 0) for share in (near * late, after * late, near * even)]
    signals = [(times > 0).to(times.dtype), *torch.stack([3 * lately, F.relu(times - 1), *paired]).log1p()]
    return places.index_select(0, stays), torch.stack(signals, 1)


def _make_room(blend: Blend, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    """Only the stored model knows how many pairs it has."""
    for name in ("partner", "shares"):
        if prefix + name in state:
            blend.register_buffer(name, blend.get_buffer(name).new_empty(state[prefix + name].shape))
