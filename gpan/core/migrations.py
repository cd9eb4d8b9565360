"""The one table of how settings have changed, for stored models, runs, searches, studies and champions."""

from collections.abc import Mapping
from dataclasses import dataclass

from gpan.core.config import RunConfig, Value

FORMAT = 4
"""The version of what this release stores: a model's `gpan_format`, and a run's tag `gpan.format`."""


@dataclass(frozen=True)
class Change:
    """A key that a format added, or whose default it changed."""

    format: int
    key: str
    before: Value
    """The value that gives the behaviour of the formats before it."""
    added: bool = True
    model: str | None = None
    """The one model that it concerns, if not every model that has the key."""

    def concerns(self, settings: Mapping[str, object]) -> bool:
        return self.key in settings and self.model in (None, settings.get("model"))


_FORMAT_2_TRAINING: dict[str, Value] = {
    "model.dim": 100,
    "model.window": 30,
    "train.epochs": 3,
    "train.batch_size": 512,
    "train.lr": 4e-3,
    "train.table_rate": 3.0,
    "train.optimizer": "adamw",
    "train.l2": 0.05,
    "train.negatives": 2048,
}
_FORMAT_2_DEFAULTS: dict[str, dict[str, Value]] = {
    "gpan": _FORMAT_2_TRAINING | {"model.heads": 4, "model.dropout": 0.2, "model.cosine": 12.0},
    "gru4rec": _FORMAT_2_TRAINING | {"model.dropout": 0.25, "model.cosine": 0.0},
}
CHANGES = (
    Change(2, "model.blend", False, model="gpan"),
    Change(2, "model.read_out", "sum", model="gpan"),
    Change(3, "data.min_item_count", 5, added=False),
    Change(3, "data.missing_ids", "keep"),
    Change(3, "data.max_bad_rows", 0.05),  # what earlier formats read at all had no bad row
    Change(3, "data.duplicates", "keep"),
    Change(3, "data.stray_times", "keep"),
    Change(3, "data.bots", "keep"),
    Change(3, "data.max_share", 1.0),
    Change(3, "data.scale", "any"),
    Change(3, "data.split", "time"),
    Change(3, "model.repeat_unknown", False),
    Change(3, "model.shortlist", False),
    Change(3, "train.update", False),
    Change(3, "model.ranking", False),
    Change(3, "data.sample_validation", False),
    Change(3, "train.min_steps", 0),
    Change(3, "train.sampler", "uniform"),
    Change(3, "train.sampler_power", 0.3),  # the uniform sampler does not read it
    Change(3, "data.event_weights", ""),
    Change(3, "model.tied", False, model="gru4rec"),
    *(
        Change(3, key, before, added=False, model=model)
        for model, old in _FORMAT_2_DEFAULTS.items()
        for key, before in old.items()
    ),
    Change(4, "data.rules", 3),
    Change(4, "data.goal", ""),
    Change(4, "train.capture", False),
    *(Change(4, "train.negatives", 512, added=False, model=model) for model in ("gat", "gcn")),
    Change(4, "train.negatives", 1024, added=False, model="gpan"),
    Change(4, "model.dim", 48, added=False, model="gpan"),
)


def defaults_of_format(defaults: RunConfig, format: int) -> RunConfig:
    """A model's `defaults` as they were in `format`. A stored config is these, overridden by its own keys."""
    now = defaults.flat()
    later = [change for change in reversed(CHANGES) if change.format > format and change.concerns(now)]
    return defaults.override({change.key: change.before for change in later})


def without_implied(settings: Mapping[str, Value]) -> dict[str, Value]:
    """`settings` without the added keys that have their old values, so that an old run keeps its digest."""
    implied = {c.key for c in CHANGES if c.added and c.concerns(settings) and settings[c.key] == c.before}
    return {key: value for key, value in settings.items() if key not in implied}
