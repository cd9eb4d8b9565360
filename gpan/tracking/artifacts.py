"""Changes what finished runs have stored: their files, on a disk or in a remote store, and their tags."""

import sqlite3
import tempfile
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from pathlib import Path, PurePosixPath

from mlflow import entities
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from gpan.recommender import Recommender
from gpan.recommender.folder import MANIFEST
from gpan.tracking.connection import all_pages, tracking_uri
from gpan.tracking.models import save_mlflow_model
from gpan.tracking.store import TrackingStore

RunRecord = entities.Run


class Artifacts:
    """The files under one URI. Paths are relative to it."""

    def __init__(self, uri: str) -> None:
        self.uri = uri
        self._repository = get_artifact_repository(uri, tracking_uri=tracking_uri())

    def names(self, folder: str | None = None) -> list[str]:
        """The files and folders in `folder`; none if it is missing."""
        return [entry.path for entry in self._repository.list_artifacts(folder)]

    def sizes(self, folder: str) -> dict[str, int]:
        """The bytes of every file below `folder`."""
        found: dict[str, int] = {}
        for entry in self._repository.list_artifacts(folder):
            found |= self.sizes(entry.path) if entry.is_dir else {entry.path: entry.file_size or 0}
        return found

    def write(self, name: str, text: str) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, name).write_text(text, "utf-8")
            self._repository.log_artifact(str(Path(scratch, name)))

    def load(self, folder: str) -> Recommender:
        with tempfile.TemporaryDirectory() as scratch:
            return Recommender.load(self._repository.download_artifacts(folder, scratch))

    def replace_model(self, folder: str, recommender: Recommender) -> None:
        """Store another MLflow model in `folder`, with the code that can read it.

        The manifest goes last, so that a reader finds one model or the other. The old vocabulary is deleted
        last, so that after a crash it still tells whom the remaining files hold.
        """
        stale = self.sizes(folder)
        with tempfile.TemporaryDirectory() as scratch:
            save_mlflow_model(recommender, Path(scratch, folder))
            files = [file for file in Path(scratch).rglob("*") if file.is_file()]
            for file in sorted(files, key=lambda file: file.name == MANIFEST):
                path = PurePosixPath(file.relative_to(scratch))
                self._repository.log_artifact(str(file), str(path.parent))
                stale.pop(str(path), None)
        for name in sorted(stale, key=lambda name: "/vocabulary-" in name):
            self.delete(name)

    def delete(self, path: str) -> None:
        self._repository.delete_artifacts(path)


def all_runs(store: TrackingStore, experiments: Iterable[str]) -> list[RunRecord]:
    """Those deleted in MLflow's UI too, since their files stay until `mlflow gc`."""
    search = partial(store.client.search_runs, sorted(experiments), run_view_type=entities.ViewType.ALL)
    return all_pages(search)


def overwrite_tag(store: TrackingStore, run: RunRecord, key: str, value: str) -> None:
    """MLflow refuses to change a deleted run, so that is restored for the moment."""
    is_deleted = run.info.lifecycle_stage == "deleted"
    if is_deleted:
        store.client.restore_run(run.info.run_id)
    store.client.set_tag(run.info.run_id, key, value)
    if is_deleted:
        store.client.delete_run(run.info.run_id)


def vacuum() -> None:
    """Rewrite a SQLite store, whose file keeps overwritten values in its unused space."""
    if tracking_uri().startswith("sqlite:///"):
        with closing(sqlite3.connect(tracking_uri().removeprefix("sqlite:///"), timeout=60)) as database:
            database.execute("VACUUM")
