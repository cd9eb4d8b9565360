"""The `data.*` settings of the task `topn`."""

from dataclasses import dataclass

from gpan.core.config import setting
from gpan.events.cleaning.config import AUTO, DROP, KEEP
from gpan.tasks.ratings.config import UserDataConfig


@dataclass(frozen=True)
class ListDataConfig(UserDataConfig):
    """Adds how the events are split, and whether a user's return to an item is an event."""

    split: str = setting(AUTO, choices=(AUTO, "time", "user", "last", "random"))
    repeats: str = setting(AUTO, choices=(AUTO, KEEP, DROP))
    event_types: str = setting("")
    event_weights: str = setting("")
    goal: str = setting("")
