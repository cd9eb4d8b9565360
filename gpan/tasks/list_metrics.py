"""Metrics of each user's top 20, against the held-out items that the user liked. All are means over users."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.dataset import UNKNOWN, Queries
from gpan.core.distributed_context import DistributedContext
from gpan.core.intervals import PerExampleMetric
from gpan.core.metrics import ACTIVITY, ITEM_GROUPS, RARE_BELOW
from gpan.core.model import ListScorer
from gpan.core.task import Evaluation

CUTOFF = 20
MAX_USERS = 50_000
"""Above it an even sample of the users is measured, since each one costs a pass over the catalogue."""
SeenItems = Callable[[Queries], tuple[Tensor, Tensor]]


class Catalogue(Protocol):
    """What the metrics read of a model. `Model` explains each."""

    sizes: dict[str, int]

    @property
    def catalogue_size(self) -> int: ...

    def item_counts(self) -> Tensor | None: ...


@dataclass(frozen=True)
class HeldOutEvents:
    """The events that lists are measured against, in the source's order. Each array is [events]."""

    unit: NDArray[np.int64]
    """The user's number in the source, whatever the model knows."""
    item: NDArray[np.int64]
    """The model's number for it, or a negative one that differs from item to item."""
    liked: NDArray[np.bool_]
    history_size: NDArray[np.int64]
    """How many earlier events its user has."""
    weight: NDArray[np.float32] | None = None
    """How much it counts beside its user's other events, if not all the same."""


@torch.no_grad()
def best_items(
    scorer: ListScorer,
    queries: Queries,
    seen: SeenItems | None,
    context: DistributedContext,
    *,
    only_seen: bool = False,
) -> NDArray[np.int64]:
    """[queries, CUTOFF]: each one's list as `recommend` gives it, padded with UNKNOWN.

    It leaves out the `seen` items or, with `only_seen`, all others.
    """
    own = queries[context.share(len(queries))]
    rows = slice(0, 0)
    lists = torch.full((len(own), CUTOFF), UNKNOWN, device=queries.start.device)
    for chunk in scorer(own) if len(own) else ():
        rows = slice(rows.stop, rows.stop + len(chunk))
        pairs = seen(own[rows]) if seen else None
        scores, items = chunk.best_seen(CUTOFF, pairs) if pairs and only_seen else chunk.best(CUTOFF, pairs)
        lists[rows, : items.shape[1]] = items.where(scores > -torch.inf, UNKNOWN)
    return np.asarray(context.gather(lists, len(queries)).cpu().numpy())


def evaluate_lists(
    events: HeldOutEvents,
    lists_of: Callable[[Tensor], NDArray[np.int64]],
    model: Catalogue,
    max_users: int = MAX_USERS,
) -> Evaluation:
    """Recall, NDCG, hit rate and coverage. An item counts once for a user, and an unknown one is a miss.

    `lists_of` takes an event of each user to measure, and returns their `best_items`.
    Without a liked event the metrics are undefined, and left out.
    """
    pairs = pd.DataFrame({"user": events.unit, "item": events.item, "liked": events.liked})
    counted = events.liked & ~pairs.duplicated().to_numpy()
    units = np.unique(events.unit[counted])
    counted &= np.isin(events.unit, units[:: max(1, -(-len(units) // max_users))])
    at = np.flatnonzero(counted)
    _, first, user = np.unique(events.unit[at], return_index=True, return_inverse=True)
    lists, item = lists_of(torch.from_numpy(at[first])), events.item[at]
    found = (lists[user] == item[:, None]) & (item >= 0)[:, None]
    weight = np.ones(len(at))
    if events.weight is not None:  # a view and a purchase of one item count as the purchase
        weight = pairs.assign(w=events.weight).groupby([*pairs])["w"].transform("max").to_numpy(float)[at]
    discounts, share = 1 / np.log2(np.arange(CUTOFF) + 2), weight / np.bincount(user, weight)[user]
    best_first, best_place = np.lexsort((-weight, user)), np.empty(len(at), int)
    best_place[best_first] = np.arange(len(at)) - np.searchsorted(user[best_first], user[best_first])
    gains = {}
    for k in (10, CUTOFF):
        ideal = np.bincount(user, weight * discounts.take(best_place, mode="clip") * (best_place < k))
        gains[f"recall_at_{k}"] = found[:, :k].any(1) * share
        gains[f"ndcg_at_{k}"] = found[:, :k] @ discounts[:k] * weight / ideal[user]
    gains["hit_at_20"] = (np.bincount(user, found.any(1)) > 0)[user] * share

    def per_event(values: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.bincount(at, values, len(counted)).astype(np.float64)

    is_unknown = (events.item < 0) | (events.item >= model.catalogue_size)
    unknown, counts, seen = float(is_unknown.mean()), per_event(share), model.sizes["items"]
    per_example = {
        name: PerExampleMetric(per_event(gain), events.unit, unknown, counts=counts)
        for name, gain in gains.items()
    }
    metrics = {name: values.metric for name, values in per_example.items()}
    metrics["coverage_at_20"] = len(np.unique(lists[(lists != UNKNOWN) & (lists < seen)])) / seen
    metrics["unknown_targets"] = float(is_unknown[at].sum() / max(1, len(item)))
    for name, inside in item_groups(model.item_counts(), item).items():
        totals = np.bincount(user[inside], weight[inside])
        part = weight[inside] / totals[user[inside]] / np.count_nonzero(totals)
        metrics |= {f"{name}_recall_at_{k}": float(found[inside, :k].any(1) @ part) for k in (10, CUTOFF)}
        metrics[f"{name}_targets"] = float(inside.mean())
    for name, inside in activity_groups(events.history_size[at]).items():
        recall = gains["recall_at_20"][inside].sum() / share[inside].sum()
        metrics[f"recall_at_20_users_{name}"] = float(recall)
    gated = {name: per_example[name] for name in ("recall_at_20", "ndcg_at_20")}
    return Evaluation(metrics if len(at) else {}, gated)


def item_groups(counts: Tensor | None, items: NDArray[np.integer]) -> dict[str, NDArray[np.bool_]]:
    """For each of the ITEM_GROUPS that has any: which of the `items` are in it.

    A model can look good overall and never find a new item.
    `counts` are the training events of each seen item. A number outside them is an unseen item's.
    """
    if counts is None:
        return {}
    unseen = (items < 0) | (items >= len(counts))
    rare = ~unseen & (counts.cpu().numpy().take(items, mode="clip") < RARE_BELOW - 0.5)
    groups = zip(ITEM_GROUPS, (unseen, rare, ~unseen & ~rare), strict=True)
    return {name: inside for name, inside in groups if inside.any()}


def activity_groups(counts: NDArray[np.int64]) -> dict[str, NDArray[np.bool_]]:
    """For each group of ACTIVITY that has any: which of the users with these `counts` of events are in it."""
    group = np.searchsorted(list(ACTIVITY.values()), counts, side="right") - 1
    return {name: group == number for number, name in enumerate(ACTIVITY) if number in group}
