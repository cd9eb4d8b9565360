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


def save_mlflow_model(recommender: Recommender, folder: Path) -> None:
    task = recommender.model.task
    known = recommender.vocabularies[task.queries].ids[:2].tolist()
    # AnyType, since MLflow would refuse a number where the signature says text, and ids may be either.
    inputs = [ColSpec(AnyType(), name, required=name == "query") for name in ("query", "allow", "exclude")]
    outputs = {"query": "long", "rank": "long", "item": "string", "score": "double", "fallback": "boolean"}
    signature = ModelSignature(
        Schema([*inputs]),
        Schema([ColSpec(kind, name) for name, kind in outputs.items()]),
        ParamSchema([ParamSpec("k", "long", 20), ParamSpec("exclude_seen", "boolean", task.exclude_seen)]),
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
    """One row a query. `allow` and `exclude` are optional columns, each a list of items for its row."""

    def __init__(self, recommender: Recommender) -> None:
        self.recommender = recommender

    def predict(self, request: pd.DataFrame, params: dict[str, Any]) -> pd.DataFrame:
        try:
            return self._answer(request, params["k"], params["exclude_seen"])
        except InputError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from error

    def _answer(self, request: pd.DataFrame, k: int, exclude_seen: bool) -> pd.DataFrame:
        if len(request) * min(k, len(self.recommender.vocabularies["items"])) > MAX_ROWS:
            raise InputError(f"Queries times k must be at most {MAX_ROWS:,}. Send several requests.")
        names = [name for name in ("allow", "exclude") if name in request]
        if not names or request.empty:
            return self.recommender.recommend(request["query"].tolist(), k, exclude_seen=exclude_seen)
        answers = []
        for position, row in enumerate(request.to_dict("records")):
            filters = {name: row[name] for name in names if pd.isna(row[name]) is not True}
            answer = self.recommender.recommend([row["query"]], k, exclude_seen=exclude_seen, **filters)
            answers.append(answer.assign(query=position))
        return pd.concat(answers, ignore_index=True)


def _load_pyfunc(path: str) -> Served:
    """MLflow's entry point."""
    return Served(Recommender.load(path))
