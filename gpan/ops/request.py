"""What a user asks for, checked before anything is started."""

import hashlib
import json
import math
import re
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import yaml
from filelock import FileLock, Timeout

from gpan.catalog.data import Data
from gpan.catalog.models import configure, model_kind
from gpan.core.config import RunConfig
from gpan.core.contracts import Log, Task
from gpan.core.errors import InputError, unknown
from gpan.core.files import home
from gpan.core.holdout import Holdout
from gpan.core.migrations import FORMAT
from gpan.locations import Location, read_bytes
from gpan.ops.reading import load_log
from gpan.ops.resources import Resources

DEFAULT_TRIALS, MAX_TRIALS = 12, 10_000
_NAME = re.compile(r"\w[\w.-]{0,99}")


@dataclass(frozen=True)
class Request:
    """The arguments that `train`, `tune` and `study` share. Each is the flag of the same name."""

    model: str
    data: Data = "demo"
    test: Data | None = None
    columns: str | None = None
    overrides: Mapping[str, object] = field(default_factory=dict)
    config: str | Path | None = None
    preset: str | None = None
    seed: int | None = None
    metric: str | None = None
    workers: int = 1
    cpus: float | None = None
    gpus: float | None = None
    name: str | None = None
    out: str | Path | None = None
    storage: str | Path | None = None
    base: RunConfig | None = None
    """With `prepared`: the config and the data as a retraining has already settled them."""
    prepared: Holdout | None = None
    format: int = FORMAT
    """The format whose defaults apply: an older one, for a run that was begun in it."""

    @property
    def task(self) -> Task:
        return model_kind(self.model).task

    @property
    def resources(self) -> Resources:
        return Resources(self.workers, self.cpus, self.gpus)

    def from_file(self) -> dict[str, object]:
        return _flat(read_yaml(self.config, "config file")) if self.config else {}

    def given(self) -> dict[str, object]:
        return {**self.overrides, **({} if self.seed is None else {"seed": self.seed})}

    def settings(self) -> dict[str, object]:
        """What the user has set: the config file, then the overrides and the seed."""
        return self.from_file() | self.given()

    def run_config(self) -> RunConfig:
        return self.base or configure(self.model, self.settings(), self.preset, self.format)

    def goal(self) -> str:
        metric = (self.metric or self.task.metric).lower().replace("@", "_at_")
        if metric.startswith("test/"):
            raise InputError(
                f"Test data decides nothing: optimise {metric.replace('test/', 'val/')} instead."
            )
        metric = metric if "/" in metric else f"val/{metric}"
        if metric not in self.task.goals:
            raise unknown("metric", metric, self.task.goals)
        return metric

    def source(self, config: RunConfig) -> Log:
        return (
            self.prepared.log
            if self.prepared
            else load_log(self.data, config, test=self.test, columns=self.columns)
        )

    def run_name(self, stem: str | None = None) -> str:
        if self.name is None:
            return f"{stem or self.model.lower()}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        return checked_name(self.name)


@dataclass(frozen=True)
class Search:
    """The arguments that only `tune` has."""

    trials: int | None = None
    time_budget: str | float | None = None
    space: str | Path | None = None
    parallel: int | None = None

    def __post_init__(self) -> None:
        for flag, value in (("--trials", self.trials), ("--parallel", self.parallel)):
            if value is not None and not 1 <= value <= MAX_TRIALS:
                raise InputError(f"{flag} must be from 1 to {MAX_TRIALS:,}, not {value}.")

    @property
    def count(self) -> int:
        return self.trials or (DEFAULT_TRIALS if self.time_budget is None else MAX_TRIALS)

    def seconds(self) -> float:
        return math.inf if self.time_budget is None else duration(self.time_budget, "--time-budget")


def duration(given: str | float, flag: str) -> float:
    """In seconds, which is also what a bare number means."""
    text = str(given).strip()
    try:
        spelt = f"{text}s" if re.fullmatch(r"[\d.]+", text) else re.sub(r"d\b", "D", text.lower())
        seconds = pd.Timedelta(spelt).total_seconds()
    except ValueError:
        seconds = 0
    if not seconds > 0 or re.search(r"\dM\b", text):  # months, or minutes?
        raise InputError(f"{flag} must be a time such as 90s, 30m, 2h or 7d, not {text!r}.")
    return seconds


def checked_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise InputError(f"The name {name!r} must be at most 100 letters, digits, '_', '.' and '-'.")
    return name


@contextmanager
def only_one(name: str) -> Iterator[None]:
    """Refuse to run under a name that a live process on this machine is using."""
    lock = FileLock(home() / "locks" / name, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(
            f"Another process is running {name!r}. Wait for it, or choose another name."
        ) from None
    try:
        yield
    finally:
        lock.release()


def identity(*parts: object) -> str:
    """A digest of everything that must be the same for a name to resume."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def read_yaml(path: Location, what: str) -> dict[Any, Any]:
    written = read_bytes(path)
    try:
        content = yaml.load(written, _NoRepeatedKeys)
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"The {what} {path} is not valid YAML: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"The {what} {path} must map keys such as train.lr to their values.")
    return content


class _NoRepeatedKeys(yaml.SafeLoader):
    """YAML would let the later of two equal keys win silently."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [str(key.value) for key, _ in node.value]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"the key {repeated[0]} is given twice.")
        return super().construct_mapping(node, deep)


def _flat(nested: Mapping[Any, Any]) -> dict[str, object]:
    flat: dict[str, object] = {}
    for key, value in nested.items():
        inner = value.items() if isinstance(value, dict) else [(None, value)]
        flat |= {str(key) if name is None else f"{key}.{name}": leaf for name, leaf in inner}
    return flat
