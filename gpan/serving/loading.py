"""Loads a saved model from a folder, a URL, an MLflow run id, runs:/ID/PATH or models:/NAME@ALIAS."""

import re
import tempfile
from pathlib import Path

from gpan.core.errors import InputError
from gpan.recommender import Recommender
from gpan.recommender.folder import MANIFEST, file_names
from gpan.recommender.mlflow_layout import SAVED


def is_registered(ref: str | Path) -> bool:
    """Whether `ref` names a version or an alias in MLflow's model registry."""
    return bool(re.fullmatch(r"models:/[^/@]+[/@][^/@]+", str(ref)))


def load_recommender(ref: str | Path, *, wait_for_store: bool = False) -> Recommender:
    """Load the model that `ref` names.

    With `wait_for_store`, an MLflow outage is retried for as long as a run's writes are, not a few seconds.
    """
    folder = Path(ref).expanduser()
    is_run_id = re.fullmatch("[0-9a-f]{32}", str(ref))
    if is_registered(ref) or re.fullmatch(r"runs:/\w+/.+", str(ref)) or (is_run_id and not folder.exists()):
        from gpan.tracking.models import download_model  # a folder opens without importing MLflow

        return download_model(str(ref), wait_for_store)
    if "://" in str(ref):
        return _from_url(str(ref))
    if not folder.exists():
        raise InputError(
            f"No model at {str(ref)!r}. Give a saved folder, an MLflow run id, or models:/NAME@champion."
        )
    return Recommender.load(folder / SAVED if (folder / "MLmodel").exists() else folder)


def _from_url(url: str) -> Recommender:
    from gpan.locations import fetch_folder

    with tempfile.TemporaryDirectory() as scratch:
        fetch_folder(url, [MANIFEST], Path(scratch))
        try:
            fetch_folder(url, file_names(Path(scratch)), Path(scratch))
            return Recommender.load(scratch)
        except InputError as error:
            raise InputError(str(error).replace(scratch, url)) from None
