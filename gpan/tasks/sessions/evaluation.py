"""Metrics of next-item prediction, from ranking the whole catalogue."""

from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from gpan.core.distributed_context import DistributedContext
from gpan.core.intervals import PerExampleMetric
from gpan.core.metrics import Metrics
from gpan.core.model import Model
from gpan.core.ranking import rank_metrics
from gpan.core.scores import NO_COLUMN, Scores
from gpan.core.task import Evaluation
from gpan.ranking.scoring import RankedScores
from gpan.tasks.list_metrics import item_groups
from gpan.tasks.sessions.data import Examples

CUTOFF = 20
LOSS_EXAMPLES, LOSS_RUN = 10_000, 128
"""The loss needs all logits, so it is taken on about so many examples, in evenly spread runs."""


@dataclass(frozen=True)
class TargetRanks:
    """The result of ranking the catalogue for every example."""

    ranks: Tensor
    """[examples]: the target's place from 1, or infinity if it is not among the best CUTOFF."""
    exposure: Tensor
    """[items]: how many lists hold each seen item."""
    loss: Tensor
    """[2]: the network's cross-entropy summed over the examples that have one, and their number."""


@torch.no_grad()
def rank_targets(model: Model[Examples], split: Examples, context: DistributedContext) -> TargetRanks:
    """Rank the whole catalogue for every example, each worker taking its share."""
    local, catalogue = context.share(len(split)), model.sizes["items"]
    prefixes, targets = split.prefixes[local], split.targets[local]
    gives_logits, has_loss = bool(list(model.parameters())), prefixes.known(catalogue).lengths > 0
    run = torch.arange(local.start, local.stop).to(targets) // LOSS_RUN
    has_loss &= run % -(-len(split) // LOSS_EXAMPLES) == 0
    ranks = torch.zeros(len(targets), device=targets.device)
    exposure = ranks.new_zeros(catalogue + 1, dtype=torch.long)  # the last place takes the unknown items
    loss = ranks.new_zeros(2, dtype=torch.float64)
    rows = slice(0, 0)
    for scores in model.scorer()(prefixes):
        rows = slice(rows.stop, rows.stop + len(scores))
        best, items = scores.best(CUTOFF)
        listed = best > -torch.inf
        hit, place = ((items == targets[rows, None]) & listed).max(1)
        ranks[rows] = torch.where(hit, place + 1, torch.inf)
        exposure.index_add_(0, items.flatten().clamp(max=catalogue), listed.flatten().long())
        if gives_logits and has_loss[rows].any():
            logits = scores.network if isinstance(scores, RankedScores) else cast(Scores, scores)
            column = logits.shortlist.column(targets[rows])
            counted = has_loss[rows] & (column != NO_COLUMN)
            losses = F.cross_entropy(logits.dense[counted], column[counted], reduction="none")
            loss += torch.stack([losses.double().sum(), loss.new_tensor(len(losses))])
    return TargetRanks(context.gather(ranks, len(split)), context.sum_(exposure)[:-1], context.sum_(loss))


def evaluate_next_item(model: Model[Examples], split: Examples, context: DistributedContext) -> Evaluation:
    """Ranking metrics, coverage and loss on `split`, and for each kind of target apart."""
    ranked, items, weights = rank_targets(model, split, context), model.catalogue_size, split.weight
    metrics = _weighted_metrics(ranked.ranks, weights)
    metrics["coverage_at_20"] = (ranked.exposure > 0).double().mean().item()
    metrics["unknown_targets"] = split.unrankable(items, model.repeats_unknown).double().mean().item()
    if ranked.loss[1]:
        metrics["loss"] = (ranked.loss[0] / ranked.loss[1]).item()
    groups = item_groups(model.item_counts(), split.targets.cpu().numpy())
    metrics |= {f"{name}_targets": float(inside.mean()) for name, inside in groups.items()}
    kinds = {name: torch.from_numpy(inside).to(ranked.ranks.device) for name, inside in groups.items()}
    for kind, chosen in {"repeated": split.repeated, "new": ~split.repeated, **kinds}.items():
        if chosen.any():
            subset = _weighted_metrics(ranked.ranks[chosen], None if weights is None else weights[chosen])
            metrics |= {f"{kind}_{name}": subset[name] for name in ("hit_at_20", "mrr_at_20")}
    reciprocal, sessions = 1 / ranked.ranks.double().cpu().numpy(), split.session.long().cpu().numpy()
    unknown = (split.targets >= items).double().mean().item()
    values = {"hit_at_20": np.ceil(reciprocal), "mrr_at_20": reciprocal}
    counts = None if weights is None else weights.double().cpu().numpy()
    per_example = {
        name: PerExampleMetric(own if counts is None else own * counts, sessions, unknown, counts=counts)
        for name, own in values.items()
    }
    return Evaluation(metrics, per_example)


def _weighted_metrics(ranks: Tensor, weights: Tensor | None) -> Metrics:
    """`rank_metrics`, where each example counts as much as its weight. There is one for each event type."""
    if weights is None:
        return rank_metrics(ranks)
    values, counts = weights.unique(return_counts=True)
    parts = [rank_metrics(ranks[weights == value]) for value in values]
    shares = (values.double() * counts).tolist()
    return {name: float(np.average([part[name] for part in parts], weights=shares)) for name in parts[0]}
