"""The numbers to watch from night to night: the log's state, its age and the champion's lag."""

import time

from gpan.core.dataset import DataReport
from gpan.core.learned import EventKeys, LearnedEvents
from gpan.core.metrics import Metrics
from gpan.workflows.retrain.comparison import Comparison

EARLIEST_DATE = 10**17
"""Times before 1973 are read as seconds from an unknown start, and so have no age."""


def health(report: DataReport, comparison: Comparison) -> Metrics:
    cleaned = {f"log/{rule.replace(' ', '_')}": rows for rule, rows in report.cleaned.items()}
    found = {"log/rows": report.rows, **cleaned, "log/repeats": report.repeats}
    return found | ({"log/unknown_items": comparison.champion.unknown_items} if comparison.champion else {})


def data_age(events: EventKeys) -> float | None:
    return time.time() - events.latest / 1e9 if events.timed and events.latest > EARLIEST_DATE else None


def lag(events: EventKeys, learned: LearnedEvents | None) -> tuple[str | None, float | None]:
    """In words, and in seconds where there are times."""
    if not learned:
        return None, None
    if not events.timed:
        return f"{(~learned.holds(events)).sum():,} events", None
    seconds = (events.latest - learned.until) / 1e9
    return hours(seconds), seconds


def hours(seconds: float) -> str:
    return f"{seconds / 3600:,.1f} hours"
