"""Where results go: places that outlive a job, named without their secrets."""

import os
import re
from pathlib import Path

from gpan.core.errors import InputError
from gpan.core.files import home


def tracking_uri() -> str:
    """MLFLOW_TRACKING_URI, else the store embedded in GPAN_HOME."""
    uri = os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{home() / 'mlflow.db'}"
    if uri.startswith("sqlite:///"):
        return f"sqlite:///{check_lasting(Path(uri.removeprefix('sqlite:///')), 'The MLflow store')}"
    return uri


def check_lasting(path: Path, what: str) -> Path:
    """`path`, absolute, unless it would vanish with this job's working copy or its pod."""
    path = path.expanduser().resolve()
    if {"runtime_resources", "working_dir_files"} <= set(path.parts):
        raise InputError(
            f"{what} ({path}) is inside Ray's temporary copy of the working directory, and would be deleted "
            "with it. Give an absolute path outside."
        )
    return path


def redacted(text: str) -> str:
    """`text` without the user names, passwords and query strings of the URIs in it."""
    return re.sub(r"(\w://[^\s?]*)\?\S*", r"\1", re.sub(r"(?<=://)\S*@", "", text))
