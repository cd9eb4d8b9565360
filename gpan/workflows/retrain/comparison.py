"""Chooses the holdout on which a challenger is judged, and scores the champion on it."""

from dataclasses import dataclass

import numpy as np

import gpan.workflows.retrain.data_checks as checks
from gpan.core.errors import InputError, NothingLikedError
from gpan.core.task import GateScores
from gpan.events.holdout import Holdout, hold_out
from gpan.events.log import Log
from gpan.recommender import Recommender
from gpan.workflows.retrain.champion import Champion
from gpan.workflows.retrain.gate import check_holdout_size
from gpan.workflows.retrain.policy import DecisionCode, RetrainPolicy, Verdict


@dataclass(frozen=True)
class Comparison:
    """A retraining's holdout, and the champion's per-example scores on it."""

    holdout: Holdout
    champion_scores: GateScores | None = None
    """None where there is no champion that can be measured on this data."""
    warm_start_from: Recommender | None = None
    """The champion's model, if a challenger may start from it: it must not have seen the holdout."""
    refusal: Verdict | None = None
    """Set if a data check failed, so that no challenger is trained."""


def compare(log: Log, champion: Champion | None, policy: RetrainPolicy) -> Comparison:
    """Hold out the events that are new to the champion, score it on them, and check the data."""
    events, count, window = log.events, policy.holdout, policy.window_ns()
    saved, learned = champion and champion.recommender, champion and champion.learned(events)
    if not (saved and saved.record and learned):
        if champion and saved and not policy.accept_change:
            raise InputError(
                f"Cannot tell which of these events version {champion.number} has learned: it kept no "
                "record of that, or only one of its data and this data has times. To judge a challenger "
                "against the baselines alone, run once with --accept-change."
            )
        return Comparison(hold_out(log, None, count, window))
    refusal = None
    if not policy.accept_change:
        refusal = checks.check_time_range(events, learned) or checks.check_users(log, saved, learned)
    if refusal or checks.ends_early(events, learned):
        return Comparison(hold_out(log, None, count, window), refusal=refusal)

    new = learned.new_among(events)
    if saved.record.holdout and saved.trained_on["events"] == events.digest and not new.any():
        # Other settings on the same data: the champion's own holdout, with its scores from before its update.
        positions, stored_scores = saved.record.holdout
        new[positions] = True
        holdout = hold_out(log, new, count, window)
        scores = stored_scores.select(np.isin(positions, holdout.positions))
        return Comparison(holdout, scores, refusal=check_holdout_size(scores.objective.unit_count))
    holdout = hold_out(log, new, count, window)
    if not holdout.units:
        reason = (
            "The data has no event later than those the champion has learned, so nothing can be compared."
        )
        return Comparison(holdout, refusal=Verdict(DecisionCode.NO_NEW_EVENTS, reason))
    try:
        examples = holdout.log.test_examples(saved.model.config, saved.vocabularies)
    except NothingLikedError:
        return Comparison(hold_out(log, np.zeros_like(new), count, window), refusal=check_holdout_size(0))
    scores = saved.model.task.gate_scores(saved.model.evaluate(examples))
    if not policy.accept_change:
        refusal = checks.check_data_shift(holdout, saved.trained_on, learned, scores.objective)
    return Comparison(holdout, scores, saved, refusal or check_holdout_size(scores.objective.unit_count))
