"""DATA as users give it (a name, a path or a table) -> its task, its model and its log."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd

from gpan.catalog.benchmarks import (
    BENCHMARKS,
    PreparedData,
    is_benchmark,
    session_benchmark,
)
from gpan.catalog.models import configure, in_task, model_class, task_named
from gpan.catalog.names import FALLBACK_TASK, MAIN_MODEL, OTHER_NETWORKS, TASKS, tasks_of
from gpan.catalog.tables import read_log
from gpan.core.config import RunConfig
from gpan.core.errors import InputError, unknown
from gpan.events.cleaning.config import CleaningConfig
from gpan.events.events import MINUTE, Events
from gpan.events.log import Log
from gpan.events.splits import RANDOM
from gpan.ingest.events import Data as Data
from gpan.ingest.events import RemoteMap, guess_task, is_by_user, source_name
from gpan.ingest.forgotten import Forgotten
from gpan.locations import is_url
from gpan.tasks.topn.log import InteractionLog

DEMO = "demo"
LONG_HISTORY = 50
"""Events for each user, on average."""
PAUSE_MINUTES = 30
SAMPLE_ROWS = 1_000_000
_BY_TASK = {"sessions": "the data has clicks in sessions", "ratings": "the data has ratings"}


def infer_task(data: Data, columns: str | None = None, given: str | None = None) -> str:
    """The name of the task that `data` is for, where no model is named: the one `given`, if any."""
    if given:
        return task_named(given).name
    prepared = _prepared(data, next(iter(TASKS)))
    return prepared.task if prepared else guess_task(data, columns)


def model_for(name: str, data: Data, columns: str | None, task: object) -> str:
    """The qualified name of the model that the user means by `name`: in `task`, or else as `data` allows."""
    tasks = tasks_of(name)
    return in_task(name, task or (tasks and task_for(tasks, data, columns)))


def task_for(tasks: Sequence[str], data: Data, columns: str | None) -> str:
    """The first of the `tasks` that have some model or study, unless `data` is only for another of them."""
    if len(tasks) > 1 and (prepared := _prepared(data, tasks[0])):
        return prepared.task if prepared.task in tasks else tasks[0]
    fallback = FALLBACK_TASK.get(tasks[0], "")
    return fallback if fallback in tasks and guess_task(data, columns) != tasks[0] else tasks[0]


def load(
    data: Data,
    config: RunConfig,
    *,
    test: Data | None = None,
    columns: str | None = None,
    remote_map: RemoteMap | None = None,
    forgotten: Forgotten | None = None,
) -> Log:
    """Read `data` as `config`'s model needs it. `test` is a ready-made test split.

    `remote_map` parses remote files on other machines.
    """
    task = task_named(model_class(config.qualified_name).task.name)
    if prepared := _prepared(data, task.name):
        if task.name not in (prepared.task, other := FALLBACK_TASK.get(prepared.task)):
            raise InputError(
                f"{source_name(data)} holds {prepared.task}, and {config.name} is a model for {task.name}. "
                f"Choose other data, or a model for {prepared.task} such as {MAIN_MODEL[prepared.task]}."
                + (f" For lists from them, add --task {other}." if other in tasks_of(config.name) else "")
            )
        if test is not None or columns:
            raise InputError(f"{data} comes prepared and split, so it takes neither --test nor --columns.")
        if getattr(config.data, "goal", ""):
            raise InputError(f"{data} has no event types, so it takes no --goal. Give your own log.")
        return prepared.load() if prepared.task == task.name else task.convert(prepared.load(), config.data)
    settings = cast(CleaningConfig, config.data)
    return read_log(task, settings, data, test, columns=columns, remote_map=remote_map, forgotten=forgotten)


def is_prepared(data: Data) -> bool:
    """Whether it is the demo or a benchmark, and not a user's own log."""
    return _prepared(data, next(iter(TASKS))) is not None


def _prepared(data: Data, task_of_demo: str) -> PreparedData | None:
    """None for a user's own log."""
    if name := _name(data):
        return BENCHMARKS.get(name) or PreparedData(task_of_demo, task_named(task_of_demo).demo)
    folder = _benchmark_folder(data)
    return PreparedData("sessions", partial(session_benchmark, str(data), folder)) if folder else None


def _name(data: Data) -> str | None:
    """`demo` or a benchmark's name, if `data` is one. A name wins over a path, which ./NAME still reaches."""
    if not isinstance(data, str | Path | pd.DataFrame):
        raise InputError(f"Data is a name, a path or a pandas DataFrame, not a {type(data).__name__}.")
    if not isinstance(data, str):
        return None
    if data.strip().lower() in (DEMO, *BENCHMARKS):
        return data.strip().lower()
    if data.replace("-", "").replace("_", "").isalnum() and len(data) < 100 and not Path(data).exists():
        raise InputError(f"{unknown('data', data, [DEMO, *BENCHMARKS])} As a file or folder, it is missing.")
    return None


def _benchmark_folder(data: Data) -> Path | None:
    if isinstance(data, pd.DataFrame) or is_url(data):
        return None
    try:
        folder = Path(data).expanduser()
        return folder if str(data) and is_benchmark(folder) else None
    except (OSError, RuntimeError):  # reading it as a log then says what is wrong with the path
        return None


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
        reason = f"most of a user's events come within {PAUSE_MINUTES} minutes of the last"
        return MAIN_MODEL["sessions"], reason
    if log.repeats:
        return MAIN_MODEL["topn"], "users return to items that they have had"
    if not _has_order(log):
        return MAIN_MODEL["topn"], "most of a user's items are in no order"
    length = len(log.rows) / len(log.rows.distinct_owners())
    if length < LONG_HISTORY:
        return MAIN_MODEL["topn"], f"users have short histories, of {length:.0f} events on average"
    return "topn/sasrec", f"users have long histories in order, of {length:,.0f} events on average"


def other_networks(model: str, log: Log) -> list[str]:
    """The kinds that a search tries beside the chosen `model`. They differ in what they make of the order."""
    return OTHER_NETWORKS.get(model, []) if _has_order(log) else []


def _has_order(log: Log) -> bool:
    return not (log.rows.mostly_sets or (isinstance(log, InteractionLog) and log.order == RANDOM))


def _come_in_visits(events: Events) -> bool:
    """Whether users' events follow one another as clicks do. An order's lines and bare dates do not."""
    if events.times is None or events.mostly_sets:
        return False
    order = np.lexsort((events.times, events.owners))
    gaps = np.diff(events.times[order])[np.diff(events.owners[order]) == 0]
    is_close = gaps <= PAUSE_MINUTES * MINUTE
    return bool(2 * is_close.sum() > len(gaps) and gaps[is_close].any())
