"""What a retraining carries over from its champion: the user's choices and a search's finds, no defaults."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Self

from gpan.catalog.models import configure, model_class
from gpan.core.config import RunConfig, Value
from gpan.core.errors import InputError
from gpan.workflows.request import Request

VALIDATION = "data.validation"
"""A retraining sets it: only a search has a validation part."""


@dataclass(frozen=True)
class CarriedSettings:
    model: str
    preset: str | None = None
    chosen: Mapping[str, Value] = field(default_factory=dict)
    """By the user. Another model takes those that it has."""
    tuned: Mapping[str, Value] = field(default_factory=dict)
    """For this model and preset alone: found by a search, or read from a config file that names the model."""

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(**json.loads(text))

    def __str__(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def inferred(cls, config: RunConfig, format: int, *, searched: bool) -> Self:
        """For a model that did not record them: whatever differs from the defaults of its `format`."""
        changed = _changes(configure(config.name, format=format), config)
        changed.pop(VALIDATION, None)
        if searched:  # its refit was given the cut that validation had chosen
            changed.pop("data.cut", None)
        tuned = {key: value for key, value in changed.items() if _is_models_own(key)}
        return cls(config.name, None, {k: v for k, v in changed.items() if k not in tuned}, tuned)

    def with_request(self, request: Request, *, search: bool) -> Self:
        """These choices, and tonight's. A search finds its settings afresh."""
        kind, filed, given = model_class(request.model), request.from_file(), request.given()
        name = configure(request.model).name
        preset = request.preset or (self.preset if name == self.model else None)
        start = configure(name, {"model": request.settings().get("model", name)}, preset)
        asked = {key: start.parse(key, value) for key, value in request.settings().items() if key != "model"}
        if asked.pop(VALIDATION, 0) and VALIDATION in given and not search:
            raise InputError(
                f"Retraining learns from all but the holdout. {VALIDATION} is for a search (--trials)."
            )
        replaced = {*asked, *kind.presets.get(request.preset or "", ())}
        chosen = {k: v for k, v in self.chosen.items() if k in start.flat() and k not in replaced}
        keeps_tuned = name == self.model and not (search or request.preset)
        tuned = {k: v for k, v in self.tuned.items() if keeps_tuned and k not in replaced}
        for key, value in asked.items():
            if key in given or "model" not in filed:
                chosen[key] = value
            elif value != start.flat()[key]:  # a file that names its model lists the defaults too
                (tuned if _is_models_own(key) else chosen)[key] = value
        return type(self)(name, preset, chosen, tuned)

    def with_search_results(self, start: RunConfig, winner: RunConfig) -> Self:
        found = {key: value for key, value in _changes(start, winner).items() if _is_models_own(key)}
        return replace(self, tuned={**self.tuned, **found})

    def config(self) -> RunConfig:
        return configure(self.model, {**self.chosen, **self.tuned}, self.preset)


def _changes(before: RunConfig, after: RunConfig) -> dict[str, Value]:
    return {key: value for key, value in after.flat().items() if value != before.flat()[key]}


def _is_models_own(key: str) -> bool:
    return key.startswith(("model.", "train."))
