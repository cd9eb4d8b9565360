"""Before any training: chooses the holdout, and compares tonight's data with the champion's.

Each check returns the verdict that refuses the data, or None.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpan.core.config import RunConfig
from gpan.core.dataset import UNKNOWN, DataReport, Ids
from gpan.core.errors import InputError, NothingLikedError
from gpan.core.intervals import MIN_UNITS, PerExampleMetric
from gpan.core.task import GateScores
from gpan.events.cleaning.times import latest_possible
from gpan.events.events import MINUTE, format_time
from gpan.events.holdout import Holdout, hold_out
from gpan.events.learned import EventKeys, LearnedEvents
from gpan.events.log import Log
from gpan.ingest.events import GUESTS
from gpan.ingest.parse import BAD, NO_INTEREST, NO_ITEM_TYPES, OTHER_TYPES, RETURNS
from gpan.items.catalogue import ItemCatalogue
from gpan.items.table import folded
from gpan.recommender import Recommender
from gpan.workflows.retrain.champion import Champion
from gpan.workflows.retrain.gate import DecisionCode, RetrainPolicy, Verdict, check_holdout_size

MIN_SHARE = 0.5
"""Tonight's data must keep this share of whatever is counted: rows, known items, filled cells."""
MIN_RETURNING = 0.25
"""Of the log's usual share of returning users, the least that the latest events may have."""
UNUSABLE = (*BAD, "stray times", "stray ratings")
"""The reasons for dropping a row that may have been a customer's."""
UNWANTED = ("bots", "one-click sessions", GUESTS, OTHER_TYPES, NO_ITEM_TYPES, NO_INTEREST, RETURNS)
"""Reasons that sound data has in bulk too. They count only above MAX_UNWANTED_SHARE of the new rows."""
MAX_UNWANTED_SHARE = 0.9
MAX_LOST_END = 60 * MINUTE
"""Today's rules may end the same log a little earlier: its last sessions were one click and its echo."""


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
        refusal = check_time_range(events, learned) or check_users(log, saved, learned)
    if refusal or ends_early(events, learned):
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
        refusal = check_data_shift(holdout, saved.trained_on, learned, scores.objective)
    return Comparison(holdout, scores, saved, refusal or check_holdout_size(scores.objective.unit_count))


def check_dropped_rows(
    report: DataReport, config: RunConfig, champion: Recommender, new_events: int
) -> Verdict | None:
    """Refuse a night on which most new rows were dropped, beyond what the champion's data led one to expect.

    The new rows are found by subtracting the champion's counts, since a dropped row may have no valid time.
    """
    if not (before := champion.trained_on.get("read")):  # stored before format 4
        return None
    growth = 1 + new_events / before["events"]
    lost = {
        reason: max(0, round(report.dropped.get(reason, 0) - growth * before["dropped"].get(reason, 0)))
        for reason in (*UNUSABLE, *UNWANTED)
    }
    total = sum(lost.values())
    if config.data != champion.model.config.data:  # other settings may drop old rows too
        total = min(total, report.rows - before["rows"] - new_events)
    unusable = min(total, sum(lost[reason] for reason in UNUSABLE))
    if total < MIN_UNITS or (unusable <= new_events and total <= MAX_UNWANTED_SHARE * (total + new_events)):
        return None
    worst = max(UNUSABLE if unusable > new_events else lost, key=lost.__getitem__)
    note = f": {report.notes[worst]}" if worst in report.notes else ""
    return _refusal(
        DecisionCode.ROWS_DROPPED,
        f"Since the champion's data, {total:,} more rows were dropped and only {new_events:,} kept. "
        f"The main cause is {worst}{note}.",
    )


def ends_early(events: EventKeys, learned: LearnedEvents) -> bool:
    """Whether the data ends before the champion's did.

    Without times, event keys tell what is new, so only format 2, which stored none, goes by the row count.
    """
    slack = MAX_LOST_END if learned.older_rules and events.timed else 0
    return events.latest < learned.until - slack and (events.timed or not len(learned.keys))


def check_time_range(events: EventKeys, learned: LearnedEvents) -> Verdict | None:
    """Refuse data that ends before the champion's, or in the future."""

    def format_position(position: int) -> str:
        return format_time(position) if events.timed else f"row {position + 1:,}"

    ends = f"The data ends at {format_position(events.latest)}"
    if ends_early(events, learned):
        return _refusal(
            DecisionCode.DATA_ENDS_EARLY,
            f"{ends}, before the champion's, at {format_position(learned.until)}. "
            "This export is an old one, or the champion's had wrong times.",
        )
    if events.timed and learned.until <= latest_possible() < events.latest:
        return _refusal(DecisionCode.DATA_IN_FUTURE, f"{ends}, in the future.")
    return None


def check_users(log: Log, champion: Recommender, learned: LearnedEvents) -> Verdict | None:
    """Refuse data in which users have other ids, in the champion's own period or only since.

    Most of a night's users may well be new, so the latest are compared with what is usual in this log.
    """
    if (known := champion.vocabularies.get("users")) is None:
        return None
    user = log.groups.unit
    ids = log.rows.owner_texts()

    is_known = known.encode(ids) != UNKNOWN

    def refusal(users: NDArray[np.integer], which: str) -> Verdict:
        return _refusal(
            DecisionCode.USERS_CHANGED,
            f"The champion knows only {is_known[users].sum():,} of the {len(users):,} {which}. "
            "Check whether their ids have changed, as by a prefix or capitals.",
        )

    is_old = log.events.timestamps <= learned.until
    old = user[is_old]
    # Only its last events, since a champion with a window does not know the users before it.
    learned_users = pd.unique(old[-champion.trained_on["rows"] :])
    if len(learned_users) >= MIN_UNITS and is_known[learned_users].mean() < MIN_SHARE:
        return refusal(learned_users, "users of the period that it has learned")
    new = user[~is_old]
    usual = _returning_share(old if len(old) > len(new) else user, len(new))
    latest = pd.unique(new[::-1])[: 5 * MIN_UNITS]
    if usual * len(latest) >= MIN_UNITS / 2 and is_known[latest].mean() < MIN_RETURNING * usual:
        return refusal(latest, f"latest users, where {usual:.0%} usually return")
    return None


def _returning_share(user: NDArray[np.integer], events: int) -> float:
    """Of the users of the last `events` (from a tenth to half of all), the share that came before too."""
    edge = len(user) - int(np.clip(events, 1 + len(user) // 10, 1 + len(user) // 2))
    return float(np.isin(pd.unique(user[edge:]), user[:edge]).mean())


def check_data_shift(
    holdout: Holdout, trained_on: Mapping[str, Any], learned: LearnedEvents, champion: PerExampleMetric
) -> Verdict | None:
    """Refuse data that has shrunk, or whose items are mostly new to the champion."""
    echoes = holdout.log.dropped.get("echoes", 0) if learned.older_rules else 0  # those rules counted them
    if holdout.window == trained_on["window"] and holdout.rows + echoes < MIN_SHARE * trained_on["rows"]:
        reason = f"The data has {holdout.rows:,} rows, where the champion's had {trained_on['rows']:,}."
        return _refusal(DecisionCode.DATA_SHRANK, reason)
    if champion.unknown_items > MIN_SHARE and holdout.units >= MIN_UNITS:
        reason = (
            f"{champion.unknown_items:.0%} of the latest events are on items that the champion never saw."
        )
        return _refusal(DecisionCode.ITEMS_CHANGED, reason)
    return None


def check_item_table(table: ItemCatalogue, before: ItemCatalogue, log_items: Ids) -> Verdict | None:
    """Refuse a table that has lost most of its rows, a column or most of one: filters would find nothing."""
    for what, now, then in _table_counts(table, before, log_items):
        if now < MIN_SHARE * then:
            reason = f"The item table has {now:,} {what}, where the champion's had {then:,}."
            return _refusal(DecisionCode.DATA_SHRANK, reason)
    return None


def _table_counts(
    table: ItemCatalogue, before: ItemCatalogue, log_items: Ids
) -> Iterator[tuple[str, int, int]]:
    """What is counted, and how many `table` and the one `before` have."""

    def matched(own: ItemCatalogue) -> int:
        return int(pd.Index(own.listed).isin(log_items).sum())

    def filled(own: ItemCatalogue, place: slice) -> int:
        return int(own.features.values[:, place].any(1).sum())

    yield "rows", len(table.listed), len(before.listed)
    yield "rows for items of the log", matched(table), matched(before)
    columns = {folded(spec.name): (spec, place) for spec, place in table.featurizer.places()}
    for old, old_place in before.featurizer.places():
        spec, place = columns.get(folded(old.name), (None, slice(0)))
        cells = filled(before, old_place)
        if not spec or (old in before.attributes and spec.kind != old.kind):
            yield f"cells of {old.kind} in the column {old.name}", 0, cells
        elif cells >= MIN_SHARE * len(before.listed):  # a sparse column, such as a sale price, comes and goes
            yield f"filled cells in the column {old.name}", filled(table, place), cells
            if old in before.attributes:
                now = pd.Series(table.attributes[spec]).nunique()
                then = pd.Series(before.attributes[old]).nunique()
                yield f"different values in the column {old.name}", now, then


def _refusal(code: DecisionCode, reason: str) -> Verdict:
    return Verdict(code, f"{reason} If that is intended, run once with --accept-change.")
