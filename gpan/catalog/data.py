"""DATA as users give it (a name, a path or a table) -> the events of one task."""

from pathlib import Path

import pandas as pd

from gpan.catalog.benchmarks import SESSION_BENCHMARKS
from gpan.catalog.models import model_kind
from gpan.core.config import RunConfig
from gpan.core.contracts import Source
from gpan.core.errors import InputError, unknown
from gpan.ingest.pickles import is_benchmark, read_benchmark
from gpan.sessions.data import SessionLog, Sessions
from gpan.sessions.demo import demo_log

Data = str | Path | pd.DataFrame


def infer_task(data: Data, columns: str | None = None) -> str:
    """The task that `data` is for, where no model says."""
    return "sessions"


def load(data: Data, config: RunConfig, *, test: Data | None = None, columns: str | None = None) -> Source:
    """Read `data` as `config`'s model needs it. `test` is a ready-made test part."""
    assert model_kind(config.name).task.name == "sessions"
    named = {pinned.name: pinned for pinned in SESSION_BENCHMARKS}
    if isinstance(data, pd.DataFrame) or test is not None or columns:
        raise InputError("Only benchmarks and `demo` can be read.")
    name = str(data)
    if name.lower() == "demo":
        return demo_log()
    folder = named[name.lower()].fetch() if name.lower() in named else Path(name).expanduser()
    if not is_benchmark(folder):
        raise unknown("data", name, ["demo", *named])
    read = read_benchmark(folder)
    notes = {"test": "the benchmark's own; nothing is filtered"}
    return SessionLog(name, Sessions.of(read.sessions), Sessions.of(read.test, last_only=True), notes)
