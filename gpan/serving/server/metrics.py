"""The server's Prometheus metrics. Of what clients send, only a few types of event become labels."""

import os
import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from gpan.serving.server.ab_test import AbTest, Tally
from gpan.serving.server.scoring import Answer
from gpan.serving.server.state import PROBLEMS, ServerState

SHARED_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
"""Where worker processes keep their counts, so that any of them can report the sum."""
LATENCY_BUCKETS = (0.001, 0.002, 0.003, 0.005, 0.007, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5)


class ServerMetrics(Collector):
    """Counts requests, and reads the model's gauges from `state` on each scrape."""

    def __init__(self, state: ServerState, test: AbTest | None, *, shared: bool) -> None:
        self._test = test
        self._state, self._registry = state, CollectorRegistry()
        own = None if shared else self._registry
        self._requests = Counter("gpan_requests", "Requests.", ["route", "status"], registry=own)
        self._latency = Histogram(
            "gpan_request_duration_seconds",
            "The time taken by requests that were answered.",
            ["route"],
            buckets=LATENCY_BUCKETS,
            registry=own,
        )
        self._queries = Counter("gpan_queries", "Queries or pairs that were answered.", registry=own)
        self._fallbacks = Counter("gpan_fallback_queries", "Those that got a fallback.", registry=own)
        self._events = Counter("gpan_events", "Events that were accepted.", registry=own)
        if shared:
            MultiProcessCollector(self._registry, os.environ[SHARED_FOLDER_VARIABLE])  # type: ignore[no-untyped-call]
        self._registry.register(self)

    def count_refusal(self, route: str, status: int) -> None:
        self._requests.labels(route, status).inc()

    def count_answer(self, route: str, answer: Answer, seconds: float) -> None:
        self._requests.labels(route, 200).inc()
        self._latency.labels(route).observe(seconds)
        self._queries.inc(answer.queries)
        self._fallbacks.inc(answer.fallbacks)
        self._events.inc(answer.events)

    def text(self) -> bytes:
        """Every metric, in Prometheus's text format."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        model, stock, problems = self._state.current, self._state.stock_sizes, self._state.problems
        yield _gauge("gpan_model_info", "The version in service.", "version", {str(model.version): 1})
        if model.created_at is not None:
            age = time.time() - model.created_at
            yield GaugeMetricFamily("gpan_model_age_seconds", "Since it was registered or saved.", age)
        yield _gauge("gpan_stock_ids", "Ids in the stock list.", "list", stock)
        flags = {kind: int(kind in problems) for kind in PROBLEMS}
        yield _gauge("gpan_problem", "1 while /health reports this problem.", "kind", flags)
        if self._test:
            yield from _test_counters(self._test.tally)


def _test_counters(tally: Tally) -> Iterator[Metric]:
    labels = ["arm", "version"]
    visitors = CounterMetricFamily("gpan_test_visitors", "Visitors who were shown a list.", labels=labels)
    lists = CounterMetricFamily("gpan_test_lists", "Lists that were shown to them.", labels=labels)
    events = CounterMetricFamily("gpan_test_events", "Their events on shown items.", labels=[*labels, "type"])
    for arm, version in tally.versions.items():
        visitors.add_metric([arm, str(version)], tally.visitors[arm])
        lists.add_metric([arm, str(version)], tally.lists[arm])
        for kind in tally.types:
            events.add_metric([arm, str(version), kind], tally.events[arm, kind])
    yield from (visitors, lists, events)


def _gauge(name: str, description: str, label: str, values: dict[str, int]) -> Metric:
    gauge = GaugeMetricFamily(name, description, labels=[label])
    for text, value in values.items():
        gauge.add_metric([text], value)
    return gauge
