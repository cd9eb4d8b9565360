"""REF -> a saved model: a folder, an MLflow run id, runs:/ID/PATH, or models:/NAME@ALIAS."""

import re
import tempfile
from pathlib import Path

from gpan.core.errors import InputError
from gpan.core.redaction import redacted
from gpan.ops.places import tracking_uri
from gpan.recommender import Recommender

ARTIFACT = "model"
"""A run's MLflow model."""
SAVED = "data/recommender"
"""The saved folder within an MLflow model."""
MODEL = "gpan.model"
"""The tag of a run or a registered version that holds its model's `runs:/` address."""


def load_recommender(ref: str | Path) -> Recommender:
    folder = Path(ref).expanduser()
    if re.fullmatch(r"runs:/\w+/.+|models:/[^/@]+[/@][^/@]+", str(ref)):
        return _from_mlflow(str(ref))
    if folder.exists():
        return Recommender.load(folder / SAVED if (folder / "MLmodel").exists() else folder)
    if re.fullmatch("[0-9a-f]{32}", str(ref)):
        return _from_mlflow(str(ref))
    raise InputError(
        f"No model at {str(ref)!r}. Give a saved folder, an MLflow run id, or models:/NAME@champion."
    )


def _from_mlflow(ref: str) -> Recommender:
    from mlflow.exceptions import MlflowException  # a folder opens without MLflow

    from gpan.ops.tracking import open_client

    client, address, run_id = open_client(), ref if ref.startswith("runs:") else None, ref
    try:
        if named := re.fullmatch(r"models:/(.+)([/@])(.+)", ref):
            get = client.get_model_version_by_alias if named[2] == "@" else client.get_model_version
            version = get(named[1], named[3])
            address, run_id = version.tags.get(MODEL), str(version.run_id)
        tags = {} if address else client.get_run(run_id).data.tags
        if not (address := address or tags.get(MODEL)):
            hint = " Only a search's winner is saved: give the search's id." * (
                tags.get("gpan.role") == "trial"
            )
            raise InputError(f"The run {run_id} has no saved model.{hint}")
        _, run_id, path = address.split("/", 2)
        with tempfile.TemporaryDirectory() as scratch:
            return Recommender.load(client.download_artifacts(run_id, f"{path}/{SAVED}", scratch))
    except MlflowException as error:
        raise InputError(redacted(f"Cannot get {ref} from {tracking_uri()}: {error.message}")) from None
