"""What the logs of users' events share, with ratings or without."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpan.core.config import RunConfig
from gpan.core.dataset import fingerprint, splitmix64
from gpan.core.errors import InputError
from gpan.events.encoding import fingerprinted
from gpan.events.events import Events
from gpan.events.log import Log
from gpan.events.splits import start_of_group
from gpan.tasks.ratings.config import UserDataConfig


@dataclass(frozen=True)
class UserLog(Log):
    """A log whose events belong to users. `data.validation` is a share of its `rows`."""

    def with_test(
        self, train: NDArray[np.bool_], test: NDArray[np.bool_], positions: NDArray[np.int64]
    ) -> Self:
        notes = {**self.notes, "split": f"{len(positions):,} {self.noun} are held out"}
        return replace(super().with_test(train, test, positions), notes=notes)

    @cached_property
    def _timeline(self) -> NDArray[np.int64]:
        ties = self.rows.columns["moment"] if "moment" in self.rows.columns else self.rows.pairs()
        return np.lexsort((ties, self.rows.timestamps))

    def _validation_start(self, config: RunConfig) -> int:
        return start_of_group(self.past, len(self.past) - round(config.data.validation * len(self.rows)))

    def _left_out(self, events: Events, edge: int, config: RunConfig) -> dict[str, NDArray[np.int64]]:
        """What a smaller `data.sparsity` removes, a larger one removes too."""
        if not (count := round(data_config(config).sparsity * edge)):
            return {}
        return {"removed by data.sparsity": np.argsort(splitmix64(events[:edge].pairs()))[:count]}

    def _liked(self, config: RunConfig) -> float:
        """The lowest liked rating."""
        if "rating" not in self.rows.columns:
            return 1.0
        ratings = (self.past or self.test).ratings
        return data_config(config).liked_from(float(ratings.min()), float(ratings.max()))

    def _check(self, train: Events, val: Events, config: RunConfig) -> None:
        data = data_config(config)
        splits = {"test": (self.test, ""), "train": (train, ", or lower data.validation or data.sparsity")}
        if data.validation:
            splits["validation"] = val, ", or raise data.validation"
        for name, (split, remedy) in splits.items():
            if not split:
                raise InputError(
                    f"{self.name}: the {name} part is empty after splitting {len(self.rows):,} {self.noun} "
                    f"with data.validation={data.validation} and data.sparsity={data.sparsity}. "
                    f"Give more {self.noun}{remedy}."
                )


def users_events(events: Events, *roles: str) -> Events:
    """`events` with only the columns that all users' logs read and these `roles`, and their ids as text."""
    kept = ("user", "item", "time", "rating", "weight", "goal", *roles)
    columns = {role: column for role, column in events.columns.items() if role in kept}
    if events.times is None:
        columns["row"] = np.arange(len(events))
    return replace(events, columns=columns, owner_ids=pd.Index(events.owner_texts(), dtype=object))


def repeated(keys: NDArray[Any], *, keep_last: bool = False) -> NDArray[np.bool_]:
    """For each key, whether an equal one comes before it or, with `keep_last`, after it."""
    return np.asarray(pd.Index(keys).duplicated("last" if keep_last else "first"))


def digest_of(parts: Sequence[Events]) -> str:
    """The fingerprint of some events."""
    columns = (
        column
        for own in parts
        for column in (
            own.pairs(),
            own.ratings + 0.0,
            own.times,
            own.columns.get("weight"),
            *fingerprinted(own),
        )
    )
    return fingerprint(*(column for column in columns if column is not None))


def data_config(config: RunConfig) -> UserDataConfig:
    assert isinstance(config.data, UserDataConfig)
    return config.data
