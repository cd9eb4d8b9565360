"""A model that is loaded and warmed for serving."""

from dataclasses import dataclass
from pathlib import Path

from gpan.core.errors import InputError
from gpan.core.model import RatingPredictor
from gpan.core.redaction import redact_url
from gpan.recommender import Recommender
from gpan.recommender.folder import MANIFEST
from gpan.serving.loading import load_recommender

WARM_UP_QUERIES = (32, 1)


@dataclass(frozen=True)
class ServedModel:
    """A model that is ready to answer, and the version that its answers name."""

    recommender: Recommender
    version: int | str
    created_at: float | None
    """When it was registered, or saved to its folder, in Unix seconds."""


def load_fixed(ref: str) -> ServedModel:
    """The model of a folder, a URL or a run. Its version is the id of the run that trained it."""
    recommender, manifest = warmed(load_recommender(ref)), Path(ref, MANIFEST).expanduser()
    saved_at = manifest.stat().st_mtime if manifest.is_file() else None
    return ServedModel(recommender, recommender.trained_on.get("run_id") or redact_url(ref), saved_at)


def warmed(recommender: Recommender) -> Recommender:
    """`recommender`, once it has answered some queries. The first call is slow, and may show damage."""
    recommender.record = None
    for count in WARM_UP_QUERIES:
        queries = recommender.model.task.example_queries(recommender.vocabularies, count)
        rows = recommender.recommend(queries, exclude_seen=False)
        if rows["query"].nunique() < len(queries) or rows["score"].abs().max() == float("inf"):
            raise InputError("It gives no finite scores. Train it again.")
    if isinstance(recommender.model, RatingPredictor):
        recommender.predict([], [])
    return recommender
