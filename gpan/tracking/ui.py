"""MLflow's UI on the store that gpan writes to: starting it, and the addresses of its pages."""

import json
import os
import sys
from collections.abc import Sequence
from typing import NoReturn
from urllib.parse import urlencode, urlsplit

from gpan.core.environment import LOOPBACK
from gpan.core.files import home
from gpan.tracking.connection import MLFLOW_VARIABLES, registry_uri, tracking_uri

LOCAL_UI = f"http://{LOOPBACK}:5000/"
"""Where `gpan ui` listens by default."""
MAX_COMPARED = 50


def ui_address() -> str:
    """The tracking server's address without any credentials, or else LOCAL_UI."""
    uri = urlsplit(tracking_uri())
    if uri.scheme not in ("http", "https"):
        return LOCAL_UI
    return f"{uri.scheme}://{uri.netloc.rpartition('@')[2]}{uri.path.rstrip('/')}/"


def compare_page(experiment_id: str, run_ids: Sequence[str]) -> str:
    """The Compare view of the first MAX_COMPARED runs, relative to the UI's address."""
    lists = {"runs": run_ids[:MAX_COMPARED], "experiments": [experiment_id]}
    query = {name: json.dumps(ids, separators=(",", ":")) for name, ids in lists.items()}
    return f"#/compare-runs?{urlencode(query, safe=',')}&workflowType=machine_learning"


def exec_mlflow_ui(store: str, port: int) -> NoReturn:
    """Replace this process with MLflow's UI, without the job runners that make it slow to start."""
    variables = {"MLFLOW_BACKEND_STORE_URI": store, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    variables["MLFLOW_LOGGING_LEVEL"] = "WARNING"
    if not registry_uri().startswith("http"):  # a server has its own UI
        variables["MLFLOW_REGISTRY_STORE_URI"] = registry_uri()
    flags = ["--host", LOOPBACK, "--port", str(port), "--workers", "1"]
    flags += ["--artifacts-destination", str(home() / "artifacts")]
    os.execve(
        sys.executable,
        [sys.executable, "-m", "mlflow", "server", *flags],
        {**MLFLOW_VARIABLES, **os.environ, **variables},
    )
