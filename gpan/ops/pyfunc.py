"""A saved model as an MLflow model: it carries gpan's scoring code, and needs neither gpan nor Ray."""

import shutil
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import AnyType

import gpan
from gpan.core.errors import InputError
from gpan.ops.references import SAVED
from gpan.recommender import Recommender

REQUIREMENTS = ("filelock", "mlflow", "numpy", "pandas", "safetensors", "scipy", "torch")
MAX_ROWS = 1_000_000
EVERYTHING = ["*"]
"""An MLflow parameter cannot default to None, and an empty `allow` must allow nothing."""


def save_mlflow_model(recommender: Recommender, folder: Path) -> None:
    task = recommender.model.task
    known = recommender.vocabularies[task.queries].ids[:2].tolist()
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
        shutil.copytree(Path(gpan.__file__).parent, code, ignore=shutil.ignore_patterns("__pycache__", "cli"))
        mlflow.pyfunc.save_model(
            str(folder),
            loader_module=__name__,
            data_path=str(saved),
            code_paths=[str(code)],
            signature=signature,
            input_example=pd.DataFrame({"query": known if task.queries == "users" else [known]}),
            pip_requirements=[f"{name}=={metadata.version(name).split('+')[0]}" for name in REQUIREMENTS],
        )


class Served:
    """One row a query; the parameters are those of `Recommender.recommend`."""

    def __init__(self, recommender: Recommender) -> None:
        self.recommender = recommender

    def predict(self, request: pd.DataFrame, params: dict[str, Any]) -> pd.DataFrame:
        try:
            if len(request) * min(params["k"] or 0, len(self.recommender.vocabularies["items"])) > MAX_ROWS:
                raise InputError(f"Queries times k must be at most {MAX_ROWS:,}. Send several requests.")
            if list(params["allow"]) == EVERYTHING:
                params = {name: value for name, value in params.items() if name != "allow"}
            return self.recommender.recommend(request["query"].tolist(), **params)
        except InputError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from error


def _load_pyfunc(path: str) -> Served:
    """MLflow's entry point."""
    return Served(Recommender.load(path))
