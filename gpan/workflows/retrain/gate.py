"""The gate: its options, its verdicts, and whether a challenger's scores on the holdout let it pass."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any

from gpan.core.errors import InputError
from gpan.core.intervals import MIN_UNITS, Gain, PerExampleMetric, paired_gain
from gpan.core.metrics import Metrics
from gpan.core.task import Task
from gpan.workflows.baselines import format_gain
from gpan.workflows.request import parse_age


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

    @property
    def starts_warm(self) -> bool:
        return self.window is not None if self.warm is None else self.warm

    def window_ns(self) -> int | None:
        return None if self.window is None else round(parse_age(self.window, "--window") * 1e9)

    def max_age_seconds(self) -> float | None:
        return None if self.max_age is None else parse_age(self.max_age, "--max-age")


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


def check_holdout_size(units: int) -> Verdict | None:
    """Refuse a holdout with too few sessions or users to compare models on. None means that it passes."""
    if units >= MIN_UNITS:
        return None
    reason = f"The holdout has {units} sessions or users to score, and it takes {MIN_UNITS} to judge a model."
    return Verdict(DecisionCode.TOO_FEW_EVENTS, reason)


def judge(
    task: Task[Any, Any],
    challenger: PerExampleMetric,
    baselines: Mapping[str, PerExampleMetric],
    champion: PerExampleMetric | None,
    margin: float,
) -> Verdict:
    """Decide whether the challenger may be promoted.

    It must not be significantly worse than a baseline or the champion, nor trail the champion by more than
    the relative `margin`. A tie with a baseline passes: where customers mostly repeat, ties are usual.
    """
    metric, sign = task.metric.removeprefix("val/"), task.objectives[task.metric]
    references = {**baselines, **({"champion": champion} if champion else {})}
    gains, evidence = _compare(metric, sign, challenger, references, "gain")

    def verdict(code: DecisionCode, claim: str, reference: str, advice: str = "") -> Verdict:
        scores = format_gain(metric, challenger, references[reference], gains[reference])
        return Verdict(code, f"The challenger {claim}: {scores}.{advice}", evidence)

    if refusal := check_holdout_size(challenger.unit_count):
        return Verdict(refusal.code, refusal.reason, evidence)
    best = max(baselines, key=lambda name: sign * baselines[name].metric)
    if ahead := [name for name in baselines if gains[name].high < 0]:
        name = best if best in ahead else ahead[0]
        advice = f" Search for better settings with --trials, or ship that baseline with --model {name}."
        return verdict(DecisionCode.BELOW_BASELINE, f"is clearly worse than {name}", name, advice)
    standing = f"clearly beats {best}" if gains[best].low > 0 else f"is level with {best}"
    if not champion:
        return verdict(DecisionCode.PROMOTED, f"had no champion to meet, and {standing}", best)
    if gains["champion"].high < 0:
        return verdict(DecisionCode.WORSE_THAN_CHAMPION, "is clearly worse than the champion", "champion")
    if gains["champion"].value < -margin * champion.metric:
        return verdict(
            DecisionCode.WORSE_THAN_CHAMPION, f"is over {margin:.1%} worse than the champion", "champion"
        )
    return verdict(DecisionCode.PROMOTED, f"{standing}, and keeps up with the champion", "champion")


def check_lists(
    verdict: Verdict,
    metric: str,
    challenger: PerExampleMetric,
    references: Mapping[str, PerExampleMetric],
    *,
    ranks: bool,
) -> Verdict:
    """`verdict` on a model's ratings, overturned if its lists are significantly worse than a reference's.

    Unless the model `ranks`, it is not expected to match popularity, and that gap is only recorded.
    """
    gains, evidence = _compare(metric, 1, challenger, references, "list_gain")
    evidence |= verdict.evidence
    for name, gain in gains.items():
        if verdict.code == DecisionCode.PROMOTED and gain.high < 0 and (ranks or name == "champion"):
            scores = format_gain(metric, challenger, references[name], gain)
            whose = "the champion's" if name == "champion" else f"{name}'s"
            reason = f"The challenger's ratings pass, but its lists are clearly worse than {whose}: {scores}."
            return Verdict(DecisionCode.WORSE_LISTS, reason, evidence)
    return Verdict(verdict.code, verdict.reason, evidence)


def _compare(
    metric: str, sign: int, challenger: PerExampleMetric, references: Mapping[str, PerExampleMetric], key: str
) -> tuple[dict[str, Gain], Metrics]:
    """The challenger's gain over each reference, and all figures as metrics, with the gains under `key`."""
    gains = {name: paired_gain(challenger, reference, sign) for name, reference in references.items()}
    evidence = {f"holdout/{metric}": challenger.metric}
    for name, gain in gains.items():
        evidence[f"holdout/{name}/{metric}"] = references[name].metric
        evidence[f"{key}/{name}"] = gain.value
        evidence |= {f"{key}/{name}/low": gain.low, f"{key}/{name}/high": gain.high}
    return gains, evidence
