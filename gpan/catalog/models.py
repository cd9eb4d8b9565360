"""From a name to its task, its model class and its default config."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any, cast

import gpan.catalog.plugins as plugins
from gpan.catalog.names import CLASSES, TASKS, qualified, tasks_of
from gpan.catalog.plugins import running_digest
from gpan.core.config import MEMBERS, Member, RunConfig
from gpan.core.errors import InputError, unknown
from gpan.core.migrations import FORMAT, defaults_of_format
from gpan.core.model import Model
from gpan.core.task import Task
from gpan.events.log import EventTask

DEFAULT_PRESET = "default"
"""The preset without overrides. In a retraining it takes the place of the champion's preset."""


def task_named(name: str) -> EventTask[Any, Any]:
    if name.lower() not in TASKS:
        raise unknown("task", name, TASKS)
    return cast(EventTask[Any, Any], resolve_name(TASKS[name.lower()]))


def model_name(model: str | type[Model[Any]]) -> str:
    """The name of a model that the user asks for. Their own class is imported, and trusted from now on."""
    if isinstance(model, str) and not plugins.is_import_path(model):
        return model.lower()
    path = model if isinstance(model, str) else plugins.import_path(model)
    built_in = {own: name for name, own in CLASSES.items()}
    return built_in.get(path) or plugins.register(model)


def model_class(name: str) -> type[Model[Any]]:
    """The class behind a name. The name may come from a stored file, so it imports only trusted code."""
    if plugins.is_import_path(name):
        own = plugins.trusted_class(name)
        running_digest(own)  # before its files can change
        return own
    if name.lower() not in CLASSES:
        known = dict.fromkeys(map(short_name, CLASSES))
        raise InputError(f"{unknown('model', name, known)} A class of your own is package.module:Class.")
    return cast(type[Model[Any]], resolve_name(CLASSES[name.lower()]))


def in_task(name: str, task: object) -> str:
    """The qualified name of `task`'s model `name`. Without a task, `name` as it is."""
    if not task:
        return name
    wanted, own = task_named(str(task)).name, plugins.is_import_path(name)
    tasks = [] if own else tasks_of(short_name(name).lower())
    if wanted in tasks:
        return qualified(short_name(name).lower(), wanted)
    if model_class(name).task.name != wanted:
        offered = " or ".join(tasks or [model_class(name).task.name])
        raise InputError(f"{short_name(name)} is a model for {offered}, and not for {wanted}.")
    return name


def task_of(settings: Mapping[str, object]) -> Task[Any, Any]:
    """The task of a config in its flat form."""
    return model_class(in_task(str(settings["model"]), settings.get("task"))).task


def short_name(name: str) -> str:
    """`Mine` for `shop.models:Mine` and `gat` for `topn/gat`, where a name must fit a run or a table."""
    return re.split("[:./]", name)[-1]


def configure(
    name: str, overrides: Mapping[str, object] | None = None, preset: str | None = None, format: int = FORMAT
) -> RunConfig:
    """The model's defaults as of `format`, then the preset, then `overrides`."""
    overrides = dict(overrides or {})
    model = model_class(name := in_task(name, overrides.pop("task", None)))
    presets = {DEFAULT_PRESET: {}, **model.presets}
    if preset and preset not in presets:
        raise unknown(f"{name} preset", preset, presets)
    task, _, plain = (name if plugins.is_import_path(name) else name.lower()).rpartition("/")
    defaults = defaults_of_format(replace(model.defaults, name=plain, task=task), format)
    members = overrides.pop(MEMBERS, "[]")
    config = defaults.override({**presets[preset or DEFAULT_PRESET], **overrides})
    try:
        others = [configure(own["model"], own, format=format) for own in json.loads(str(members))]
    except (json.JSONDecodeError, KeyError, TypeError):
        raise InputError(f"{MEMBERS} must be a JSON list of settings, each with its model.") from None
    return with_members(config, others) if others else config


def with_members(config: RunConfig, others: Iterable[RunConfig]) -> RunConfig:
    """`config` with the networks of the `others` under its ranker."""
    task = model_class(config.qualified_name).task
    members = []
    for own in others:
        own_class = model_class(own.qualified_name)
        if own_class.task is not task:
            raise InputError(f"The member {own.name} is not a model for {task.name}.")
        members.append(Member(own_class, replace(own, data=own_class.defaults.data, members=())))
    return replace(config, members=tuple(members))
