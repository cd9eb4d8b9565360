"""Reads the YAML files of settings and search spaces."""

from collections.abc import Mapping
from typing import Any

import yaml

from gpan.core.errors import InputError
from gpan.locations import Location, read_bytes


def read_yaml(path: Location, what: str) -> dict[Any, Any]:
    """Read a YAML mapping from a path or URL. `what` names the file in error messages."""
    raw = read_bytes(path)
    try:
        content = yaml.load(raw, _UniqueKeyLoader)
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"The {what} {path} is not valid YAML: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"The {what} {path} must map keys such as train.lr to their values.")
    return content


class _UniqueKeyLoader(yaml.SafeLoader):
    """A YAML loader that rejects duplicate keys; by default the later one would silently win."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [str(key.value) for key, _ in node.value]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"the key {repeated[0]} is given twice.")
        return super().construct_mapping(node, deep)


def flatten_keys(nested: Mapping[Any, Any]) -> dict[str, object]:
    """Flatten one level of nesting into dotted keys: {'train': {'lr': 1}} becomes {'train.lr': 1}."""
    flat: dict[str, object] = {}
    for key, value in nested.items():
        inner = value.items() if isinstance(value, dict) else [(None, value)]
        flat |= {str(key) if name is None else f"{key}.{name}": leaf for name, leaf in inner}
    return flat
