"""The registered version that has the `champion` alias."""

from dataclasses import dataclass, replace
from typing import Self

from gpan.core.errors import InputError
from gpan.events.learned import EventKeys, LearnedEvents
from gpan.recommender import Recommender
from gpan.serving.loading import load_recommender
from gpan.tracking.registry import CHOICES, Registry, Version
from gpan.tracking.store import ROLE
from gpan.workflows.retrain.carried_settings import CarriedSettings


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

    def learned(self, events: EventKeys) -> LearnedEvents | None:
        """The events it was trained on; None if unrecorded, or if only they or only `events` have times."""
        saved = self.recommender
        if not (saved and saved.record and saved.record.learned.timed == events.timed):
            return None
        return replace(saved.record.learned, older_rules=saved.model.config.flat().get("data.rules") == 3)
