"""DATA as users give it (a name, a path or a table) -> the events of one task."""

from pathlib import Path

import pandas as pd

from gpan.catalog.benchmarks import RATING_BENCHMARKS, SESSION_BENCHMARKS
from gpan.catalog.models import MAIN_MODEL, model_kind
from gpan.catalog.pickles import is_benchmark, read_benchmark
from gpan.catalog.ratings import load_ratings
from gpan.catalog.tables import Input, read_tables
from gpan.cleaning.rules import RULES
from gpan.core.config import RunConfig
from gpan.core.contracts import Log
from gpan.core.errors import InputError, unknown
from gpan.ingest.events import Spread, guess_task, source_name
from gpan.locations import is_url
from gpan.ratings.config import RatingDataConfig
from gpan.sessions.config import SessionDataConfig
from gpan.sessions.data import Sessions
from gpan.sessions.demo import demo_log
from gpan.sessions.log import SessionLog
from gpan.sessions.prepare import prepare

Data = str | Path | pd.DataFrame

_PINNED = {pinned.name: pinned for pinned in SESSION_BENCHMARKS}
_TASKS = dict.fromkeys(_PINNED, "sessions") | {pinned.name: "ratings" for pinned in RATING_BENCHMARKS}


def infer_task(data: Data, columns: str | None = None, given: str | None = None) -> str:
    """The task that `data` is for, where no model says: the one `given`, if any."""
    if given:
        if given.lower() not in MAIN_MODEL:
            raise unknown("task", given, MAIN_MODEL)
        return given.lower()
    if name := _name(data):
        return _TASKS.get(name, "sessions")
    return "sessions" if _benchmark_folder(data) else guess_task(data, columns)


def load(
    data: Data,
    config: RunConfig,
    *,
    test: Data | None = None,
    columns: str | None = None,
    spread: Spread | None = None,
) -> Log:
    """Read `data` as `config`'s model needs it. `test` is a ready-made test part.

    `spread` parses remote files on other machines.
    """
    task, name = model_kind(config.name).task.name, _name(data)
    given = Input(name or data, test, columns, spread)
    folder = None if name else _benchmark_folder(data)
    holds = "sessions" if folder else _TASKS.get(name or "", task)
    if holds != task:
        raise InputError(
            f"{source_name(data)} holds {holds}, and {config.name} is a model for {task}. "
            f"Choose other data, or a model for {holds} such as {MAIN_MODEL[holds]}."
        )
    if task == "ratings":
        assert isinstance(config.data, RatingDataConfig)
        return load_ratings(given, config.data)
    assert isinstance(config.data, SessionDataConfig)
    if not (name or folder):
        tables, account = read_tables(given, "sessions", config.data, RULES, config.data.types)
        return prepare(tables, config.data, account)
    if test is not None or columns:
        raise InputError(f"{data} comes prepared and split, so it takes neither --test nor --columns.")
    if name == "demo":
        return demo_log()
    read = read_benchmark(folder or _PINNED[str(name)].fetch())
    notes = {"test": "the benchmark's own; nothing is filtered"}
    return SessionLog(
        str(name or data), Sessions.of(read.sessions), Sessions.of(read.test, last_only=True), notes
    )


def _name(data: Data) -> str | None:
    """`demo` or a benchmark's name, if `data` is one. A name wins over a path, which ./NAME still reaches."""
    if not isinstance(data, str):
        return None
    if data.strip().lower() in ("demo", *_TASKS):
        return data.strip().lower()
    if data.replace("-", "").replace("_", "").isalnum() and len(data) < 100 and not Path(data).exists():
        raise InputError(f"{unknown('data', data, ['demo', *_TASKS])} As a file or folder, it is missing.")
    return None


def _benchmark_folder(data: Data) -> Path | None:
    if isinstance(data, pd.DataFrame) or is_url(data):
        return None
    try:
        folder = Path(data).expanduser()
        return folder if str(data) and is_benchmark(folder) else None
    except (OSError, RuntimeError):  # reading it as a log then says what is wrong with the path
        return None
