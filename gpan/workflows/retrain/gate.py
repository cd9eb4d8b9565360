"""The gate's rules: whether tonight's data is fit to train on, and whether a challenger may be promoted."""

from collections.abc import Mapping
from typing import Any

from gpan.cleaning.times import latest_possible
from gpan.core.event_table import moment
from gpan.core.holdout import Holdout
from gpan.core.intervals import MIN_UNITS, Gain, PerExampleMetric, paired_gain
from gpan.core.learned import EventKeys, LearnedEvents
from gpan.core.metrics import metric_label
from gpan.core.task import Task
from gpan.workflows.retrain.policy import DecisionCode, Verdict

LEAST_ROWS = 0.5
MOST_UNKNOWN = 0.5
_IF_MEANT = "If that is meant, run once with --accept-change."


def ends_early(events: EventKeys, learned: LearnedEvents) -> bool:
    """Keys tell what is new in data without times. Format 2 had none, and went by the number of rows."""
    return events.latest < learned.until and (events.timed or not len(learned.keys))


def wrong_period(events: EventKeys, learned: LearnedEvents) -> Verdict | None:
    def spelt(at: int) -> str:
        return moment(at) if events.timed else f"row {at + 1:,}"

    ends = f"The data ends at {spelt(events.latest)}"
    if ends_early(events, learned):
        why = "This export is an old one, or the champion's had wrong times."
        return Verdict(
            DecisionCode.DATA_ENDS_EARLY,
            f"{ends}, before the champion's, at {spelt(learned.until)}. {why} {_IF_MEANT}",
        )
    if events.timed and learned.until <= latest_possible() < events.latest:
        return Verdict(DecisionCode.DATA_IN_FUTURE, f"{ends}, in the future. {_IF_MEANT}")
    return None


def collapse(held: Holdout, trained_on: Mapping[str, Any], champion: PerExampleMetric) -> Verdict | None:
    """Why the data looks broken, if it does."""
    if held.window == trained_on["window"] and held.rows < LEAST_ROWS * trained_on["rows"]:
        why = f"The data has {held.rows:,} rows, where the champion's had {trained_on['rows']:,}."
        return Verdict(DecisionCode.DATA_SHRANK, f"{why} {_IF_MEANT}")
    if champion.unknown_items > MOST_UNKNOWN and held.units >= MIN_UNITS:
        why = f"{champion.unknown_items:.0%} of the latest events are on items that the champion never saw."
        return Verdict(DecisionCode.ITEMS_CHANGED, f"{why} {_IF_MEANT}")
    return None


def too_few(units: int) -> Verdict | None:
    if not units:
        why = "The data has no event later than those the champion has learned, so nothing can be compared."
        return Verdict(DecisionCode.NO_NEW_EVENTS, why)
    if units < MIN_UNITS:
        why = f"The holdout has {units} sessions or users, and it takes {MIN_UNITS} to judge a model."
        return Verdict(DecisionCode.TOO_FEW_EVENTS, why)
    return None


def judge(
    task: Task[Any, Any],
    challenger: PerExampleMetric,
    baselines: Mapping[str, PerExampleMetric],
    champion: PerExampleMetric | None,
    margin: float,
) -> Verdict:
    """Clearly better than every baseline; worse than the champion neither clearly nor by over `margin`."""
    metric, sign = task.metric.removeprefix("val/"), task.objectives[task.metric]
    rivals = {**baselines, **({"champion": champion} if champion else {})}
    gains = {name: paired_gain(challenger, rival, sign) for name, rival in rivals.items()}
    evidence = {f"holdout/{metric}": challenger.metric}
    for name, gain in gains.items():
        evidence[f"holdout/{name}/{metric}"] = rivals[name].metric
        evidence |= {f"gain/{name}": gain.value, f"gain/{name}/low": gain.low, f"gain/{name}/high": gain.high}

    def verdict(code: DecisionCode, claim: str, rival: str) -> Verdict:
        figures = f"{metric_label(metric)} {challenger.metric:.4f} against {rivals[rival].metric:.4f}"
        return Verdict(code, f"The challenger {claim}: {figures}, {_spelt(gains[rival])}.", evidence)

    if few := too_few(challenger.unit_count):
        return Verdict(few.code, few.reason, evidence)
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


def _spelt(gain: Gain) -> str:
    return f"a gain of {gain.value:+.4f} (95% interval {gain.low:+.4f} to {gain.high:+.4f})"
