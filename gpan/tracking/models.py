"""Logs a saved model as an MLflow model, which carries gpan's scoring code, and fetches it again."""

import re
import secrets
import shutil
import tempfile
from importlib import metadata
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

import mlflow.pyfunc
import pandas as pd
from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import AnyType

from gpan.catalog.plugins import source_of
from gpan.core.errors import InputError, TrainingError
from gpan.core.redaction import redacted
from gpan.core.version import PACKAGE
from gpan.recommender import Recommender
from gpan.recommender.mlflow_layout import EVERYTHING, SAVED
from gpan.tracking.retries import BRIEF_SECONDS, OUTAGE_SECONDS, is_transient, retrying
from gpan.tracking.settings import mlflow_settings, tracking_uri
from gpan.tracking.store import Run, new_client, open_client

LOADER = "gpan.serving.mlflow_model"
"""Every logged model names this module, so it can never move."""
ARTIFACT = "model"
"""A run's MLflow model."""

MODEL = "gpan.model"
"""The tag of a run or a registered version that holds its model's `runs:/` address."""

REQUIREMENTS = ("filelock", "mlflow", "numpy", "pandas", "safetensors", "scipy", "torch")


def save_mlflow_model(recommender: Recommender, folder: Path) -> None:
    task = recommender.model.task
    outputs = {"query": "long", "rank": "long", "item": "string", "score": "double", "fallback": "boolean"}
    params = [ParamSpec("k", "long", 20), ParamSpec("exclude_seen", "boolean", task.exclude_seen)]
    params += [
        ParamSpec("allow", "string", EVERYTHING, shape=(-1,)),
        ParamSpec("exclude", "string", [], shape=(-1,)),
    ]
    signature = ModelSignature(
        Schema(
            [ColSpec(AnyType(), "query")]
        ),  # MLflow would refuse an id that is a number where it expects text
        Schema([ColSpec(kind, name) for name, kind in outputs.items()]),
        ParamSchema(params),
    )
    with tempfile.TemporaryDirectory() as scratch:
        recommender.save(saved := Path(scratch, Path(SAVED).name))
        code = Path(scratch, "gpan")
        shutil.copytree(PACKAGE, code, ignore=shutil.ignore_patterns("__pycache__", "cli"))
        mlflow.pyfunc.save_model(
            str(folder),
            loader_module=LOADER,
            data_path=str(saved),
            code_paths=[str(code), *_own_code(type(recommender.model), Path(scratch))],
            signature=signature,
            input_example=pd.DataFrame({"query": task.example_queries(recommender.vocabularies, 2)}),
            pip_requirements=[f"{name}=={metadata.version(name).split('+')[0]}" for name in REQUIREMENTS],
        )


def local_artifact(run: Run, name: str) -> Path | None:
    """An artifact's path, if the store keeps it on this machine's disk."""
    uri = urlparse(run.found.info.artifact_uri)
    return Path(url2pathname(uri.path), name) if uri.scheme in ("file", "") else None


def log_model(run: Run, recommender: Recommender) -> tuple[str, str]:
    """Returns the model's `runs:/` address, and the handiest REF for it.

    A stored model is never written over, since it may be a champion by now: whoever resumes a run
    cannot know that its first owner, on another machine, is dead.
    """
    name = f"{ARTIFACT}-{secrets.token_hex(4)}" if run.resumed else ARTIFACT
    with tempfile.TemporaryDirectory() as scratch:
        save_mlflow_model(recommender, saved := Path(scratch, ARTIFACT))
        run.log_folder(saved, name)
    address = f"runs:/{run.id}/{name}"
    run.log(tags={MODEL: address})
    return address, str(local_artifact(run, name) or address)


@mlflow_settings()
def download_model(ref: str, patient: bool) -> Recommender:
    """The model of a run id, a `runs:/` address or a `models:/` address."""
    client = new_client() if patient else open_client()

    def fetch() -> Recommender:
        uri = f"{_location(client, ref)}/{SAVED}"
        with tempfile.TemporaryDirectory() as scratch:
            return Recommender.load(download_artifacts(uri, dst_path=scratch, tracking_uri=tracking_uri()))

    try:
        return retrying(fetch, OUTAGE_SECONDS if patient else BRIEF_SECONDS)
    except (MlflowException, OSError) as error:
        failure = TrainingError if patient and is_transient(error) else InputError
        raise failure(redacted(f"Cannot get {ref} from {tracking_uri()}: {error}")) from None


def _location(client: MlflowClient, ref: str) -> str:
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


def _own_code(model_class: type, scratch: Path) -> list[str]:
    """A copy of the Python files of the package that holds a user's own model class."""
    source = source_of(model_class)
    if not source or source == PACKAGE.resolve():
        return []
    for file in source.rglob("*.py") if source.is_dir() else [source]:
        (copy := scratch / "own" / file.relative_to(source.parent)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    return [str(scratch / "own" / source.name)]
