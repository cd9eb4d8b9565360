"""Starts MLflow's UI on the store that gpan writes to."""

import os
import sys
from typing import NoReturn

from gpan.core.environment import LOOPBACK
from gpan.core.files import home
from gpan.tracking.settings import MLFLOW_VARIABLES


def exec_mlflow_ui(store: str, port: int) -> NoReturn:
    """Replace this process with MLflow's UI, without the job runners that make it slow to start."""
    variables = {"MLFLOW_BACKEND_STORE_URI": store, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    variables["MLFLOW_LOGGING_LEVEL"] = "WARNING"
    flags = ["--host", LOOPBACK, "--port", str(port), "--workers", "1"]
    flags += ["--artifacts-destination", str(home() / "artifacts")]
    os.execve(
        sys.executable,
        [sys.executable, "-m", "mlflow", "server", *flags],
        {**MLFLOW_VARIABLES, **os.environ, **variables},
    )
