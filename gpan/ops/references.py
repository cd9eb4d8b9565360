"""REF -> a saved model: a folder, an MLflow run id, runs:/ID/PATH, or models:/NAME@ALIAS."""

import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from gpan.core.errors import InputError, TrainingError
from gpan.core.redaction import redacted
from gpan.ops.places import tracking_uri
from gpan.recommender import Recommender
from gpan.recommender.folder import MANIFEST, file_names

if TYPE_CHECKING:
    from mlflow import MlflowClient

ARTIFACT = "model"
"""A run's MLflow model."""
SAVED = "data/recommender"
"""The saved folder within an MLflow model."""
MODEL = "gpan.model"
"""The tag of a run or a registered version that holds its model's `runs:/` address."""


def load_recommender(ref: str | Path, *, patient: bool = False) -> Recommender:
    """A run is `patient`: it waits for a store that is down as long as its own writes do."""
    folder = Path(ref).expanduser()
    if re.fullmatch(r"runs:/\w+/.+|models:/[^/@]+[/@][^/@]+", str(ref)):
        return _from_mlflow(str(ref), patient)
    if "://" in str(ref):
        return _from_url(str(ref))
    if folder.exists():
        return Recommender.load(folder / SAVED if (folder / "MLmodel").exists() else folder)
    if re.fullmatch("[0-9a-f]{32}", str(ref)):
        return _from_mlflow(str(ref), patient)
    raise InputError(
        f"No model at {str(ref)!r}. Give a saved folder, an MLflow run id, or models:/NAME@champion."
    )


def _from_url(url: str) -> Recommender:
    from gpan.locations import fetch_folder

    with tempfile.TemporaryDirectory() as scratch:
        fetch_folder(url, [MANIFEST], Path(scratch))
        try:
            fetch_folder(url, file_names(Path(scratch)), Path(scratch))
            return Recommender.load(scratch)
        except InputError as error:
            raise InputError(str(error).replace(scratch, url)) from None


def _from_mlflow(ref: str, patient: bool) -> Recommender:
    from mlflow.artifacts import download_artifacts  # a folder opens without MLflow
    from mlflow.exceptions import MlflowException

    from gpan.ops import retries, tracking

    client = tracking.new_client() if patient else tracking.open_client()

    def fetch() -> Recommender:
        uri = f"{_location(client, ref)}/{SAVED}"
        with tempfile.TemporaryDirectory() as scratch:
            return Recommender.load(download_artifacts(uri, dst_path=scratch, tracking_uri=tracking_uri()))

    try:
        return retries.retrying(fetch, retries.OUTAGE_SECONDS if patient else retries.BRIEF_SECONDS)
    except (MlflowException, OSError) as error:
        failure = TrainingError if patient and retries.may_pass(error) else InputError
        raise failure(redacted(f"Cannot get {ref} from {tracking_uri()}: {error}")) from None


def _location(client: "MlflowClient", ref: str) -> str:
    """The URI of the MLflow model's files."""
    address, run_id = ref if ref.startswith("runs:") else None, ref
    if named := re.fullmatch(r"models:/(.+)([/@])(.+)", ref):
        name, mark, which = named.groups()
        if mark == "/" and which.lower() == "latest":
            client.get_registered_model(name)  # a name that MLflow knows is safe in a filter
            newest = client.search_model_versions(f"name = {name!r}", 1, ["version_number DESC"])
            which = str(newest[0].version) if newest else "1"
        version = (client.get_model_version_by_alias if mark == "@" else client.get_model_version)(
            name, which
        )
        if MODEL in version.tags:  # a retraining registered it, and its run may have been deleted since
            return str(version.source)
        run_id = str(version.run_id)
    tags = {} if address else client.get_run(run_id).data.tags
    if not (address := address or tags.get(MODEL)):
        hint = " Only a search's winner is saved: give the search's id." * (tags.get("gpan.role") == "trial")
        raise InputError(f"The run {run_id} has no saved model.{hint}")
    _, run_id, path = address.split("/", 2)
    return f"{client.get_run(run_id).info.artifact_uri}/{path}"
