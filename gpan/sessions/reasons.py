"""The parts of a neural session model's scores."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

import gpan.core.reasons as why
from gpan.core.dataset import Queries
from gpan.core.embedding import unit_length
from gpan.core.lookup import find_keys
from gpan.core.reasons import Explainer, Reason
from gpan.core.scores import pair_keys
from gpan.sessions.blend import PRIOR, Blend, NetworkScores
from gpan.sessions.signals import PAIR_WINDOW, SEEN_WINDOW, signals_of

_SIGNALS = {
    why.REPEAT: ("repeated", "repeated_lately", "repeated_often", "repeated_in_a_long_session"),
    why.WITH: ("near_the_last_clicks", "near_the_session"),
    why.AFTER: ("after_the_last_clicks",),
}


def session_explainer(
    network: Callable[[Queries], Iterator[NetworkScores]], blend: Blend | None
) -> Explainer:
    """The blend is linear, so each reason is its signals times their weights."""

    def explain(queries: Queries, row: Tensor, item: Tensor) -> Mapping[str, Reason]:
        chunk, wanted = next(network(queries)), pair_keys(row, item)
        catalogue, dense = chunk.catalogue, chunk.scores.dense
        lead = why.lead(chunk.of_pairs(row, item, dense.amax(1)), dense, row)
        reasons = _counted(blend, queries, wanted, item) if blend else {why.REPEAT: Reason(0 * lead)}
        lead *= blend.weights[0] if blend else 1
        own = torch.isin(wanted, pair_keys(*queries.last(SEEN_WINDOW).entries()[:2]))
        vectors = catalogue[item.clamp(max=len(catalogue) - 1)]
        return reasons | {
            why.REPEAT: Reason((reasons[why.REPEAT].strength + lead.clamp(min=0)).where(own, -torch.inf)),
            why.BEHAVIOUR: why.alike(
                lead.where(~own, -torch.inf),
                queries.known(len(catalogue)),
                row,
                vectors,
                lambda at: unit_length(catalogue[at]),
            ),
        }

    return explain


def _counted(blend: Blend, queries: Queries, wanted: Tensor, item: Tensor) -> dict[str, Reason]:
    counts, found = blend.counts, signals_of(queries, blend.counts)
    at, has = find_keys(pair_keys(torch.from_numpy(found.query), torch.from_numpy(found.item)), wanted)
    values = F.pad(torch.from_numpy(found.values), (0, 1))[:, at] * has
    parts = dict(zip(list(PRIOR)[2:], values * blend.weights[2 : 2 + len(values), None], strict=False))
    totals = {name: torch.stack([parts[s] for s in signals]).sum(0) for name, signals in _SIGNALS.items()}
    query, source, back = queries.last(PAIR_WINDOW).known(len(counts.trend)).entries()
    links = Queries(counts.partner, counts.first[source], counts.first[source + 1])
    which, partner, later = links.entries()
    near, after = (counts.shares[links.end[which] - 1 - later].float() / (1 + back[which, None])).T
    keys = pair_keys(query[which], partner)
    return {
        why.REPEAT: Reason(totals[why.REPEAT]),
        why.WITH: why.linked(totals[why.WITH], wanted, keys, near, source[which]),
        why.AFTER: why.linked(totals[why.AFTER], wanted, keys, after, source[which]),
        why.TRENDING: Reason(
            blend.weights[1] * F.pad(counts.trend, (0, 1))[item.clamp(max=len(counts.trend))]
        ),
    }
