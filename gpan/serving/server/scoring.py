"""Scores several requests in one call of the model, and gives each its own rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from pydantic_core import to_json

from gpan.core.ids import as_ids
from gpan.serving.server.schemas import PredictRequest, RecommendRequest
from gpan.serving.server.served_model import ServedModel


@dataclass(frozen=True)
class Answer:
    """One request's JSON, and how many of its queries or pairs were answered, and how many by a fallback."""

    body: bytes
    queries: int
    fallbacks: int


ScoreBatch = Callable[[ServedModel, Sequence[Any]], list[Answer]]
"""An answer for each of some requests whose `batch_key` is the same."""


def recommend(model: ServedModel, requests: Sequence[RecommendRequest]) -> list[Answer]:
    queries = [query for request in requests for query in request.queries]
    frame = model.recommender.recommend(queries, **requests[0].keywords())
    columns = {str(name): column.to_numpy() for name, column in frame.items()}
    sizes = [len(request.queries) for request in requests]
    starts = np.array([0, *accumulate(sizes)])
    edges = np.searchsorted(columns["query"], starts)
    columns["query"] = columns["query"] - np.repeat(starts[:-1], np.diff(edges))
    rows, is_fallback = _rows(columns), (columns["fallback"] & (columns["rank"] == 1)).tolist()
    return [
        _answer(model, rows[start:end], size, sum(is_fallback[start:end]))
        for size, (start, end) in zip(sizes, pairwise(edges.tolist()), strict=True)
    ]


def predict(model: ServedModel, requests: Sequence[PredictRequest]) -> list[Answer]:
    users = as_ids([user for request in requests for user in request.users], "users")
    items = as_ids([item for request in requests for item in request.items], "items")
    ratings, is_fallback = model.recommender.predict(users, items), ~model.recommender.known(users, items)
    rows = _rows({"user": users, "item": items, "rating": ratings, "fallback": is_fallback})
    edges = accumulate((len(request.users) for request in requests), initial=0)
    return [
        _answer(model, rows[start:end], end - start, int(is_fallback[start:end].sum()))
        for start, end in pairwise(edges)
    ]


def _rows(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    values = [column if isinstance(column, list) else column.tolist() for column in columns.values()]
    return [dict(zip(columns, row, strict=False)) for row in zip(*values, strict=True)]


def _answer(model: ServedModel, rows: list[dict[str, Any]], queries: int, fallbacks: int) -> Answer:
    return Answer(to_json({"version": model.version, "rows": rows}, inf_nan_mode="null"), queries, fallbacks)
