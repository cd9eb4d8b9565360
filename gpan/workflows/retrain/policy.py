"""A retraining's options, and the types of its result."""

from dataclasses import dataclass, field
from enum import StrEnum, auto

from gpan.core.errors import InputError
from gpan.core.metrics import Metrics
from gpan.workflows.request import parse_duration


@dataclass(frozen=True)
class RetrainPolicy:
    """The arguments that only `retrain` has."""

    window: str | None = None
    holdout: int | None = None
    margin: float | None = None
    warm: bool | None = None
    accept_change: bool = False
    max_age: str | None = None

    def __post_init__(self) -> None:
        if self.holdout is not None and self.holdout < 1:
            raise InputError(f"--holdout must be at least 1 example, not {self.holdout}.")
        if self.margin is not None and not 0 <= self.margin < 1:
            raise InputError(f"--margin is a share such as 0.02, from 0 to below 1, not {self.margin}.")
        self.window_ns()
        self.max_age_seconds()

    def window_ns(self) -> int | None:
        return None if self.window is None else round(_seconds(self.window, "--window") * 1e9)

    def max_age_seconds(self) -> float | None:
        return None if self.max_age is None else _seconds(self.max_age, "--max-age")


def _seconds(text: str, flag: str) -> float:
    if text.replace(".", "").isdigit():
        raise InputError(f"{flag} needs a unit, as in {text}d or {text}h.")
    return parse_duration(text, flag)


class DecisionCode(StrEnum):
    """How a retraining ended. docs/operations.md explains each."""

    PROMOTED = auto()
    ROWS_DROPPED = auto()
    STALE_DATA = auto()
    UNCHANGED = auto()
    DATA_ENDS_EARLY = auto()
    DATA_IN_FUTURE = auto()
    USERS_CHANGED = auto()
    NO_NEW_EVENTS = auto()
    DATA_SHRANK = auto()
    ITEMS_CHANGED = auto()
    TOO_FEW_EVENTS = auto()
    BELOW_BASELINE = auto()
    WORSE_THAN_CHAMPION = auto()
    WORSE_LISTS = auto()
    HELD = auto()
    OVERLAPPED = auto()


@dataclass(frozen=True)
class Verdict:
    """The outcome of a gate rule: its code, a sentence for the user, and the metrics behind it."""

    code: DecisionCode
    reason: str
    evidence: Metrics = field(default_factory=dict)


@dataclass(frozen=True, repr=False)
class Decision:
    """What `retrain` returns, and prints with --json."""

    promoted: bool
    decision: DecisionCode
    version: int | None
    """The challenger's, or None where none was trained."""
    reason: str
    champion: int | None
    run_id: str
    lag: str | None
    """How far the champion's training data ends before the log does."""
    lag_seconds: float | None
    """The same as a number, where there are times. It is negative if the log ends first."""
    data_age_seconds: float | None
    """How long ago the log's last event was."""
    metrics: Metrics

    @property
    def failed(self) -> bool:
        """Whether the data has stopped arriving in a usable form, for which the command exits with 1."""
        return self.decision in (DecisionCode.ROWS_DROPPED, DecisionCode.STALE_DATA)

    def __repr__(self) -> str:
        return f"<Decision {self.decision}, champion {self.champion}: {self.reason}>"
