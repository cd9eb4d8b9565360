"""Scores several requests in one call of the model, and gives each its own rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import pandas as pd
from pydantic_core import to_json

from gpan.core.ids import as_ids
from gpan.serving.server.schemas import ListRequest, PredictRequest, RecommendRequest, SimilarRequest
from gpan.serving.server.served_model import ServedModel


@dataclass(frozen=True)
class Answer:
    """One request's JSON, and how many of its queries or pairs were answered, and how many by a fallback."""

    body: bytes
    queries: int
    fallbacks: int


Row = dict[str, Any]
ScoreBatch = Callable[[ServedModel, Sequence[Any]], list[Answer]]
"""An answer for each of some requests whose `batch_key` is the same."""


def recommend(model: ServedModel, requests: Sequence[RecommendRequest]) -> list[Answer]:
    return _lists(model, model.recommender.recommend, requests)


def similar(model: ServedModel, requests: Sequence[SimilarRequest]) -> list[Answer]:
    return _lists(model, model.recommender.similar, requests)


def _lists(
    model: ServedModel, method: Callable[..., pd.DataFrame], requests: Sequence[ListRequest]
) -> list[Answer]:
    frame = method([query for request in requests for query in request.asked], **requests[0].keywords())
    names = frame.columns.tolist()
    # One array of objects, since pandas takes longer to hand out five columns than to convert them all.
    rows = [dict(zip(names, values, strict=True)) for values in frame.to_numpy(object).tolist()]
    origins = [(number, place) for number, each in enumerate(requests) for place in range(len(each.asked))]
    own_rows: list[list[Row]] = [[] for _ in requests]
    fallbacks = [0] * len(requests)
    for row in rows:
        number, row["query"] = origins[row["query"]]
        own_rows[number].append(row)
        fallbacks[number] += row["fallback"] and row["rank"] == 1
    return [_answer(model, own_rows[n], len(each.asked), fallbacks[n]) for n, each in enumerate(requests)]


def predict(model: ServedModel, requests: Sequence[PredictRequest]) -> list[Answer]:
    users = as_ids([user for request in requests for user in request.users], "users")
    items = as_ids([item for request in requests for item in request.items], "items")
    ratings, is_fallback = model.recommender.predict(users, items), ~model.recommender.known(users, items)
    rows = [
        {"user": user, "item": item, "rating": rating, "fallback": fallback}
        for user, item, rating, fallback in zip(
            users, items, ratings.tolist(), is_fallback.tolist(), strict=True
        )
    ]
    edges = accumulate((len(request.users) for request in requests), initial=0)
    return [
        _answer(model, rows[start:end], end - start, int(is_fallback[start:end].sum()))
        for start, end in pairwise(edges)
    ]


def _answer(model: ServedModel, rows: list[Row], queries: int, fallbacks: int) -> Answer:
    return Answer(to_json({"version": model.version, "rows": rows}, inf_nan_mode="null"), queries, fallbacks)
