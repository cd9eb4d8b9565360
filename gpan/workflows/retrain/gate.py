"""The gate's rules: whether the new data is fit to train on, and whether a challenger may be promoted."""

from collections.abc import Mapping
from typing import Any

from gpan.cleaning.times import latest_possible
from gpan.core.event_table import format_time
from gpan.core.holdout import Holdout
from gpan.core.intervals import MIN_UNITS, Gain, PerExampleMetric, paired_gain
from gpan.core.learned import EventKeys, LearnedEvents
from gpan.core.metrics import Metrics, metric_label
from gpan.core.task import Task
from gpan.workflows.retrain.policy import DecisionCode, Verdict

MIN_ROW_SHARE = 0.5
"""The new data must have at least this share of the rows that the champion's had."""
MAX_UNKNOWN_ITEM_SHARE = 0.5
_ACCEPT_CHANGE_HINT = "If that is intended, run once with --accept-change."


def ends_early(events: EventKeys, learned: LearnedEvents) -> bool:
    """Whether the data ends before the champion's did.

    Without times, event keys tell what is new, so only format 2, which stored none, goes by the row count.
    """
    return events.latest < learned.until and (events.timed or not len(learned.keys))


def check_time_range(events: EventKeys, learned: LearnedEvents) -> Verdict | None:
    """Refuse data that ends before the champion's, or in the future. None means that it passes."""

    def format_position(position: int) -> str:
        return format_time(position) if events.timed else f"row {position + 1:,}"

    ends = f"The data ends at {format_position(events.latest)}"
    if ends_early(events, learned):
        reason = "This export is an old one, or the champion's had wrong times."
        return Verdict(
            DecisionCode.DATA_ENDS_EARLY,
            f"{ends}, before the champion's, at {format_position(learned.until)}. "
            f"{reason} {_ACCEPT_CHANGE_HINT}",
        )
    if events.timed and learned.until <= latest_possible() < events.latest:
        return Verdict(DecisionCode.DATA_IN_FUTURE, f"{ends}, in the future. {_ACCEPT_CHANGE_HINT}")
    return None


def check_data_shift(
    holdout: Holdout, trained_on: Mapping[str, Any], champion: PerExampleMetric
) -> Verdict | None:
    """Refuse data that has shrunk, or whose items are mostly new to the champion. None means it passes."""
    if holdout.window == trained_on["window"] and holdout.rows < MIN_ROW_SHARE * trained_on["rows"]:
        reason = f"The data has {holdout.rows:,} rows, where the champion's had {trained_on['rows']:,}."
        return Verdict(DecisionCode.DATA_SHRANK, f"{reason} {_ACCEPT_CHANGE_HINT}")
    if champion.unknown_items > MAX_UNKNOWN_ITEM_SHARE and holdout.units >= MIN_UNITS:
        reason = (
            f"{champion.unknown_items:.0%} of the latest events are on items that the champion never saw."
        )
        return Verdict(DecisionCode.ITEMS_CHANGED, f"{reason} {_ACCEPT_CHANGE_HINT}")
    return None


def check_holdout_size(units: int) -> Verdict | None:
    """Refuse a holdout with too few sessions or users to compare models on. None means that it passes."""
    if not units:
        reason = (
            "The data has no event later than those the champion has learned, so nothing can be compared."
        )
        return Verdict(DecisionCode.NO_NEW_EVENTS, reason)
    if units < MIN_UNITS:
        reason = f"The holdout has {units} sessions or users, and it takes {MIN_UNITS} to judge a model."
        return Verdict(DecisionCode.TOO_FEW_EVENTS, reason)
    return None


def judge(
    task: Task[Any, Any],
    challenger: PerExampleMetric,
    baselines: Mapping[str, PerExampleMetric],
    champion: PerExampleMetric | None,
    margin: float,
) -> Verdict:
    """Decide whether the challenger may be promoted.

    It must be significantly better than every baseline, and neither significantly worse than the champion
    nor worse by more than the relative `margin`.
    """
    metric, sign = task.metric.removeprefix("val/"), task.objectives[task.metric]
    references = {**baselines, **({"champion": champion} if champion else {})}
    gains, evidence = _compare(metric, sign, challenger, references, "gain")

    def verdict(code: DecisionCode, claim: str, reference: str) -> Verdict:
        scores = _format_scores(metric, challenger, references[reference], gains[reference])
        return Verdict(code, f"The challenger {claim}: {scores}.", evidence)

    if refusal := check_holdout_size(challenger.unit_count):
        return Verdict(refusal.code, refusal.reason, evidence)
    for name in baselines:
        if gains[name].low <= 0:
            return verdict(DecisionCode.BELOW_BASELINE, f"does not clearly beat {name}", name)
    beaten = f"clearly beats {' and '.join(baselines)}"
    if not champion:
        return Verdict(
            DecisionCode.PROMOTED,
            f"The challenger {beaten}, and there was no champion to compare it with.",
            evidence,
        )
    if gains["champion"].high < 0:
        return verdict(DecisionCode.WORSE_THAN_CHAMPION, "is clearly worse than the champion", "champion")
    if gains["champion"].value < -margin * champion.metric:
        return verdict(
            DecisionCode.WORSE_THAN_CHAMPION, f"is over {margin:.1%} worse than the champion", "champion"
        )
    return verdict(DecisionCode.PROMOTED, f"{beaten}, and keeps up with the champion", "champion")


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
            scores = _format_scores(metric, challenger, references[name], gain)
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
        evidence |= {
            f"{key}/{name}": gain.value,
            f"{key}/{name}/low": gain.low,
            f"{key}/{name}/high": gain.high,
        }
    return gains, evidence


def _format_scores(metric: str, challenger: PerExampleMetric, reference: PerExampleMetric, gain: Gain) -> str:
    return (
        f"{metric_label(metric)} {challenger.metric:.4f} against {reference.metric:.4f}, "
        f"a gain of {gain.value:+.4f} (95% interval {gain.low:+.4f} to {gain.high:+.4f})"
    )
