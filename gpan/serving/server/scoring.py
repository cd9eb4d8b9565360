"""Dynamic batching: the requests that arrive while the model is busy are scored together next.

Each route has a function that answers several requests with one call of the model.
"""

import asyncio
import queue
import threading
import time
from collections import defaultdict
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
    RequestBody,
    SimilarRequest,
    TogetherRequest,
)
from gpan.serving.server.served_model import ServedModel

MAX_PENDING_REQUESTS, MAX_PENDING_QUERIES = 256, 2_000
MAX_DELAY_SECONDS = 2
"""New requests are refused while an earlier one has been pending for this long."""
BATCH_QUERIES = 128
"""A batch takes no more requests once it has this many queries. A larger one is hardly more efficient."""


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


class OverloadedError(Exception):
    """Too much work is pending for a request to be accepted."""


@dataclass(frozen=True, eq=False)
class _Job:
    score: ScoreBatch
    request: RequestBody
    key: object
    answer: asyncio.Future[Answer]


class Batcher:
    """Scores requests on one thread, so that the event loop stays free to accept, refuse and report.

    It never waits for a batch to fill: a request that finds the model idle is scored at once.
    """

    def __init__(self, current_model: Callable[[], ServedModel]) -> None:
        self._current_model = current_model
        self._queue: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._pending: dict[_Job, float] = {}
        """When each unanswered job arrived, oldest first. Only the event loop touches it."""
        self._pending_queries = 0
        self._thread = threading.Thread(target=self._run, name="gpan-scoring", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop the thread, once it has scored what is queued."""
        self._queue.put(None)
        self._thread.join()

    def check_capacity(self) -> None:
        """Raise OverloadedError if a request would be refused now."""
        if self._pending and (
            len(self._pending) >= MAX_PENDING_REQUESTS
            or self._pending_queries >= MAX_PENDING_QUERIES
            or time.monotonic() - next(iter(self._pending.values())) > MAX_DELAY_SECONDS
        ):
            raise OverloadedError

    async def submit(self, score: ScoreBatch, request: RequestBody) -> Answer:
        """The request's answer. Raises OverloadedError, or whatever scoring this request alone raises."""
        self.check_capacity()
        job = _Job(score, request, request.batch_key(), asyncio.get_running_loop().create_future())
        self._pending[job] = time.monotonic()
        self._pending_queries += request.cost
        self._queue.put(job)
        try:
            return await job.answer
        finally:
            del self._pending[job]
            self._pending_queries -= request.cost

    def _run(self) -> None:
        while waiting := self._take():
            batches: defaultdict[object, list[_Job]] = defaultdict(list)
            for job in waiting:
                batches[job.score, job.key].append(job)
            for jobs in batches.values():
                jobs[0].answer.get_loop().call_soon_threadsafe(_deliver, jobs, self._score(jobs))

    def _take(self) -> list[_Job]:
        """Wait for a job, and take those behind it too. Returns none once the batcher is closed."""
        jobs, queries = [], 0
        while job := self._queue.get():
            jobs.append(job)
            queries += job.request.cost
            if queries >= BATCH_QUERIES or self._queue.empty():
                return jobs
        self._queue.put(None)
        return jobs

    def _score(self, jobs: Sequence[_Job]) -> Sequence[Answer | Exception]:
        try:
            return jobs[0].score(self._current_model(), [job.request for job in jobs])
        except Exception as error:
            if len(jobs) == 1:
                return [error]
        return [self._score([job])[0] for job in jobs]  # one bad request must not fail the others


def _deliver(jobs: Sequence[_Job], results: Sequence[Answer | Exception]) -> None:
    for job, result in zip(jobs, results, strict=True):
        if job.answer.cancelled():
            continue
        if isinstance(result, Exception):
            job.answer.set_exception(result)
        else:
            job.answer.set_result(result)
