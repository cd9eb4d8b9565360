"""The arguments of a command, validated before anything is started, and the data that they name."""

import re
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import pandas as pd

from gpan.catalog.data import Data, choose_model, model_for
from gpan.catalog.models import configure, model_class, short_name
from gpan.core.config import DataConfig, RunConfig
from gpan.core.dataset import FEATURE_COLUMNS, Dataset, digest_of_texts
from gpan.core.errors import InputError, unknown
from gpan.core.migrations import FORMAT
from gpan.core.task import Task
from gpan.distributed.parsing import load_log
from gpan.distributed.resources import Resources
from gpan.events.holdout import Holdout
from gpan.events.log import Log, UpdateData
from gpan.ingest.forgotten import Forgotten
from gpan.ingest.item_table import load_items
from gpan.items.catalogue import ItemCatalogue
from gpan.locations import read_yaml
from gpan.training.progress import Progress

D = TypeVar("D", Dataset[Any], UpdateData)
_NAME = re.compile(r"\w[\w.-]{0,99}")


@dataclass(frozen=True)
class DataSource:
    """A loaded log with its item table, and a cache of its train/validation/test splits by data config."""

    log: Log
    holdout: Holdout | None = None
    """In a retraining, how the log's test part was chosen."""
    items: ItemCatalogue | None = None
    _splits: dict[DataConfig, Dataset[Any]] = field(default_factory=dict)

    def split(self, config: RunConfig) -> Dataset[Any]:
        if config.data not in self._splits:
            self._splits[config.data] = self._split(config)
        return self._splits[config.data]

    def update(self, config: RunConfig) -> UpdateData | None:
        """`Log.update`, with the item table."""
        if not self.items:
            return self.log.update(config)
        update = self.log.update(config, self.items.listed)
        return update and _with_features(update, self.items.for_items(update.vocabularies["items"]))

    def _split(self, config: RunConfig) -> Dataset[Any]:
        if not self.items:
            return self.log.split(config)
        data = self.log.split(config, self.items.listed)
        items, report = self.items.for_items(data.vocabularies["items"]), data.report
        report = replace(
            report,
            fingerprint=digest_of_texts(report.fingerprint, items.digest),
            notes={**report.notes, **items.described(data.sizes["items"])},
        )
        return _with_features(replace(data, report=report), items)


def _with_features(data: D, items: ItemCatalogue) -> D:
    sizes = {**data.sizes, FEATURE_COLUMNS: len(items.features.widths)}
    return replace(data, sizes=sizes, features=items.features)


@dataclass(frozen=True)
class Request:
    """The arguments that `train`, `tune` and `study` share. Each is the flag of the same name."""

    model: str
    """Empty until `with_model`, if the user named none."""
    data: Data = "demo"
    test: Data | None = None
    columns: str | None = None
    items: Data | None = None
    overrides: Mapping[str, object] = field(default_factory=dict)
    config: str | Path | None = None
    preset: str | None = None
    seed: int | None = None
    goal: str | None = None
    metric: str | None = None
    workers: int = 1
    cpus: float | None = None
    gpus: float | None = None
    name: str | None = None
    out: str | Path | None = None
    storage: str | Path | None = None
    task_name: str | None = None
    """The flag --task."""
    base: RunConfig | None = None
    """A resolved config that replaces the settings above. A retraining passes it."""
    prepared: DataSource | None = None
    """Data that is already loaded, used in place of `data`. A retraining passes it."""
    format: int = FORMAT
    """The format whose defaults apply: an older one, for a run that was started with it."""

    def __post_init__(self) -> None:
        if not isinstance(self.overrides, Mapping):
            raise InputError(
                f"overrides must be a dict such as {{'train.epochs': 5}}, not {self.overrides!r}."
            )

    @property
    def task(self) -> Task[Any, Any]:
        return model_class(self.model).task

    @property
    def resources(self) -> Resources:
        return Resources(self.workers, self.cpus, self.gpus)

    def file_settings(self) -> dict[str, object]:
        """The settings in the --config file."""
        return _flatten_keys(read_yaml(self.config, "config file")) if self.config else {}

    def explicit_settings(self) -> dict[str, object]:
        """The settings given with --set, --seed and --goal."""
        flags = {"seed": self.seed, "data.goal": self.goal}
        return {**self.overrides, **{key: value for key, value in flags.items() if value is not None}}

    def settings(self) -> dict[str, object]:
        """What the user has set: the config file, then the overrides and the seed."""
        return self.file_settings() | self.explicit_settings()

    def with_model(self, progress: Progress, forgotten: Forgotten | None = None) -> Self:
        """`in_its_task`. Where neither the user nor a config file names a model, the data decides."""
        settings = self.settings()
        if model := self.model or settings.get("model"):
            return replace(self, model=str(model)).in_its_task()
        read = partial(load_log, self.data, columns=self.columns, forgotten=forgotten)
        model, reason = choose_model(self.data, self.columns, self.task_name, settings, read)
        progress.message(
            f"Chose {short_name(model)} for the task {model_class(model).task.name}, since {reason}."
        )
        return replace(self, model=model)

    def in_its_task(self, default: str | None = None) -> Self:
        """With the model's qualified name: by --task, a config file's task, the `default`, or the data."""
        task = self.task_name or self.settings().get("task") or default
        return replace(self, model=model_for(self.model, self.data, self.columns, task))

    def run_config(self) -> RunConfig:
        settings = self.settings()
        if (task := settings.pop("task", self.task.name)) != self.task.name:
            raise InputError(f"These settings are for the task {task!r}, not {self.task.name!r}.")
        return self.base or configure(self.model, settings, self.preset, self.format)

    def objective(self) -> str:
        """The validation metric that selects the best epoch or trial, in its canonical spelling."""
        metric = (self.metric or self.task.metric).lower().replace("@", "_at_")
        if metric.startswith("test/"):
            raise InputError(
                f"Test data decides nothing: optimise {metric.replace('test/', 'val/')} instead."
            )
        metric = metric if "/" in metric else f"val/{metric}"
        if metric not in self.task.objectives:
            raise unknown("metric", metric, self.task.objectives)
        return metric

    def source(self, config: RunConfig) -> DataSource:
        if self.prepared:
            return self.prepared
        log = load_log(self.data, config, test=self.test, columns=self.columns)
        return DataSource(log, items=self.item_table(log, config))

    def item_table(self, log: Log, config: RunConfig) -> ItemCatalogue | None:
        """The table that --items names, read for the items of `log`."""
        rules = int(config.flat().get("data.rules", FORMAT))
        return load_items(self.items, log, self.data, self.columns, rules)

    def run_name(self, prefix: str | None = None) -> str:
        """The name given with --name, or else a new unique one."""
        if self.name is None:
            prefix = prefix or short_name(self.model).lower()
            return f"{prefix}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        return validate_name(self.name)


def parse_duration(value: str | float, flag: str) -> float:
    """A duration such as 90s, 30m or 7d, in seconds. A bare number means seconds."""
    text = str(value).strip()
    try:
        normalized = f"{text}s" if re.fullmatch(r"[\d.]+", text) else re.sub(r"d\b", "D", text.lower())
        seconds = pd.Timedelta(normalized).total_seconds()
    except ValueError:
        seconds = 0
    if not seconds > 0 or re.search(r"\dM\b", text):  # "M" could mean months or minutes
        raise InputError(f"{flag} must be a time such as 90s, 30m, 2h or 7d, not {text!r}.")
    return seconds


def parse_age(value: str, flag: str) -> float:
    """`parse_duration` for a span of the log, where 90 would be seconds and was surely meant as days."""
    if not re.search("[a-zA-Z]", str(value)):
        raise InputError(f"{flag} needs a unit, as in {value}d or {value}h.")
    return parse_duration(value, flag)


def validate_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise InputError(f"The name {name!r} must be at most 100 letters, digits, '_', '.' and '-'.")
    return name


def _flatten_keys(nested: Mapping[Any, Any]) -> dict[str, object]:
    """Flatten one level of nesting into dotted keys: {'train': {'lr': 1}} becomes {'train.lr': 1}."""
    flat: dict[str, object] = {}
    for key, value in nested.items():
        inner = value.items() if isinstance(value, dict) else [(None, value)]
        flat |= {str(key) if name is None else f"{key}.{name}": leaf for name, leaf in inner}
    return flat
