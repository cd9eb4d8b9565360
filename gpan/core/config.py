"""A run's settings: frozen sections, changed only through flat `section.key` overrides."""

import json
import math
import operator
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields, replace
from typing import Any, ClassVar, Self, TypeVar, cast

from gpan.core.errors import InputError, unknown

Value = bool | int | float | str
V = TypeVar("V", bound=Value)

MEMBERS = "members"
OPTIMIZERS = ("adamw", "adam", "rmsprop")
_BOUNDS = {"at least": operator.ge, "above": operator.gt, "at most": operator.le, "below": operator.lt}
_TYPES: dict[str, type] = {"bool": bool, "int": int, "float": float, "str": str}
_KINDS: dict[type, str] = {bool: "true or false", int: "a whole number", float: "a number"}


def setting(
    default: V,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    choices: tuple[str, ...] = (),
) -> V:
    """A field of a section, with the values that it accepts."""
    limits = zip(_BOUNDS, (at_least, above, at_most, below), strict=True)
    bounds = {words: limit for words, limit in limits if limit is not None}
    return field(default=default, metadata={"bounds": bounds, "choices": choices})


@dataclass(frozen=True)
class ConfigSection:
    """One group of keys. Subclasses check combinations of values in `__post_init__`."""


@dataclass(frozen=True)
class TrainConfig(ConfigSection):
    """The `train.*` settings: optimiser, schedule and early stopping."""

    epochs: int = setting(3, at_least=1, at_most=10_000)
    batch_size: int = setting(512, at_least=1)
    min_steps: int = setting(0, at_least=0)
    lr: float = setting(4e-3, above=0)
    schedule: str = setting("linear", choices=("linear", "step"))
    lr_decay: float = setting(0.01, at_least=0, at_most=1)
    optimizer: str = setting("adamw", choices=OPTIMIZERS)
    l2: float = setting(0.05, at_least=0)
    table_rate: float = setting(3.0, above=0)
    patience: int = setting(2, at_least=1)
    precision: str = setting("auto", choices=("auto", "fp32", "bf16"))
    capture: bool = False
    update: bool = True
    min_bf16_dim: ClassVar[int] = 96
    """Narrower layers lose more to conversions than they gain from bf16."""


@dataclass(frozen=True)
class DataConfig(ConfigSection):
    """The `data.*` settings that every task has."""

    validation: float = setting(0.1, at_least=0, below=1)


@dataclass(frozen=True)
class Member:
    """A further network under a model's ranker: a model of the same task, on the same data."""

    model_class: type[Any]
    config: "RunConfig"


@dataclass(frozen=True)
class RunConfig:
    """All settings of a run: the model's name, a section each for model, training and data, and the seed."""

    name: str
    model: ConfigSection
    train: TrainConfig
    data: DataConfig
    seed: int = setting(0, at_least=0, below=2**32)
    task: str = ""
    """Empty unless the name has a model in several tasks, and this is not the first of them."""
    members: tuple[Member, ...] = ()

    @property
    def qualified_name(self) -> str:
        """The name that identifies the model's class in the catalog, such as `gat` or `topn/gat`."""
        return f"{self.task}/{self.name}" if self.task else self.name

    def flat(self) -> dict[str, Value]:
        """Every key with its value, as `override`, config files and MLflow spell them."""
        names: dict[str, Value] = {"model": self.name, **({"task": self.task} if self.task else {})}
        own = {key: getattr(owner, spec.name) for key, (owner, spec) in self._fields().items()}
        members = [
            {key: value for key, value in member.config.flat().items() if not key.startswith("data.")}
            for member in self.members
        ]
        return names | own | ({MEMBERS: json.dumps(members)} if members else {})

    def parse(self, key: str, value: object) -> Value:
        """`value`, or the text of one, as `key` takes it; an InputError if it does not."""
        known = self._fields()
        if key not in known:
            raise unknown(f"{self.name} key", key, known)
        return _checked(key, known[key][1], value)

    def override(self, overrides: Mapping[str, object]) -> Self:
        """A copy with these `section.key` values, each parsed and checked."""
        changes: dict[str, dict[str, Any]] = {"": {}, "model": {}, "train": {}, "data": {}}
        for key, value in overrides.items():
            if key == "task":
                if value != self.task:
                    raise InputError(f"These settings are for the task {value!r}. Give --task {value}.")
            elif key != "model":
                section, _, name = key.rpartition(".")
                parsed = self.parse(key, value)
                changes[section][name] = parsed
            elif value != self.name:
                raise InputError(f"These settings are for the model {value!r}, not {self.name!r}.")
        own = changes.pop("")
        return replace(self, **own, **{s: replace(getattr(self, s), **new) for s, new in changes.items()})

    def _fields(self) -> dict[str, tuple[object, Field[Any]]]:
        found: dict[str, tuple[object, Field[Any]]] = {"seed": (self, self.__dataclass_fields__["seed"])}
        for name in ("model", "train", "data"):
            section = getattr(self, name)
            found |= {f"{name}.{spec.name}": (section, spec) for spec in fields(section)}
        return found


def _checked(key: str, spec: Field[Any], value: object) -> Value:
    # Under `from __future__ import annotations`, a field's type is its name.
    kind, text = _TYPES.get(getattr(spec.type, "__name__", str(spec.type))), str(value).strip()
    if kind is None:
        raise InputError(f"{key} is declared as {spec.type}. A setting is a bool, an int, a float or a str.")
    if kind is str:
        choices = spec.metadata.get("choices")
        if choices and text.lower() not in choices:
            raise unknown(f"{key} value", text, choices)
        return text.lower() if choices else text
    try:
        number = {"true": 1.0, "false": 0.0}[text.lower()] if kind is bool else float(text)
    except (KeyError, ValueError):
        number = math.nan
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise InputError(f"{key} must be {_KINDS[kind]}, not {value!r}.")
    bounds = spec.metadata.get("bounds", {})
    if not all(_BOUNDS[words](number, limit) for words, limit in bounds.items()):
        wanted = " and ".join(f"{words} {limit}" for words, limit in bounds.items())
        raise InputError(f"{key} must be {wanted}, not {text}.")
    return cast(Value, kind(number))
