"""The search space that a model has by default."""

from collections.abc import Mapping
from typing import Any

import yaml

from gpan.catalog.models import configure, model_class
from gpan.catalog.plugins import is_import_path
from gpan.core.errors import InputError
from gpan.core.version import PACKAGE
from gpan.locations import Location, read_yaml


def default_space_text(model: str) -> str:
    """A model's default space as YAML: its file in search_spaces/, else its class's `search_space`."""
    for folder in () if is_import_path(model) else (PACKAGE, PACKAGE.parent):  # in a wheel, in a checkout
        if (path := folder / "search_spaces" / f"{configure(model).qualified_name}.yaml").is_file():
            return path.read_text()
    if not (space := model_class(model).search_space):
        name = configure(model).name
        raise InputError(f"{name} has nothing to tune. Run `gpan train {name}`, or give --space FILE.")
    return yaml.safe_dump(
        {key: dict(entry) for key, entry in space.items()}, default_flow_style=None, sort_keys=False
    )


def space_entries(given: Location | Mapping[str, Any] | None, model: str) -> dict[str, Any]:
    """The entries of a search space file, of a dict of the same form, or of the model's default."""
    if isinstance(given, Mapping):
        return dict(given)
    return read_yaml(given, "search space") if given else dict(yaml.safe_load(default_space_text(model)))
