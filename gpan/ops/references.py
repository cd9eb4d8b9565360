"""REF -> a saved model: a folder, an MLflow run id, or models:/NAME@ALIAS."""

import re
import tempfile
from pathlib import Path

from gpan.core.errors import InputError
from gpan.ops.places import redacted, tracking_uri
from gpan.recommender import Recommender

ARTIFACT = "model"
"""A run's MLflow model."""
SAVED = "data/recommender"
"""The saved folder within an MLflow model."""


def load_recommender(ref: str | Path) -> Recommender:
    folder = Path(ref).expanduser()
    if folder.exists():
        return Recommender.load(folder / SAVED if (folder / "MLmodel").exists() else folder)
    if re.fullmatch(r"[0-9a-f]{32}|models:/[^/@]+[/@][^/@]+", str(ref)):
        return _from_mlflow(str(ref))
    raise InputError(
        f"No model at {str(ref)!r}. Give a saved folder, an MLflow run id, or models:/NAME@champion."
    )


def _from_mlflow(ref: str) -> Recommender:
    from mlflow.exceptions import MlflowException  # a folder opens without MLflow

    from gpan.ops.tracking import open_client

    client = open_client()
    try:
        run_id = ref
        if named := re.fullmatch(r"models:/(.+)([/@])(.+)", ref):
            get = client.get_model_version_by_alias if named[2] == "@" else client.get_model_version
            run_id = str(get(named[1], named[3]).run_id)
        tags = client.get_run(run_id).data.tags
        if "gpan.model_run" not in tags:
            hint = " Only a search's winner is saved: give the search's id." * (
                tags.get("gpan.role") == "trial"
            )
            raise InputError(f"The run {run_id} has no saved model.{hint}")
        with tempfile.TemporaryDirectory() as scratch:
            saved = client.download_artifacts(tags["gpan.model_run"], f"{ARTIFACT}/{SAVED}", scratch)
            return Recommender.load(saved)
    except MlflowException as error:
        raise InputError(redacted(f"Cannot get {ref} from {tracking_uri()}: {error.message}")) from None
