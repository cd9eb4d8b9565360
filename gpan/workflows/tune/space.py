"""Search space files: YAML that maps a config key to a range or to choices."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from gpan.core.config import RunConfig, Value
from gpan.core.errors import InputError, unknown
from gpan.locations import Location
from gpan.workflows.tune.default_space import space_entries

Space = dict[str, BaseDistribution]

_SYNTAX_HINT = "Write {low: A, high: B}, with log: true or step: S if you like, or {choices: [A, B]}."


def read_space(given: Location | Mapping[str, Any] | None, config: RunConfig) -> Space:
    """Optuna's distributions for a file, a dict, or with None the model's default space."""
    space, path = {}, given if isinstance(given, str | Path) else f"of {config.name}"
    for key, entry in space_entries(given, config.qualified_name).items():
        try:
            space[key] = _distribution(
                str(key), {"choices": entry} if isinstance(entry, list) else entry, config
            )
        except ValueError as error:  # an InputError, or Optuna's own
            raise InputError(f"In the search space {path}, at {key}: {error}") from error
    if not space:
        raise InputError(f"The search space {path} is empty. {_SYNTAX_HINT}")
    return space


def contains(values: BaseDistribution, value: Value) -> bool:
    if isinstance(values, CategoricalDistribution):
        return value in values.choices
    assert isinstance(values, FloatDistribution | IntDistribution)
    steps = (float(value) - values.low) / values.step if values.step else 0
    return values.low <= float(value) <= values.high and abs(steps - round(steps)) < 1e-8


def size_of(space: Space) -> float:
    """How many configs it holds; infinite with a continuous range."""

    def count(values: BaseDistribution) -> float:
        if isinstance(values, CategoricalDistribution):
            return len(values.choices)
        assert isinstance(values, FloatDistribution | IntDistribution)
        return round((values.high - values.low) / values.step) + 1 if values.step else math.inf

    return math.prod(map(count, space.values()))


def _distribution(key: str, entry: Any, config: RunConfig) -> BaseDistribution:
    if key == "seed":
        raise InputError("a lucky seed is no gain, so only model.*, train.* and data.* keys can be searched.")
    if key in ("model", "train", "data"):
        raise InputError(f"write each key in full, as {key}.NAME.")
    default = config.parse(key, config.flat().get(key))
    if not isinstance(entry, Mapping):
        raise InputError(f"{entry!r} is not a range. {_SYNTAX_HINT} Fix a value with --set.")
    for field in entry:
        if field not in (fields := ("low", "high", "log", "step", "choices")):
            raise unknown("field", str(field), fields)
    if set(entry) == {"choices"} and isinstance(entry["choices"], list) and entry["choices"]:
        choices = [config.parse(key, choice) for choice in entry["choices"]]
        return CategoricalDistribution(tuple(dict.fromkeys(choices)))
    if (
        "choices" in entry
        or not {"low", "high"} <= set(entry)
        or not isinstance(entry.get("log", False), bool)
    ):
        raise InputError(_SYNTAX_HINT)
    if key.startswith("data."):
        raise InputError(
            "each value of a data.* key needs its own copy of the data. Write {choices: [A, B]}."
        )
    if isinstance(default, bool | str):
        raise InputError("this key is not a number. Write {choices: [A, B]}.")
    low, high = (float(config.parse(key, entry[end])) for end in ("low", "high"))
    step = float(str(entry["step"])) if "step" in entry else None
    if isinstance(default, float):
        return FloatDistribution(low, high, entry.get("log", False), step)
    if step is not None and not step.is_integer():
        raise InputError(f"the step must be a whole number, not {step}.")
    return IntDistribution(int(low), int(high), entry.get("log", False), 1 if step is None else int(step))
