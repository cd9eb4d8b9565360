"""A command's data: read once, and split once for each set of `data.*` settings."""

from dataclasses import dataclass, field
from typing import Any

from gpan.core.config import DataConfig, RunConfig
from gpan.core.dataset import Dataset
from gpan.core.holdout import Holdout
from gpan.core.log import Log


@dataclass(frozen=True)
class DataSource:
    """A loaded log, and a cache of its train/validation/test splits by data config."""

    log: Log
    holdout: Holdout | None = None
    """In a retraining, how the log's test part was chosen."""
    _splits: dict[DataConfig, Dataset[Any]] = field(default_factory=dict)

    def split(self, config: RunConfig) -> Dataset[Any]:
        if config.data not in self._splits:
            self._splits[config.data] = self.log.split(config)
        return self._splits[config.data]
