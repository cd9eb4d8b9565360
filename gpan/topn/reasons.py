"""The parts of a neural top-N model's scores."""

from collections.abc import Mapping

import torch
from torch import Tensor

import gpan.core.reasons as why
from gpan.core.dataset import Queries
from gpan.core.histories import Histories
from gpan.core.reasons import Explainer, Reason
from gpan.core.scores import pair_keys
from gpan.topn.neighbours import MAX_HISTORY, Neighbours
from gpan.topn.reranker import Reranker
from gpan.topn.signals import RETRIEVAL, Embeddings, Retriever

_COUNTED = {
    why.REPEAT: ("own_slowly_fading", "own_count", "own_fast_fading"),
    why.WITH: ("walk", "recent_walk", "cosine", "near", "recently_near"),
    why.AFTER: ("after_the_last",),
}
"""Signals that are 0 for most items."""
_RELATIVE = {
    why.BEHAVIOUR: ("network", "like_the_history", "like_the_last", "two_step_walk"),
    why.POPULAR: ("item_bias", "likes", "liked_share"),
    why.TRENDING: ("trend",),
}
"""Signals that every item has. They are compared with their mean over the user's candidates."""


def list_explainer(network: Embeddings, reranking: tuple[Retriever, Reranker] | None) -> Explainer:
    """A reason's strength is what the score would lose without its signals."""

    def explain(queries: Queries, row: Tensor, item: Tensor) -> Mapping[str, Reason]:
        assert isinstance(queries, Histories)
        histories = queries.known(len(network.items))
        if reranking:
            reasons = _reranked(*reranking, histories, row, item)
        else:
            logits, bias = network.logits(histories), network.bias
            popular = why.lead(bias[item], bias[None], 0 * row)
            lead = why.lead(logits[row, item], logits, row) - popular
            reasons = {why.REPEAT: Reason(lead), why.POPULAR: Reason(popular), why.BEHAVIOUR: Reason(lead)}
        own = torch.isin(pair_keys(row, item), pair_keys(*histories.entries()[:2]))
        lead = reasons[why.BEHAVIOUR].strength
        return reasons | {
            why.REPEAT: Reason((reasons[why.REPEAT].strength + lead.clamp(min=0)).where(own, -torch.inf)),
            why.BEHAVIOUR: why.alike(
                lead.where(~own, -torch.inf), histories, row, network.items[item], network.items.__getitem__
            ),
        }

    return explain


def _reranked(
    retrieve: Retriever, reranker: Reranker, histories: Histories, row: Tensor, item: Tensor
) -> dict[str, Reason]:
    place = torch.arange(len(row)) - torch.searchsorted(row, row)
    asked = item.new_zeros(len(histories), int(place.max()) + 1).index_put_((row, place), item)
    found = retrieve(histories, asked)
    count = found.valid.shape[1]
    signals, valid = found.signals[row, count + place], found.valid[..., None]
    usual = ((found.signals[:, :count] * valid).sum(1) / valid.sum(1).clamp(min=1))[row]
    is_candidate = ((found.items[row, :count] == item[:, None]) & found.valid[row]).any(1)

    def score(signals: Tensor) -> Tensor:
        return signals @ torch.tensor([*RETRIEVAL.values()]) + reranker.correction(signals) * is_candidate

    whole, strengths = score(signals), {}
    for name, group in (_COUNTED | _RELATIVE).items():
        inside = torch.tensor([signal in group for signal in RETRIEVAL])
        strengths[name] = whole - score(torch.where(inside, usual * (name in _RELATIVE), signals))
    user, source, back, liked = histories.last(MAX_HISTORY).events()
    tables, wanted = retrieve.statistics, row * len(retrieve.network.items) + item

    def through(name: str, strength: Tensor, *used: Neighbours) -> Reason:
        which, reached, weight = map(torch.cat, zip(*(t.expand(user, source) for t in used), strict=True))
        return why.linked(strengths[name], wanted, reached, weight * strength[which], source[which])

    return {name: Reason(strength) for name, strength in strengths.items()} | {
        why.WITH: through(why.WITH, liked.float(), tables.walk, tables.cosine, tables.near),
        why.AFTER: through(why.AFTER, liked / (1 + back) ** 2, tables.after),
    }
