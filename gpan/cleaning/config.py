"""The settings that every task has for a user's own log."""

from dataclasses import dataclass

from gpan.core.config import DataConfig, setting

DROP, KEEP, AUTO = "drop", "keep", "auto"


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
