"""Whether a challenger may replace the champion."""

from collections.abc import Mapping
from dataclasses import dataclass

from gpan.core.contracts import Metrics, Task
from gpan.core.intervals import FEWEST_UNITS, Gain, Outcomes, paired_gain

LEAST_ROWS = 0.5
MOST_UNKNOWN = 0.5


@dataclass(frozen=True)
class Verdict:
    passed: bool
    reason: str
    evidence: Metrics


def collapse(rows: int, usual_rows: int, champion: Outcomes) -> str | None:
    """Why the data looks broken, if it does."""
    if rows < LEAST_ROWS * usual_rows:
        return f"the data has {rows:,} rows, where the champion's had {usual_rows:,}"
    if champion.unknown_items > MOST_UNKNOWN:
        return f"{champion.unknown_items:.0%} of the latest events are on items that the champion never saw"
    return None


def judge(
    task: Task,
    challenger: Outcomes,
    baselines: Mapping[str, Outcomes],
    champion: Outcomes | None,
    margin: float,
) -> Verdict:
    """Clearly better than every baseline, and at most `margin` (a share) worse than the champion."""
    metric, sign = task.metric.removeprefix("val/"), task.goals[task.metric]
    rivals = {**baselines, **({"champion": champion} if champion else {})}
    gains = {name: paired_gain(challenger, rival, sign) for name, rival in rivals.items()}
    evidence = {f"holdout/{metric}": challenger.metric}
    for name, gain in gains.items():
        evidence[f"holdout/{name}/{metric}"] = rivals[name].metric
        evidence |= {f"gain/{name}": gain.value, f"gain/{name}/low": gain.low, f"gain/{name}/high": gain.high}

    def against(name: str) -> str:
        return f"{metric} {challenger.metric:.4f} against {rivals[name].metric:.4f}, {_spelt(gains[name])}"

    if (units := challenger.unit_count) < FEWEST_UNITS:
        reason = f"The holdout has {units} sessions or users, and it takes {FEWEST_UNITS} to judge a model."
        return Verdict(False, reason, evidence)
    for name in baselines:
        if gains[name].low <= 0:
            return Verdict(False, f"The challenger does not clearly beat {name}: {against(name)}.", evidence)
    beaten = f"The challenger clearly beats {' and '.join(baselines)}"
    if not champion:
        return Verdict(True, f"{beaten}, and there was no champion.", evidence)
    if gains["champion"].value < -margin * champion.metric:
        reason = f"The challenger is over {margin:.1%} worse than the champion: {against('champion')}."
        return Verdict(False, reason, evidence)
    return Verdict(True, f"{beaten}, and keeps up with the champion: {against('champion')}.", evidence)


def _spelt(gain: Gain) -> str:
    return f"a gain of {gain.value:+.4f} (95% interval {gain.low:+.4f} to {gain.high:+.4f})"
