"""The failures that users are told about in plain words, and what such messages must leave out."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path


class InputError(ValueError):
    """Something the user gave is wrong. The message names it and says what to do."""

    def __init__(self, message: str) -> None:
        super().__init__(redacted(message))


class NothingLikedError(InputError):
    """A part of a log has no liked event, so lists can neither learn from it nor be measured on it."""


class TrainingError(RuntimeError):
    """A run with valid input could not finish."""


class UnknownIdWarning(UserWarning):
    """A query has an id that the model does not know."""


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is none of `known`, suggesting the nearest."""
    names = sorted(known)
    nearest = get_close_matches(name.lower(), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"Unknown {kind} {name!r}.{hint} Known: {', '.join(names) or 'none'}.")


def describe_error(error: Exception) -> str:
    """The message of one of our own errors, or the type and message of any other."""
    return str(error) if isinstance(error, InputError | TrainingError) else f"{type(error).__name__}: {error}"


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
