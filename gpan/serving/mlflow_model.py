"""The loader of our MLflow models, which `mlflow models serve` and `mlflow.pyfunc.load_model` call."""

import json
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException

from gpan.catalog.plugins import TRUSTED
from gpan.core.environment import environment
from gpan.core.errors import InputError
from gpan.recommender import Recommender
from gpan.recommender.folder import MANIFEST
from gpan.recommender.mlflow_layout import EVERYTHING

MAX_ROWS = 1_000_000


class MLflowRecommender:
    """MLflow's pyfunc wrapper: a request has a query in each row, and `Recommender.recommend`'s params."""

    def __init__(self, recommender: Recommender) -> None:
        self.recommender = recommender

    def predict(self, request: pd.DataFrame, params: dict[str, Any]) -> pd.DataFrame:
        try:
            if len(request) * min(params["k"] or 0, len(self.recommender.vocabularies["items"])) > MAX_ROWS:
                raise InputError(f"Queries times k must be at most {MAX_ROWS:,}. Send several requests.")
            if list(params["allow"]) == EVERYTHING:
                params = {name: value for name, value in params.items() if name != "allow"}
            where = json.loads(params.get("where", "{}"))  # an MLflow parameter cannot be a dict of any shape
            return self.recommender.recommend(request["query"].tolist(), **params | {"where": where})
        except (InputError, json.JSONDecodeError) as error:
            raise MlflowException.invalid_parameter_value(str(error)) from error


def _load_pyfunc(path: str) -> MLflowRecommender:
    """MLflow's entry point. MLflow runs the code that a model carries, so a class in it is trusted."""
    with environment({TRUSTED: json.loads(Path(path, MANIFEST).read_bytes())["config"]["model"]}):
        return MLflowRecommender(Recommender.load(path))
