"""Monitoring metrics of a retraining: data quality, data age and the champion's lag."""

import time

from gpan.core.dataset import DataReport
from gpan.core.metrics import Metrics
from gpan.events.learned import EventKeys, LearnedEvents
from gpan.workflows.retrain.comparison import Comparison

EARLIEST_DATE = 10**17
"""Times before 1973 are read as seconds from an unknown start, and so have no age."""


def data_health(report: DataReport, comparison: Comparison) -> Metrics:
    """The log's row counts, rows dropped by each cleaning rule, and share of items new to the champion."""
    cleaned = {f"log/{rule.replace(' ', '_')}": rows for rule, rows in report.cleaned.items()}
    metrics = {"log/rows": report.rows, **cleaned, "log/repeats": report.repeats}
    return metrics | (
        {"log/unknown_items": comparison.champion_scores.objective.unknown_items}
        if comparison.champion_scores
        else {}
    )


def data_age(events: EventKeys) -> float | None:
    """Seconds since the last event, or None if the log has no dates."""
    return time.time() - events.latest / 1e9 if events.timed and events.latest > EARLIEST_DATE else None


def lag(events: EventKeys, learned: LearnedEvents | None) -> tuple[str | None, float | None]:
    """How far the champion's data ends before the log's: as text, and in seconds if there are times."""
    if not learned:
        return None, None
    if not events.timed:
        return f"{(~learned.contains(events)).sum():,} events", None
    seconds = (events.latest - learned.until) / 1e9
    return format_hours(seconds), seconds


def format_hours(seconds: float) -> str:
    return f"{seconds / 3600:,.1f} hours"
