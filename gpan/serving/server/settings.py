"""What a server was asked to do, and the limits that it keeps."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from gpan.core.errors import redact_url
from gpan.recommender.stock import IdSource
from gpan.serving.loading import is_registered
from gpan.stream import Stream, default_folder, open_stream

TOKEN_VARIABLE = "GPAN_SERVE_TOKEN"

MAX_BODY_BYTES = 1 << 20
BODY_SECONDS = 10
"""How long a client may take to send a request's body."""
MAX_K = MAX_QUERIES = 1_000
MAX_ROWS = 100_000
"""The most rows of one answer: queries times k."""
MAX_PAIRS = MAX_EVENTS = 10_000
MAX_ID_CHARACTERS = 256


@dataclass(frozen=True)
class ServerSettings:
    """The models, the stock list, the item table and the stream. It is sent to each worker process."""

    ref: str
    allow: IdSource | None = None
    exclude: IdSource | None = None
    items: str | None = None
    events: str | None = None
    challenger: str | None = None
    share: float = 0.0
    shared: Path | None = None
    """With several workers: a private folder for what they last read, in case a new worker cannot read it."""
    rules: str | None = None
    """The file of named sets of rules."""

    @property
    def name(self) -> str:
        """The registered model's name; for another REF, its last part with a hash of the whole."""
        if is_registered(self.ref):
            return re.split("[/@]", self.ref)[1]
        path = Path(self.ref).expanduser()
        place = str(path.resolve()) if path.exists() else redact_url(self.ref)
        return f"{Path(place).name[:50]}-{hashlib.sha256(place.encode()).hexdigest()[:8]}"

    def shared_path(self, name: str) -> Path | None:
        return self.shared / name if self.shared else None

    def stream(self) -> Stream:
        """A new connection to the stream of events."""
        return open_stream(default_folder(self.name) if self.events is None else self.events)


def token() -> str:
    """The bearer token that clients must send, or "" if there is none."""
    return os.environ.get(TOKEN_VARIABLE, "").strip()
