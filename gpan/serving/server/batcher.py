"""Dynamic batching: the requests that arrive while the model is busy are scored together next."""

import asyncio
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpan.serving.server.schemas import RequestBody
from gpan.serving.server.scoring import Answer, ScoreBatch
from gpan.serving.server.served_model import ServedModel

MAX_PENDING_REQUESTS, MAX_PENDING_QUERIES = 256, 2_000
MAX_DELAY_SECONDS = 2
"""New requests are refused while an earlier one has been pending for this long."""
BATCH_QUERIES = 128
"""A batch takes no more requests once it has this many queries. A larger one is hardly more efficient."""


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
