"""Addresses as messages, tags and reports may show them: without user names, passwords and queries."""

import re
from pathlib import Path


def shown(address: str | Path) -> str:
    """One path or URL. A password may hold any mark, and a query may hold an @."""
    text = str(address)
    if "://" not in text:
        return text
    return re.sub(r"[?#].*", "", re.sub(r"(?<=://)([^/]*@)?([^?]*@)?", "", text))


def redacted(text: str) -> str:
    """Any text, with each URL in it as `shown` has it."""
    return re.sub(r"://\S*", lambda url: shown(url[0]), text)
