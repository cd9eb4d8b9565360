"""What a user asks of a retraining, and what it answers."""

from dataclasses import dataclass, field

from gpan.core.contracts import Metrics
from gpan.core.errors import InputError
from gpan.ops.request import duration


@dataclass(frozen=True)
class Policy:
    """The arguments that only `retrain` has."""

    window: str | None = None
    holdout: int | None = None
    margin: float | None = None
    warm: bool | None = None
    accept_change: bool = False

    def __post_init__(self) -> None:
        if self.holdout is not None and self.holdout < 1:
            raise InputError(f"--holdout must be at least 1 example, not {self.holdout}.")
        if self.margin is not None and not 0 <= self.margin < 1:
            raise InputError(f"--margin is a share such as 0.02, from 0 to below 1, not {self.margin}.")

    def window_ns(self) -> int | None:
        if self.window is not None and self.window.replace(".", "").isdigit():
            raise InputError(f"--window needs a unit, as in {self.window}d or {self.window}h.")
        return None if self.window is None else round(duration(self.window, "--window") * 1e9)


@dataclass(frozen=True)
class Decision:
    """What `retrain` returns, and prints with --json."""

    promoted: bool
    version: int | None
    """The challenger's, or None where none was trained."""
    reason: str
    champion: int | None
    run_id: str | None = None
    lag: str | None = None
    """How far the champion's training data ends before the log does."""
    metrics: Metrics = field(default_factory=dict)
