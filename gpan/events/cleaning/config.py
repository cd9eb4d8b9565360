"""The settings that every task has for a user's own log."""

import re
from contextlib import suppress
from dataclasses import dataclass

from gpan.core.config import DataConfig, setting
from gpan.core.errors import InputError

DROP, KEEP, AUTO = "drop", "keep", "auto"
MIN_WEIGHT, MAX_WEIGHT = 0.001, 1000


@dataclass(frozen=True)
class CleaningConfig(DataConfig):
    """The `data.*` settings of the cleaning rules."""

    rules: int = setting(4, at_least=3, at_most=4)
    """The format whose rules read and clean the log. A stored run keeps its own, and so its data."""
    missing_ids: str = setting(DROP, choices=(DROP, KEEP))
    max_bad_rows: float = setting(0.05, at_least=0, at_most=1)
    stray_times: str = setting(AUTO, choices=(AUTO, DROP, KEEP))
    duplicates: str = setting(DROP, choices=(DROP, KEEP))
    bots: str = setting(DROP, choices=(DROP, KEEP))
    max_share: float = setting(0.02, above=0, at_most=1)

    def __post_init__(self) -> None:
        parse_event_weights(getattr(self, "event_weights", ""))

    @property
    def types(self) -> list[str]:
        """Those of a task's `event_types`: `view,cart`, or a config file's list, which arrives as text."""
        parts = getattr(self, "event_types", "").split(",")
        return [kind for part in parts if (kind := part.strip(" []'\""))]

    @property
    def goal_type(self) -> str:
        """A task's `goal`, as types are spelt; or empty."""
        return str(getattr(self, "goal", "")).lower()

    @property
    def weights(self) -> dict[str, float]:
        """How much each type counts, by a task's `event_weights`. Any other counts 1."""
        return parse_event_weights(getattr(self, "event_weights", ""))


def parse_event_weights(text: str) -> dict[str, float]:
    """From `purchase=5,cart=2`, or from a dict or a config file's mapping, which arrives as its text."""
    weights: dict[str, float] = {}
    for entry in filter(str.strip, text.strip(" {}").split(",")):
        kind, weight = "", 0.0
        if found := re.fullmatch(r"(.+)[=:]([^=:]+)", entry):
            with suppress(ValueError):
                kind, weight = found[1].strip(" '\"").lower(), float(found[2])
        if not kind or kind in weights or not MIN_WEIGHT <= weight <= MAX_WEIGHT:
            raise InputError(
                f"data.event_weights names each type once, with a weight from {MIN_WEIGHT} to {MAX_WEIGHT:,},"
                f" as in purchase=5,cart=2; not {entry.strip()!r}. To drop a type, use data.event_types."
            )
        weights[kind] = weight
    return weights
