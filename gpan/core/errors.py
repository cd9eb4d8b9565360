"""The two failures that users are told about in plain words."""

from collections.abc import Iterable
from difflib import get_close_matches

from gpan.core.redaction import redacted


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
