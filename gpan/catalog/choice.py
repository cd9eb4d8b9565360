"""The task and the model for a log, where the user names none."""

from collections.abc import Callable, Mapping
from typing import cast

import numpy as np

from gpan.catalog.data import Data, infer_task, is_prepared
from gpan.catalog.models import configure
from gpan.catalog.names import MAIN_MODEL
from gpan.core.config import RunConfig
from gpan.events.events import MINUTE, Events
from gpan.events.log import Log
from gpan.events.splits import RANDOM
from gpan.ingest.events import is_by_user
from gpan.tasks.topn.log import InteractionLog

LONG_HISTORY = 50
"""Events for each user, on average."""
PAUSE_MINUTES = 30
SAMPLE_ROWS = 1_000_000
_BY_TASK = {"sessions": "the data has clicks in sessions", "ratings": "the data has ratings"}


def choose_model(
    data: Data,
    columns: str | None,
    task: str | None,
    settings: Mapping[str, object],
    read: Callable[[RunConfig], Log],
) -> tuple[str, str]:
    """A model's qualified name, and the reason for it. `read` loads the data if its columns do not tell."""
    task = task or str(settings.get("task") or "")
    found = infer_task(data, columns, task)
    may_be_histories = found == "sessions" and not (task or is_prepared(data)) and is_by_user(data, columns)
    if found != "topn" and not may_be_histories:
        return MAIN_MODEL[found], "it is that task's main model" if task else _BY_TASK[found]
    config = configure(MAIN_MODEL["topn"])
    own = {key: settings[key] for key in config.flat() if key.startswith("data.") and key in settings}
    log = cast(InteractionLog, read(config.override(own)))
    if may_be_histories and _come_in_visits(log.rows[:SAMPLE_ROWS]):
        return MAIN_MODEL[
            "sessions"
        ], f"most of a user's events come within {PAUSE_MINUTES} minutes of the last"
    if log.repeats:
        return MAIN_MODEL["topn"], "users return to items that they have had"
    if log.order == RANDOM or log.rows.mostly_sets:
        return MAIN_MODEL["topn"], "most of a user's items are in no order"
    length = len(log.rows) / len(log.rows.distinct_owners())
    if length < LONG_HISTORY:
        return MAIN_MODEL["topn"], f"users have short histories, of {length:.0f} events on average"
    return "topn/sasrec", f"users have long histories in order, of {length:,.0f} events on average"


def _come_in_visits(events: Events) -> bool:
    """Whether users' events follow one another as clicks do. An order's lines and bare dates do not."""
    if events.times is None or events.mostly_sets:
        return False
    order = np.lexsort((events.times, events.owners))
    gaps = np.diff(events.times[order])[np.diff(events.owners[order]) == 0]
    is_close = gaps <= PAUSE_MINUTES * MINUTE
    return bool(2 * is_close.sum() > len(gaps) and gaps[is_close].any())
