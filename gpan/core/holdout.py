"""Data cut for retraining: the latest examples are the test part, and all before them is trained on."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import pandas as pd

from gpan.core.config import RunConfig
from gpan.core.contracts import Source
from gpan.core.dataset import Dataset, Vocabulary
from gpan.core.errors import InputError


@dataclass(frozen=True)
class Cut:
    """Where the data was cut. A retrained model keeps this, so that it is never tested on what it knows.

    Moments are nanoseconds if the data is `timed`, and else positions in it.
    """

    count: int | None
    window: int | None
    rows: int
    examples: int
    trained_until: int
    """The last moment that is not held out, and at least the one that the holdout had to follow."""
    latest: int
    timed: bool


@dataclass(frozen=True)
class Holdout:
    source: Source
    fingerprint: str
    cut: Cut

    def split(self, config: RunConfig, vocabularies: Mapping[str, Vocabulary] | None = None) -> Dataset[Any]:
        return replace(self.source.split(config, vocabularies), cut=vars(self.cut))


class Log(Source, Protocol):
    def holdout(self, count: int | None, window: int | None, after: int | None) -> Holdout:
        """Hold out the latest `count` examples later than `after`, of the last `window` nanoseconds."""
        ...


def unseen(log: Log, count: int | None, window: int | None, trained_on: Mapping[str, Any]) -> Holdout:
    """A holdout that a retrained model has not trained on. It may be empty."""
    whole = log.holdout(count, window, None)
    if trained_on.get("cut", {}).get("timed") != whole.cut.timed:
        raise InputError(
            f"It cannot be told which of these events the model of run {trained_on['run_id']} has trained "
            "on: `gpan retrain` did not make it, or only one of its data and this data has times."
        )
    own = Cut(**trained_on["cut"])
    if (trained_on["fingerprint"], own.examples) == (whole.fingerprint, whole.cut.examples):
        return whole
    return log.holdout(count, window, own.trained_until)


def holdout_size(count: int | None, examples: int) -> int:
    """Unless the user says, enough to tell models apart and few enough to keep the model fresh."""
    if count and count > examples / 2:
        raise InputError(f"--holdout {count} is over half of the {examples:,} examples. Lower it.")
    return count or max(1, min(2000, examples // 10))


def too_little(name: str, what: str, window: int | None, latest: int) -> InputError:
    if not window:
        return InputError(f"{name} has {what}: too little to train on and to hold out. Give more data.")
    return InputError(
        f"{name} has {what} in the window, which ends at its latest event, {pd.Timestamp(latest)}. "
        "Widen --window or, if that time is wrong, mend its row."
    )
