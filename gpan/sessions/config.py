"""The `data.*` settings of session models."""

from dataclasses import dataclass

from gpan.cleaning.config import CleaningConfig
from gpan.core.config import setting


@dataclass(frozen=True)
class SessionDataConfig(CleaningConfig):
    """All but `validation` shape a raw log only: a benchmark comes prepared."""

    test: float = setting(0.1, at_least=0, below=1)
    test_days: float = setting(0.0, at_least=0)
    idle_minutes: float = setting(30.0, above=0)
    min_item_count: int = setting(1, at_least=1)
    event_types: str = setting("")

    @property
    def types(self) -> list[str]:
        """`view,cart`, or a config file's list, which arrives as its text."""
        return [kind for part in self.event_types.split(",") if (kind := part.strip(" []'\""))]
