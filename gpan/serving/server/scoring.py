"""Scores several requests in one call of the model, and gives each its own rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from gpan.core.errors import unknown
from gpan.core.ids import as_ids
from gpan.recommender.answer import Rows
from gpan.serving.server.schemas import (
    LONGEST_NAME,
    ListRequest,
    PredictRequest,
    RecommendRequest,
    SimilarRequest,
    TogetherRequest,
)
from gpan.serving.server.served_model import ServedModel


@dataclass(frozen=True)
class Answer:
    """One request's JSON, and how many of its queries or pairs were answered, and how many by a fallback."""

    body: dict[str, Any]
    queries: int = 0
    fallbacks: int = 0
    events: int = 0
    shown: Sequence[dict[str, Any]] = ()
    """In an A/B test, its lists as lines for the stream."""


Row = dict[str, Any]
ScoreBatch = Callable[[ServedModel, Sequence[Any]], list[Answer]]
"""An answer for each of some requests whose `batch_key` is the same."""


def recommend(model: ServedModel, requests: Sequence[RecommendRequest]) -> list[Answer]:
    return _lists(model, model.recommender.recommend_rows, model.recommender.unknown_ids, requests)


def similar(model: ServedModel, requests: Sequence[SimilarRequest]) -> list[Answer]:
    return _lists(model, model.recommender.similar_rows, model.recommender.unknown_items, requests)


def together(model: ServedModel, requests: Sequence[TogetherRequest]) -> list[Answer]:
    return _lists(model, model.recommender.together_rows, model.recommender.unknown_in_carts, requests)


def _lists(
    model: ServedModel,
    score: Callable[..., Rows],
    find_unknown: Callable[[list[Any]], list[str]],
    requests: Sequence[ListRequest],
) -> list[Answer]:
    options, name = requests[0].keywords(), requests[0].rules
    if name is not None and name not in model.rule_sets:
        raise unknown("set of rules", name[:LONGEST_NAME], model.rule_sets)
    selection = model.recommender.selection(model.rule_sets.get(name or "", {}), requests[0].own_rules())
    asked = [query for request in requests for query in request.asked]
    batch = score(asked, selection=selection, **options)
    answers = []
    first = 0
    for request in requests:
        start, end = batch["query"].searchsorted([first, first + len(request.asked)])
        columns = {name: column[start:end].tolist() for name, column in batch.items()}
        columns["query"] = (batch["query"][start:end] - first).tolist()
        rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        fallbacks = sum(row["fallback"] for row in rows if row["rank"] == 1)
        ids = find_unknown(request.asked)
        missing = ({request.subject: ids} if ids else {}) | selection.unknown
        answers.append(
            _answer(model, rows, len(request.asked), fallbacks, unknown=missing, notes=selection.notes)
        )
        first += len(request.asked)
    return answers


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


def _answer(model: ServedModel, rows: list[Row], queries: int, fallbacks: int, **remarks: object) -> Answer:
    body = {"version": model.version, "rows": rows} | {name: own for name, own in remarks.items() if own}
    return Answer(body, queries, fallbacks)
