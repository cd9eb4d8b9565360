"""Reaching the MLflow store: where it is, how MLflow behaves meanwhile, and which errors are retried."""

import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.utils import get_results_from_paginated_fn

from gpan.core.environment import environment
from gpan.core.errors import InputError
from gpan.core.files import home, require_persistent

MLFLOW_VARIABLES = {
    "MLFLOW_DISABLE_TELEMETRY": "true",  # this one and the next keep it from calling other hosts
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # gpan retries, and knows which errors are worth it
}
_lock, _restore, _active_blocks = threading.Lock(), ExitStack(), 0
T = TypeVar("T")

OUTAGE_SECONDS = 600
"""How long a run waits for its store."""
INTERACTIVE_RETRY_SECONDS = 5
"""How long an interactive command waits for the store."""
TRANSIENT_STATUS = (408, 429, 500, 502, 503, 504)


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


def retrying(
    call: Callable[[], T], seconds: float, should_retry: Callable[[Exception], bool] | None = None
) -> T:
    """Call `call`, retrying for up to `seconds` on errors that `should_retry` (default: transient ones)."""
    started = time.monotonic()
    while True:
        try:
            return call()
        except Exception as error:
            if not (should_retry or is_transient)(error) or time.monotonic() - started >= seconds:
                raise
            time.sleep(min(2, 0.2 + time.monotonic() - started))


def http_status(error: Exception) -> int | None:
    """The HTTP status in an error, if any. It is parsed from the message, which is all that MLflow keeps."""
    match = re.search(
        r"(\d{3}) (?:Client|Server) Error|error code (\d{3})|too many (\d{3}) error", str(error)
    )
    return int("".join(match.groups(""))) if match else None


def is_transient(error: Exception) -> bool:
    """Whether an error is worth retrying, because the store may be only temporarily down."""
    if tracking_uri().startswith("sqlite") and registry_uri().startswith("sqlite"):
        # A file is never down, and a full disk is not worth waiting for.
        return "database is locked" in str(error)
    if status := http_status(error):
        return status in TRANSIENT_STATUS
    if isinstance(error, MlflowException):
        permanent = re.search(
            r"No such (artifact|file)|An error occurred \((40\d|NoSuchKey|AccessDenied)", str(error)
        )
        return not permanent and int(error.get_http_status_code()) in TRANSIENT_STATUS
    return isinstance(error, OSError) and error.errno is None  # the network's errors, not a full disk's


def new_client() -> MlflowClient:
    """A client of a store that is known to exist."""
    return MlflowClient(tracking_uri(), registry_uri())


def open_client() -> MlflowClient:
    """A client of the store, which is created if it is new and refused at once if it does not answer."""
    with reaching(tracking_uri(), "MLFLOW_TRACKING_URI and GPAN_HOME"):
        client = new_client()
        probe = partial(client.search_experiments, max_results=1)
        retrying(probe, INTERACTIVE_RETRY_SECONDS, lambda error: http_status(error) in TRANSIENT_STATUS)
    return client


@contextmanager
def reaching(uri: str, variables: str) -> Iterator[None]:
    """For the first call to a store. Any failure becomes an InputError that names the `variables`."""
    try:
        home().mkdir(parents=True, exist_ok=True)
        if uri.startswith(("postgresql", "mysql", "mssql")):  # MLflow itself would keep trying for minutes
            sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool).connect().close()
        with FileLock(home() / "mlflow.lock"):  # two processes that create a SQLite store both fail
            yield
    except Exception as error:  # MLflow passes on the errors of whichever driver it uses
        raise InputError(f"Cannot use the MLflow store at {uri} (check {variables}): {error}") from None


def all_pages(search: Callable[..., Any]) -> list[Any]:
    """Every result of one of the client's `search_` methods."""
    return list(get_results_from_paginated_fn(lambda n, token: search(max_results=n, page_token=token), 1000))
