"""Addresses as messages, tags and reports may show them: without user names, passwords and queries."""

import re
from pathlib import Path


def shown(address: str | Path) -> str:
    """One path or URL. Where `a:b?c@d` could be a password or a query, only the scheme is safe."""
    scheme, mark, rest = str(address).partition("://")
    place, query = re.split(r"[?#]|$", rest, maxsplit=1)
    unclear = ":" in place and "@" in query
    return scheme + mark + ("..." if unclear else place.rpartition("@")[2])


def redacted(text: str) -> str:
    """Any text, with each URL in it as `shown` has it."""
    return re.sub(r"://\S*", lambda url: shown(url[0]), text)


def printable(text: str) -> str:
    """With control characters spelt out, so that an id or a file's name cannot steer a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda c: ascii(c[0])[1:-1], text)
