"""A command's data: read once, and split once for each set of `data.*` settings."""

from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from gpan.core.config import DataConfig, RunConfig
from gpan.core.dataset import FEATURE_COLUMNS, Dataset, digest_of_texts
from gpan.events.holdout import Holdout
from gpan.events.log import Log, UpdateData
from gpan.items.catalogue import ItemCatalogue

D = TypeVar("D", Dataset[Any], UpdateData)


@dataclass(frozen=True)
class DataSource:
    """A loaded log with its item table, and a cache of its train/validation/test splits by data config."""

    log: Log
    holdout: Holdout | None = None
    """In a retraining, how the log's test part was chosen."""
    items: ItemCatalogue | None = None
    _splits: dict[DataConfig, Dataset[Any]] = field(default_factory=dict)

    def split(self, config: RunConfig) -> Dataset[Any]:
        if config.data not in self._splits:
            self._splits[config.data] = self._split(config)
        return self._splits[config.data]

    def update(self, config: RunConfig) -> UpdateData | None:
        """`Log.update`, with the item table."""
        if not self.items:
            return self.log.update(config)
        update = self.log.update(config, self.items.listed)
        return update and _with_features(update, self.items.for_items(update.vocabularies["items"]))

    def _split(self, config: RunConfig) -> Dataset[Any]:
        if not self.items:
            return self.log.split(config)
        data = self.log.split(config, self.items.listed)
        items, report = self.items.for_items(data.vocabularies["items"]), data.report
        report = replace(
            report,
            fingerprint=digest_of_texts(report.fingerprint, items.digest),
            notes={**report.notes, **items.described(data.sizes["items"])},
        )
        return _with_features(replace(data, report=report), items)


def _with_features(data: D, items: ItemCatalogue) -> D:
    sizes = {**data.sizes, FEATURE_COLUMNS: len(items.features.widths)}
    return replace(data, sizes=sizes, features=items.features)
