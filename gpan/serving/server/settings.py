"""What a server was asked to do, and the limits that it keeps."""

import os
from dataclasses import dataclass
from pathlib import Path

from gpan.recommender.stock import IdSource

TOKEN_VARIABLE = "GPAN_SERVE_TOKEN"

MAX_BODY_BYTES = 1 << 20
BODY_SECONDS = 10
"""How long a client may take to send a request's body."""
MAX_K = MAX_QUERIES = 1_000
MAX_ROWS = 100_000
"""The most rows of one answer: queries times k."""
MAX_PAIRS = 10_000


@dataclass(frozen=True)
class ServerSettings:
    """The model, the stock list and the item table. It is sent to each worker process."""

    ref: str
    allow: IdSource | None = None
    exclude: IdSource | None = None
    items: str | None = None
    shared: Path | None = None
    """With several workers: a private folder for what they last read, in case a new worker cannot read it."""


def token() -> str:
    """The bearer token that clients must send, or "" if there is none."""
    return os.environ.get(TOKEN_VARIABLE, "").strip()
