"""Where the MLflow store is, and how MLflow behaves while gpan uses it."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from gpan.core.environment import environment
from gpan.core.files import home, require_persistent

MLFLOW_VARIABLES = {
    "MLFLOW_DISABLE_TELEMETRY": "true",  # this one and the next keep it from calling other hosts
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # gpan retries, and knows which errors are worth it
}
_lock, _restore, _active_blocks = threading.Lock(), ExitStack(), 0


def tracking_uri() -> str:
    """MLFLOW_TRACKING_URI, else the store embedded in GPAN_HOME."""
    return _resolved(os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{home() / 'mlflow.db'}")


def registry_uri() -> str:
    """MLFLOW_REGISTRY_URI, else the store of the runs."""
    return _resolved(os.environ.get("MLFLOW_REGISTRY_URI") or tracking_uri())


def _resolved(uri: str) -> str:
    if uri.startswith("sqlite:///"):
        return f"sqlite:///{require_persistent(Path(uri.removeprefix('sqlite:///')), 'The MLflow store')}"
    return uri


@contextmanager
def mlflow_settings() -> Iterator[None]:
    """Apply the variables that the user has not set, and silence MLflow's log, while any such block runs.

    These settings are process-wide, so they are restored for the calling program when the last block ends.
    """
    global _active_blocks
    with _lock:
        if not _active_blocks:
            _restore.enter_context(
                environment({k: v for k, v in MLFLOW_VARIABLES.items() if k not in os.environ})
            )
            for logger in map(
                logging.getLogger, () if "MLFLOW_LOGGING_LEVEL" in os.environ else ("mlflow", "alembic")
            ):
                _restore.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.CRITICAL)  # its errors also reach us, and are reported once
        _active_blocks += 1
    try:
        yield
    finally:
        with _lock:
            _active_blocks -= 1
            if not _active_blocks:
                _restore.close()
