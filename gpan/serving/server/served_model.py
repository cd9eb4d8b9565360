"""A model that is loaded and warmed for serving."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from gpan.core.errors import InputError, redact_url
from gpan.core.model import RatingPredictor
from gpan.items.rules import Rules
from gpan.recommender import Recommender
from gpan.recommender.folder import MANIFEST
from gpan.serving.loading import load_recommender
from gpan.stream import Batch, events_in, parse

WARM_UP_QUERIES = (32, 1)
IDLE_SECONDS = 30 * 60
OVERLAP_SECONDS = 60 * 60
"""A model also gets the end of what it has learned, which it does not count again: sessions run on."""


@dataclass(frozen=True)
class ServedModel:
    """A model that is ready to answer, and the version that its answers name."""

    recommender: Recommender
    version: int | str
    created_at: float | None
    """When it was registered, or saved to its folder, in Unix seconds."""
    rule_sets: Mapping[str, Rules] = field(default_factory=dict)
    """Those of the rules file, by name."""
    position: int = 0
    """That of the last batch that it has read from the stream."""
    last_event_at: float | None = None
    """When its latest event arrived, in Unix seconds, unless it is idle."""

    @property
    def stream_start(self) -> int:
        """Where the stream begins to be new to it: at the end of its log, or else when it was made."""
        until = self.recommender.trained_on.get("until")
        seconds = pd.Timestamp(until).timestamp() - OVERLAP_SECONDS if until else self.created_at or 0
        return max(0, int(min(seconds, self.created_at or seconds) * 10**9))

    def with_batches(self, batches: Sequence[Batch]) -> Self:
        """With the events of the stream's next batches."""
        model = replace(self, position=batches[-1][0])
        events = events_in(parse(batches))
        if events.empty:
            return model
        arrived = next(position for position, lines in reversed(batches) if b'"item":' in lines)
        return replace(model, recommender=self.recommender.with_events(events), last_event_at=arrived / 10**9)

    def checked_for_idleness(self) -> Self:
        """Once events have stopped, it ranks as it did before them. A model has no clock to tell that by."""
        if self.last_event_at is None or time.time() - self.last_event_at < IDLE_SECONDS:
            return self
        return replace(self, recommender=self.recommender.idle(), last_event_at=None)


def load_fixed(ref: str, shared: Path | None = None) -> ServedModel:
    """The model of a folder, a URL or a run. Its version is the id of the run that trained it.

    The first process leaves it in `shared`, so that all workers have one model whatever becomes of `ref`.
    """
    is_first = not (shared and (shared / MANIFEST).is_file())
    source = ref if is_first else str(shared)
    recommender = warmed(load_recommender(source))
    manifest = Path(source, MANIFEST).expanduser()
    saved_at = manifest.stat().st_mtime if manifest.is_file() else None
    if shared and is_first:
        recommender.save(shared)
        os.utime(shared / MANIFEST, (0, saved_at or 0))
    return ServedModel(recommender, recommender.trained_on.get("run_id") or redact_url(ref), saved_at or None)


def warmed(recommender: Recommender) -> Recommender:
    """`recommender`, once it has answered some queries. The first call is slow, and may show damage."""
    recommender.record = None
    for count in WARM_UP_QUERIES:
        queries = recommender.model.task.example_queries(recommender.vocabularies, count)
        rows = recommender.recommend_rows(queries, selection=recommender.selection({"exclude_seen": False}))
        if len(np.unique(rows["query"])) < len(queries) or np.isinf(rows["score"]).any():
            raise InputError("It gives no finite scores. Train it again.")
    recommender.recommend_rows(queries[:1], selection=recommender.selection({"exclude_seen": True}))
    if isinstance(recommender.model, RatingPredictor):
        recommender.predict([], [])
    return recommender
