"""Which of MLflow's errors may pass, and waiting them out."""

import re
import time
from collections.abc import Callable
from typing import TypeVar

from mlflow.exceptions import MlflowException

from gpan.tracking.settings import tracking_uri

T = TypeVar("T")

OUTAGE_SECONDS = 600
"""How long a run waits for its store."""
BRIEF_SECONDS = 5
"""How long a command that somebody is waiting for does."""
TRANSIENT_STATUS = (408, 429, 500, 502, 503, 504)


def retrying(call: Callable[[], T], seconds: float, passing: Callable[[Exception], bool] | None = None) -> T:
    started = time.monotonic()
    while True:
        try:
            return call()
        except Exception as error:
            if not (passing or is_transient)(error) or time.monotonic() - started >= seconds:
                raise
            time.sleep(min(2, 0.2 + time.monotonic() - started))


def http_status(error: Exception) -> int | None:
    """What the server answered. MLflow wraps it in errors of its own, which keep only the text."""
    found = re.search(
        r"(\d{3}) (?:Client|Server) Error|error code (\d{3})|too many (\d{3}) error", str(error)
    )
    return int("".join(found.groups(""))) if found else None


def is_transient(error: Exception) -> bool:
    """Whether the store may simply be down for now."""
    if tracking_uri().startswith("sqlite"):  # a file is never down, and a full disk is not worth waiting for
        return "database is locked" in str(error)
    if status := http_status(error):
        return status in TRANSIENT_STATUS
    if isinstance(error, MlflowException):
        lasting = re.search(
            r"No such (artifact|file)|An error occurred \((40\d|NoSuchKey|AccessDenied)", str(error)
        )
        return not lasting and int(error.get_http_status_code()) in TRANSIENT_STATUS
    return isinstance(error, OSError) and error.errno is None  # the network's errors, not a full disk's
