"""From a name to its task, its model class and its default config."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any, cast

import gpan.catalog.plugins as plugins
from gpan.catalog.names import MODELS, TASKS
from gpan.core.config import RunConfig
from gpan.core.errors import InputError, unknown
from gpan.core.migrations import FORMAT, defaults_of_format
from gpan.core.model import Model
from gpan.core.task import Task

DEFAULT_PRESET = "default"
"""The preset without overrides. In a retraining it takes the place of the champion's preset."""


def task_named(name: str) -> Task[Any, Any]:
    if name.lower() not in TASKS:
        raise unknown("task", name, TASKS)
    return cast(Task[Any, Any], resolve_name(TASKS[name.lower()]))


def model_name(model: str | type[Model[Any]]) -> str:
    """The name of a model that the user asks for. Their own class is imported, and trusted from now on."""
    if isinstance(model, str) and not plugins.is_import_path(model):
        return model.lower()
    path = model if isinstance(model, str) else plugins.import_path(model)
    built_in = {own: name for models in MODELS.values() for name, own in models.items()}
    return built_in.get(path) or plugins.register(model)


def model_class(name: str) -> type[Model[Any]]:
    """The class behind a name. The name may come from a stored file, so it imports only trusted code."""
    if plugins.is_import_path(name):
        return plugins.trusted_class(name)
    paths = {own: path for models in reversed(MODELS.values()) for own, path in models.items()}
    if name.lower() not in paths:
        raise InputError(f"{unknown('model', name, paths)} A class of your own is package.module:Class.")
    return cast(type[Model[Any]], resolve_name(paths[name.lower()]))


def short_name(name: str) -> str:
    """`Mine` for `shop.models:Mine`, where a name must fit a run or a table."""
    return re.split("[:.]", name)[-1]


def configure(
    name: str, overrides: Mapping[str, object] | None = None, preset: str | None = None, format: int = FORMAT
) -> RunConfig:
    """The model's defaults as of `format`, then the preset, then `overrides`."""
    model = model_class(name)
    presets = {DEFAULT_PRESET: {}, **model.presets}
    if preset and preset not in presets:
        raise unknown(f"{name} preset", preset, presets)
    defaults = replace(model.defaults, name=name) if plugins.is_import_path(name) else model.defaults
    return defaults_of_format(defaults, format).override(
        {**presets[preset or DEFAULT_PRESET], **(overrides or {})}
    )
