"""Addresses as messages, tags and reports may show them: without user names, passwords and queries."""

import re
from pathlib import Path


def redact_url(address: str | Path) -> str:
    """A path or URL without credentials or query. If `a:b?c@d` is ambiguous, only the scheme is kept."""
    scheme, mark, rest = str(address).partition("://")
    if scheme in ("s3", "gs") and "@" not in rest:  # there, a `?` without `KEY=` is a wildcard
        return scheme + mark + re.sub(r"\?[\w-]+=.*", "", rest, flags=re.S)
    place, query = re.split(r"[?#]|$", rest, maxsplit=1)
    unclear = ":" in place and "@" in query
    return scheme + mark + ("..." if unclear else place.rpartition("@")[2])


def redacted(text: str) -> str:
    """`text` with credentials and queries removed from each URL in it."""
    return re.sub(r"://\S*", lambda url: redact_url(url[0]), text)


def printable(text: str) -> str:
    """`text` with control characters escaped, so that an id or a file name cannot control a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda c: ascii(c[0])[1:-1], text)
