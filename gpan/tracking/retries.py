"""Retries of MLflow calls that fail with transient errors."""

import re
import time
from collections.abc import Callable
from typing import TypeVar

from mlflow.exceptions import MlflowException

from gpan.tracking.settings import registry_uri, tracking_uri

T = TypeVar("T")

OUTAGE_SECONDS = 600
"""How long a run waits for its store."""
INTERACTIVE_RETRY_SECONDS = 5
"""How long an interactive command waits for the store."""
TRANSIENT_STATUS = (408, 429, 500, 502, 503, 504)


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
