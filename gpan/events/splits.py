"""Where a log is cut. Its events are put in an order in which those to hold out stand last."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpan.core.dataset import splitmix64
from gpan.core.errors import InputError
from gpan.core.sorting import counts_of, stable_order
from gpan.events.events import Events, hashes_of
from gpan.events.moments import SAMPLE_ROWS, follows_ranks, id_ranks, run_starts

TEST_SHARE = 0.1
MIN_CAP = 50
TIME, USER, LAST, RANDOM = "time", "user", "last", "random"
IN_WORDS = {
    TIME: "by time",
    USER: "by each user's latest {noun}",
    LAST: "by each user's last event",
    RANDOM: "at random (seeded)",
}


def group_starts(events: Events) -> NDArray[np.bool_]:
    """For each event, whether it begins what no split may cut: a session, a user's moment, or just itself."""
    role = "session" if events.owner_role == "session" else "moment"
    return run_starts(events.columns[role]) if role in events.columns else np.ones(len(events), bool)


def group_lengths(events: Events) -> NDArray[np.int64]:
    return np.diff(np.flatnonzero(group_starts(events)), append=len(events))


def start_of_group(events: Events, row: int) -> int:
    """The last row up to `row` at which `events` may be cut."""
    if not 0 < row < len(events):
        return max(row, 0)
    return row - int(group_starts(events[: row + 1])[::-1].argmax())


def start_of_last_groups(events: Events, count: int) -> int:
    """The row at which the last `count` groups begin."""
    return int(np.flatnonzero(group_starts(events))[-count:][0]) if count and len(events) else len(events)


def possible_examples(events: Events) -> NDArray[np.bool_]:
    """For each event, whether it can be an example's target. A session's first click cannot."""
    return ~group_starts(events) if events.owner_role == "session" else np.ones(len(events), bool)


def measurable(events: Events) -> NDArray[np.bool_]:
    """The `possible_examples` that are of the goal's type, if there is one. Another must lead up to it."""
    if "goal" not in events.columns:
        return possible_examples(events)
    goal = events.columns["goal"]
    if events.owner_role != "session":
        return goal
    others = (~goal).cumsum() - ~goal
    return np.asarray(goal & (others > np.maximum.accumulate(others * group_starts(events))))


def are_examples(events: Events) -> NDArray[np.bool_]:
    """The column `example`, or else all that can be."""
    return events.columns["example"] if "example" in events.columns else possible_examples(events)


def choose_order(events: Events, split: str, noun: str) -> tuple[str, str]:
    """For users' events that are oldest first: the order that `data.split` means, and that in words."""
    if split == TIME and events.times is None:
        raise InputError(
            f"data.split=time needs times, and {events.name} has none. Choose user, last or random."
        )
    if split in IN_WORDS:
        order, why = split, ""
    elif events.times is not None:
        why = _why_not_by_time(events)
        order = USER if why else TIME
    elif "moment" not in events.columns and (events.mostly_sets or _is_sorted_by_item(events[:SAMPLE_ROWS])):
        order, why = RANDOM, ", since there are no times and the rows are sorted by item (data.split)"
    else:
        order, why = USER, ", in the order of the rows (data.split)"
    return order, IN_WORDS[order].format(noun=noun) + why


def in_order(events: Events, order: str) -> NDArray[np.int64] | slice:
    """The indices that put users' events, oldest first, in that `order`. A moment counts as one event."""
    if order == TIME:
        return slice(None)
    sort = {RANDOM: _at_random, LAST: _by_distance_from_the_end, USER: _by_position_in_history}[order]
    if "moment" not in events.columns:
        return sort(events)
    starts = group_starts(events)
    return stable_order(np.argsort(sort(events[starts]))[starts.cumsum() - 1])


def start_of_last_moments(events: Events) -> int:
    """For events in the order LAST: the row at which the last moments of users with several begin."""
    return start_of_last_groups(events, int((np.bincount(events.owners[group_starts(events)]) > 1).sum()))


def under_cap(
    units: NDArray[np.integer], sizes: NDArray[np.int64], share: float, total: float = np.inf
) -> NDArray[np.bool_]:
    """For each event, whether it may count in a figure that no one of its `units` is to decide.

    A unit, which is a session or a user with `sizes` examples, keeps only its last events. Their number is
    `share` of the examples kept (counting at most `total`), but at least 5 times the 90th percentile.
    """
    keep = np.ones(len(units), bool)
    limit = int(sizes.max(initial=0))
    if share >= 1 or limit <= MIN_CAP:
        return keep
    filled = sizes[sizes > 0]
    floor = max(MIN_CAP, 5 * int(np.quantile(filled, 0.9, method="lower")))
    while (lower := max(floor, int(share * min(total, filled.clip(max=limit).sum())))) < limit:
        limit = lower
    over = np.flatnonzero((sizes > limit)[units])[::-1]
    keep[over] = _occurrences(units[over]) < limit
    return keep


def capped(events: Events, share: float) -> Events:
    """`events`, with no more examples of one session or user than `under_cap` allows."""
    sizes = counts_of(events.owners[possible_examples(events)], len(events.owner_ids))
    keep = under_cap(events.owners, sizes, share)
    return events if keep.all() else events.with_columns(example=are_examples(events) & keep)


def _occurrences(keys: NDArray[Any]) -> NDArray[np.int64]:
    """For each key, how often it has come before. Where keys often repeat, this beats a sort."""
    return np.asarray(pd.Series(keys).groupby(keys).cumcount(), np.int64)


def _at_random(events: Events) -> NDArray[np.int64]:
    pairs = events.pairs()
    return np.argsort(pairs ^ splitmix64(_occurrences(pairs).astype(np.uint64)))


def _by_distance_from_the_end(events: Events) -> NDArray[np.int64]:
    """A user's first event is never held out."""
    following = _occurrences(events.owners[::-1])[::-1]
    return stable_order(-np.where(_occurrences(events.owners) == 0, len(events), following))


def _by_position_in_history(events: Events) -> NDArray[np.int64]:
    """Every user's first event first, and their latest last.

    A user's n events stand at even steps of 1 / n from a random start, so any share taken from the end is
    about that share of every user's events.
    """
    user = events.owners
    place = _occurrences(user)
    start = splitmix64(hashes_of(events.owner_ids)) / 2.0**64
    return np.argsort((place + start[user]) / np.bincount(user)[user] * (place > 0), kind="stable")


def _why_not_by_time(events: Events) -> str:
    """Why each user's latest events make a better test part than the log's; or empty."""
    user = events.owners
    edge = len(user) - round(TEST_SHARE * len(user))
    has_past = counts_of(user[:edge], len(events.owner_ids)) > 0
    unknown = max(
        (~has_past[users]).sum() / max(1, len(users)) for users in (user[edge:], np.unique(user[edge:]))
    )
    # Where most users have only one event, they are unknown under any split.
    repeated = len(user) - len(np.unique(user)) >= 2 * TEST_SHARE * len(user)
    reason = f", since by time {unknown:.0%} of the test part would be new users (data.split)"
    return reason if unknown > 0.5 and repeated else ""


def _is_sorted_by_item(events: Events) -> bool:
    """Whether nearly every user's rows follow one order of the items. That says nothing of time."""
    by_user = stable_order(events.owners)
    same_user = np.diff(events.owners[by_user]) == 0
    first_seen = pd.Index(pd.unique(events.items)).get_indexer(pd.RangeIndex(len(events.item_ids)))
    return follows_ranks(events.items[by_user], same_user, [*id_ranks(events.item_ids), first_seen])
