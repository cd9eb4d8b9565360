"""DATA as users give it (a name, a path or a table) -> the events of one task."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import cast

import pandas as pd

from gpan.catalog.benchmarks import (
    BENCHMARKS,
    PreparedData,
    session_benchmark,
)
from gpan.catalog.models import in_task, model_class, task_named
from gpan.catalog.names import FALLBACK_TASK, MAIN_MODEL, TASKS, tasks_of
from gpan.catalog.pickles import is_benchmark
from gpan.catalog.tables import Input, read_tables
from gpan.core.config import RunConfig
from gpan.core.errors import InputError, unknown
from gpan.events.cleaning.config import CleaningConfig
from gpan.events.log import Log
from gpan.ingest.events import RemoteMap, guess_task, source_name
from gpan.ingest.forgotten import Forgotten
from gpan.locations import is_url

Data = str | Path | pd.DataFrame

DEMO = "demo"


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
    given = Input(data, test, columns, remote_map, forgotten)
    tables, summary = read_tables(given, task.name, settings, task.cleaning_rules)
    return task.prepare(tables, settings).cleaned_as(summary)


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
