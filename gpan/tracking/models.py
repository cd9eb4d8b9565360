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
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import AnyType

from gpan.catalog.plugins import needed_files
from gpan.core.errors import InputError, TrainingError, redacted
from gpan.core.files import make_private
from gpan.core.version import PACKAGE
from gpan.recommender import Recommender
from gpan.recommender.mlflow_layout import EVERYTHING, SAVED
from gpan.tracking.connection import (
    INTERACTIVE_RETRY_SECONDS,
    OUTAGE_SECONDS,
    is_transient,
    mlflow_settings,
    new_client,
    open_client,
    retrying,
    tracking_uri,
)
from gpan.tracking.store import Run

LOADER = "gpan.serving.mlflow_model"
"""Every logged model names this module, so it can never move."""
ARTIFACT = "model"
"""The artifact path of a run's MLflow model."""

MODEL = "gpan.model"
"""The tag of a run or a registered version that holds its model's `runs:/` address."""
OWN_CODE = "gpan.own_code"
"""The tag of a run that lists the user's files which its MLflow model carries."""
REVISION = "gpan.revision"
"""The tag of a registered version that changes when its files are rewritten."""

REQUIREMENTS = (
    "faiss-cpu",
    "filelock",
    "mlflow",
    "numba",
    "numpy",
    "pandas",
    "safetensors",
    "scipy",
    "torch",
)
READER_REQUIREMENTS = ("beautifulsoup4", "fsspec", "pyarrow", "python-calamine", "pyyaml", "xxhash")
"""What a model with an item table also needs, to take new items."""


def save_mlflow_model(recommender: Recommender, folder: Path) -> None:
    """Write `recommender` to `folder` as an MLflow pyfunc model, with the code that serves it."""
    task = recommender.model.task
    outputs = {"query": "long", "rank": "long", "item": "string", "score": "double", "fallback": "boolean"}
    outputs |= dict.fromkeys(recommender.recommend([]).columns.drop(list(outputs)), "double")
    params = [
        ParamSpec("k", "long", 20),
        ParamSpec("exclude_seen", "boolean", recommender.model.exclude_seen),
    ]
    params += [
        ParamSpec("allow", "string", EVERYTHING, shape=(-1,)),
        ParamSpec("exclude", "string", [], shape=(-1,)),
    ]
    params += [ParamSpec("where", "string", "{}")] if recommender.items else []
    needed = REQUIREMENTS + READER_REQUIREMENTS * bool(recommender.items)
    # MLflow reads a CSV's `00041` as a number unless the column is of strings. JSON may still have any value.
    query_type = "string" if "users" in recommender.vocabularies else AnyType()
    signature = ModelSignature(
        Schema([ColSpec(query_type, "query")]),
        Schema([ColSpec(dtype, name) for name, dtype in outputs.items()]),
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
            code_paths=[str(code), *_copy_own_code(type(recommender.model), Path(scratch, "own"))],
            signature=signature,
            input_example=pd.DataFrame({"query": task.example_queries(recommender.vocabularies, 2)}),
            pip_requirements=[f"{name}=={metadata.version(name).split('+')[0]}" for name in needed],
        )
    _hide_users(recommender, folder)


def local_artifact(run: Run, name: str) -> Path | None:
    """An artifact's path, if the store keeps it on this machine's disk."""
    uri = urlparse(run.snapshot.info.artifact_uri)
    return Path(url2pathname(uri.path), name) if uri.scheme in ("file", "") else None


def log_model(run: Run, recommender: Recommender) -> tuple[str, str]:
    """Log the model to `run`. Returns its `runs:/` address, and its local path (else the address again).

    A stored model is never overwritten, since it may be a champion by now: a process that resumes a run
    cannot know that the one that started it, on another machine, is dead.
    """
    name = f"{ARTIFACT}-{secrets.token_hex(4)}" if run.resumed else ARTIFACT
    with tempfile.TemporaryDirectory() as scratch:
        save_mlflow_model(recommender, saved := Path(scratch, ARTIFACT))
        run.log_folder(saved, name)
    if local := local_artifact(run, name):
        _hide_users(recommender, local)
    address = f"runs:/{run.id}/{name}"
    run.log(tags={MODEL: address})
    if own_code := needed_files(type(recommender.model)):
        run.log(tags={OWN_CODE: ", ".join(own_code)})
    return address, str(local_artifact(run, name) or address)


@mlflow_settings()
def download_model(ref: str, wait_for_store: bool) -> Recommender:
    """The model of a run id, a `runs:/` address or a `models:/` address."""
    client = new_client() if wait_for_store else open_client()

    def fetch() -> Recommender:
        uri = f"{_model_files_uri(client, ref)}/{SAVED}"
        with tempfile.TemporaryDirectory() as scratch:
            return Recommender.load(download_artifacts(uri, dst_path=scratch, tracking_uri=tracking_uri()))

    try:
        return retrying(fetch, OUTAGE_SECONDS if wait_for_store else INTERACTIVE_RETRY_SECONDS)
    except (MlflowException, OSError) as error:
        error_class = TrainingError if wait_for_store and is_transient(error) else InputError
        raise error_class(redacted(f"Cannot get {ref} from {tracking_uri()}: {error}")) from None


def find_version(client: MlflowClient, ref: str) -> ModelVersion:
    """The registered version that `models:/NAME@ALIAS`, `models:/NAME/N` or `models:/NAME/latest` is now."""
    name, separator, version_or_alias = re.split("([/@])", ref.removeprefix("models:/"))
    if separator == "@":
        return client.get_model_version_by_alias(name, version_or_alias)
    if version_or_alias.lower() == "latest":
        client.get_registered_model(name)  # a name that MLflow knows is safe in a filter
        newest = client.search_model_versions(f"name = {name!r}", 1, ["version_number DESC"])
        version_or_alias = str(newest[0].version) if newest else "1"
    return client.get_model_version(name, version_or_alias)


def _hide_users(recommender: Recommender, folder: Path) -> None:
    """Make private the files of an MLflow model that name users. MLflow's copies of folders lose modes."""
    if "users" in recommender.vocabularies:
        make_private(*folder.glob("*_example.json"), *folder.glob(f"{SAVED}/*"))


def _model_files_uri(client: MlflowClient, ref: str) -> str:
    """The URI of the MLflow model's files."""
    address, run_id = ref if ref.startswith("runs:") else None, ref
    if ref.startswith("models:"):
        version = find_version(client, ref)
        if MODEL in version.tags:  # a retraining registered it, and its run may have been deleted since
            return str(version.source)
        run_id = str(version.run_id)
    tags = {} if address else client.get_run(run_id).data.tags
    if not (address := address or tags.get(MODEL)):
        hint = " Only a search's winner is saved: give the search's id." * (tags.get("gpan.role") == "trial")
        raise InputError(f"The run {run_id} has no saved model.{hint}")
    _, run_id, path = address.split("/", 2)
    return f"{client.get_run(run_id).info.artifact_uri}/{path}"


def _copy_own_code(model_class: type, folder: Path) -> list[str]:
    """Copy the files that a user's model class needs into `folder`. Returns MLflow code paths."""
    for name, file in needed_files(model_class).items():
        copy = folder / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
        for package in Path(name).parents[:-1]:
            (folder / package / "__init__.py").touch()
    return [str(path) for path in folder.glob("*")]
