"""The version that has the `champion` alias, with its model and what it was asked to be."""

from dataclasses import dataclass
from typing import Self

from gpan.core.errors import InputError
from gpan.core.learned import EventKeys, LearnedEvents
from gpan.recommender import Recommender
from gpan.serving.loading import load_recommender
from gpan.tracking.registry import CHOICES, Registry, Version
from gpan.tracking.store import ROLE
from gpan.workflows.retrain.carried_settings import CarriedSettings


@dataclass(frozen=True)
class Champion:
    version: Version
    saved: Recommender | None
    """None where its files were purged with its run."""
    choices: CarriedSettings | None

    @classmethod
    def of(cls, registry: Registry) -> Self | None:
        if not (version := registry.champion()):
            return None
        try:
            saved = load_recommender(f"models:/{registry.name}/{version.version}", patient=True)
        except InputError:
            if registry.run_of(version):
                raise
            saved = None
        choices = CarriedSettings.parse(version.tags[CHOICES]) if CHOICES in version.tags else None
        if saved and not choices:
            run = registry.run_of(version)
            searched = run is not None and run.data.tags.get(ROLE) in ("refit", "search")
            choices = CarriedSettings.inferred(
                saved.model.config, saved.trained_on["format"], searched=searched
            )
        return cls(version, saved, choices)

    @property
    def number(self) -> int:
        return int(self.version.version)

    def learned(self, events: EventKeys) -> LearnedEvents | None:
        """What it has learned, if that can be told of these `events`."""
        record = self.saved and self.saved.record
        return record.learned if record and record.learned.timed == events.timed else None
