"""The strongest reason for each row of an answer."""

import numpy as np
import torch
from numpy.typing import NDArray

import gpan.core.reasons as why
from gpan.core.dataset import UNKNOWN
from gpan.core.scores import pair_keys
from gpan.core.task import EncodedQueries
from gpan.recommender.selection import Lists


def strongest_reasons(
    explain: why.Explainer,
    encoded: EncodedQueries,
    lists: Lists,
    catalogue: int,
) -> tuple[NDArray[np.object_], NDArray[np.int64]]:
    """For each row: its reason, and the query's item that it names or UNKNOWN.

    A fallback is what is popular, after any of the query's own items, which lie past the `catalogue`.
    """
    query, item = lists.query, lists.item
    rule = np.full(len(item), "", object) if lists.rule is None else lists.rule
    reasons = np.where(rule != "", rule, np.where(item >= catalogue, why.REPEAT, why.POPULAR))
    sources = np.full(len(item), UNKNOWN)
    asked = np.flatnonzero(~encoded.fallback[query] & (rule == ""))
    starts = np.arange(0, len(encoded.queries), why.EXPLAINED_QUERIES)
    for first, rows in zip(
        starts.tolist(), np.split(asked, query[asked].searchsorted(starts[1:])), strict=False
    ):
        if len(rows):
            row, own = torch.from_numpy(query[rows] - first), torch.from_numpy(item[rows])
            order = pair_keys(row, own).argsort()
            parts = explain(encoded.queries[first : first + why.EXPLAINED_QUERIES], row[order], own[order])
            best, source = why.strongest(parts)
            reasons[rows[order.numpy()]] = np.array(list(parts), object)[best.numpy()]
            sources[rows[order.numpy()]] = source.numpy()
    return reasons, sources
