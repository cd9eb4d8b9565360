"""The version that has the `champion` alias, and the settings that a retraining inherits from it."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Self

from gpan.catalog.models import configure, model_class
from gpan.core.config import MEMBERS, RunConfig, Value
from gpan.core.errors import InputError
from gpan.events.learned import EventKeys, LearnedEvents
from gpan.recommender import Recommender
from gpan.serving.loading import load_recommender
from gpan.tracking.registry import CHOICES, Registry, Version
from gpan.tracking.store import ROLE
from gpan.workflows.request import Request

NAMES = ("model", "task")
"""The keys of a config that say whose settings the others are."""
EPOCHS, WIDTH, HEADS = "train.epochs", "model.dim", "model.heads"
VALIDATION = "data.validation"
"""A retraining sets it: only a search has a validation part."""


@dataclass(frozen=True)
class CarriedSettings:
    """A model's non-default settings, stored as JSON in a tag of its registered version."""

    model: str
    preset: str | None = None
    chosen: Mapping[str, Value] = field(default_factory=dict)
    """Set by the user. A different model inherits those keys that it also has."""
    tuned: Mapping[str, Value] = field(default_factory=dict)
    """For this model and preset alone: found by a search, or read from a config file that names the model."""
    refit_epochs: int | None = None
    """Where the last search's winner was best cut short. A new search begins at full length again."""
    columns: str | None = None
    """The flag --columns."""

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(**json.loads(text))

    def __str__(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def inferred(cls, config: RunConfig, format: int, *, searched: bool) -> Self:
        """Infer them for a model that recorded none, as whatever differs from the defaults of `format`."""
        changed = _changes(configure(config.qualified_name, format=format), config)
        changed.pop(VALIDATION, None)
        if searched:  # its refit was given the cut that validation had chosen
            changed.pop("data.cut", None)
        tuned = {key: value for key, value in changed.items() if _is_hyperparameter(key)}
        return cls(config.qualified_name, None, {k: v for k, v in changed.items() if k not in tuned}, tuned)

    def with_request(self, request: Request, *, search: bool) -> Self:
        """These settings, overridden by the request's. A new search starts from the tuned ones."""
        from_file, explicit = request.file_settings(), request.explicit_settings()
        name = configure(request.model).qualified_name
        preset = request.preset or (self.preset if name == self.model else None)
        given = request.settings()
        members = given.pop(MEMBERS, None)
        start = configure(name, preset=preset).override(
            {key: given.pop(key) for key in NAMES if key in given}
        )
        requested = {key: start.parse(key, value) for key, value in given.items()}
        if requested.pop(VALIDATION, 0) and VALIDATION in explicit and not search:
            raise InputError(
                f"Retraining learns from all but the holdout. {VALIDATION} is for a search (--trials)."
            )
        replaced = {*requested, *model_class(request.model).presets.get(request.preset or "", ())}
        chosen = {k: v for k, v in self.chosen.items() if k in start.flat() and k not in replaced}
        keeps_tuned = name == self.model and not request.preset
        tuned = {k: v for k, v in self.tuned.items() if keeps_tuned and k not in replaced}
        for key, value in requested.items():
            if key in explicit or "model" not in from_file:
                chosen[key] = value
            elif value != start.flat()[key]:  # a file that names its model lists the defaults too
                (tuned if _is_hyperparameter(key) else chosen)[key] = value
        if members is not None:
            tuned[MEMBERS] = str(members)
        if search:  # it chooses them anew
            tuned.pop(MEMBERS, None)
        keeps_length = keeps_tuned and not search and EPOCHS not in replaced
        epochs = self.refit_epochs if keeps_length else None
        return type(self)(name, preset, chosen, tuned, epochs, request.columns)

    def with_search_results(self, start: RunConfig, winner: RunConfig, refit: RunConfig) -> Self:
        searched = {key: value for key, value in _changes(start, winner).items() if _is_hyperparameter(key)}
        epochs = refit.train.epochs if refit.train.epochs != winner.train.epochs else None
        return replace(self, tuned={**self.tuned, **searched}, refit_epochs=epochs)

    def config(self, defaults: Mapping[str, Value]) -> RunConfig:
        length = {EPOCHS: self.refit_epochs} if self.refit_epochs else {}
        return configure(self.model, {**defaults, **self.chosen, **self.tuned, **length}, self.preset)


def _changes(before: RunConfig, after: RunConfig) -> dict[str, Value]:
    return {key: value for key, value in after.flat().items() if value != before.flat().get(key)}


def _is_hyperparameter(key: str) -> bool:
    return key.startswith(("model.", "train.", MEMBERS))


@dataclass(frozen=True)
class Champion:
    """The champion's registry version, its loaded model, and the settings that a retraining inherits."""

    version: Version
    recommender: Recommender | None
    """None where its files were purged with its run."""
    settings: CarriedSettings | None

    @classmethod
    def of(cls, registry: Registry) -> Self | None:
        """Load the registry's champion, or return None if it has none."""
        if not (version := registry.champion()):
            return None
        try:
            recommender = load_recommender(f"models:/{registry.name}/{version.version}", wait_for_store=True)
        except InputError:
            if registry.run_of(version):
                raise
            recommender = None
        settings = CarriedSettings.parse(version.tags[CHOICES]) if CHOICES in version.tags else None
        if recommender and not settings:
            run = registry.run_of(version)
            searched = run is not None and run.data.tags.get(ROLE) in ("refit", "search")
            settings = CarriedSettings.inferred(
                recommender.model.config, recommender.trained_on["format"], searched=searched
            )
        return cls(version, recommender, settings)

    @property
    def number(self) -> int:
        return int(self.version.version)

    def width_for(self, settings: CarriedSettings, is_warm: bool) -> dict[str, Value]:
        """Its width, if a default that has since changed would not fit its weights, or its heads."""
        if not (
            self.recommender and self.settings and (is_warm or HEADS in {*settings.chosen, *settings.tuned})
        ):
            return {}
        is_same = (settings.model, settings.preset) == (self.settings.model, self.settings.preset)
        own = self.recommender.model.config.flat()
        return {WIDTH: own[WIDTH]} if is_same and WIDTH in own else {}

    def learned(self, events: EventKeys) -> LearnedEvents | None:
        """The events it was trained on; None if unrecorded, or if only they or only `events` have times."""
        saved = self.recommender
        if not (saved and saved.record and saved.record.learned.timed == events.timed):
            return None
        return replace(saved.record.learned, older_rules=saved.model.config.flat().get("data.rules") == 3)
