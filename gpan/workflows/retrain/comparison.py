"""The events on which tonight's challenger is judged, and how the champion does on them."""

from dataclasses import dataclass, replace

import numpy as np

import gpan.workflows.retrain.gate as gate
from gpan.core.errors import InputError
from gpan.core.holdout import Holdout, hold_out
from gpan.core.intervals import PerExampleMetric
from gpan.core.log import Log
from gpan.recommender import Recommender
from gpan.workflows.retrain.champion import Champion
from gpan.workflows.retrain.policy import RetrainPolicy, Verdict


@dataclass(frozen=True)
class Comparison:
    held: Holdout
    champion: PerExampleMetric | None = None
    """None where there is no champion that can be measured on this data."""
    start: Recommender | None = None
    """The champion's model, if a challenger may start from it: it must not know the holdout."""
    refusal: Verdict | None = None
    """Why no challenger is worth training."""


def compare(log: Log, champion: Champion | None, policy: RetrainPolicy) -> Comparison:
    events, count, window = log.events, policy.holdout, policy.window_ns()
    saved, learned = champion and champion.saved, champion and champion.learned(events)
    if not (saved and saved.record and learned):
        if champion and saved and not policy.accept_change:
            raise InputError(
                f"It cannot be told which of these events version {champion.number} has learned: it kept no "
                "record of that, or only one of its data and this data has times. To judge a challenger "
                "against the baselines alone, run once with --accept-change."
            )
        return Comparison(hold_out(log, None, count, window))
    period = gate.wrong_period(events, learned)
    if (period and not policy.accept_change) or gate.ends_early(events, learned):
        return Comparison(
            hold_out(log, None, count, window), refusal=None if policy.accept_change else period
        )

    unlearned = ~learned.holds(events)
    if saved.record.holdout and saved.trained_on["events"] == events.digest and not unlearned.any():
        # Other settings on the same data: the champion's own holdout, as it scored before it learned it.
        positions, then = saved.record.holdout
        unlearned[positions] = True
        held = hold_out(log, unlearned, count, window)
        asked = np.isin(positions, held.positions)
        outcomes = replace(then, values=then.values[asked], units=then.units[asked])
        return Comparison(held, outcomes, refusal=gate.too_few(held.units))
    held = hold_out(log, unlearned, count, window)
    if not held.units:
        return Comparison(held, refusal=gate.too_few(0))
    outcomes = saved.model.evaluate_per_example(
        held.log.test_examples(saved.model.config, saved.vocabularies)
    )
    collapsed = None if policy.accept_change else gate.collapse(held, saved.trained_on, outcomes)
    return Comparison(held, outcomes, saved, collapsed or gate.too_few(held.units))
