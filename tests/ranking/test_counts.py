"""`Counts.add` against a count by hand."""

import math
from collections import namedtuple
from functools import reduce
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from gpan.core.dataset import UNKNOWN, Queries
from gpan.core.histories import Histories
from gpan.ranking import counts as columns
from gpan.ranking import kernels, patched
from gpan.ranking.counts import SHRINK, Counts
from gpan.ranking.events import FlatEvents
from gpan.ranking.pairs import PAIR_SIGNALS, SHARE_UNIT, pair_signals

ITEMS, LOG_SIZE = 12, 200
ALL = np.arange(ITEMS + 1)
Event = namedtuple("Event", "item liked type moment weight", defaults=(True, UNKNOWN, UNKNOWN, 1.0))
EVENTS = st.builds(
    Event,
    st.integers(0, ITEMS - 1),
    st.booleans(),
    st.integers(UNKNOWN, 5),
    st.integers(UNKNOWN, 1),
    st.sampled_from([1.0, 3.0]),
)
LOGS = st.lists(st.lists(EVENTS, max_size=16), max_size=6)
"""Histories, of which each comes whole after the one before."""
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def plain(*histories):
    return [[Event(item) for item in history] for history in histories]


def added(counts, log, counted=None):
    """`counted` says, for each history, how many of its events the `counts` hold already."""
    events = [event for history in log for event in history]
    edges = torch.tensor([0, *map(len, log)]).cumsum(0)

    def column(name, kind):
        return torch.tensor([getattr(event, name) for event in events], dtype=kind)

    histories = Histories(
        column("item", torch.long),
        edges[:-1],
        edges[1:],
        column("liked", torch.bool),
        torch.arange(len(log)),
        type=column("type", torch.int32),
        moment=column("moment", torch.int32),
    )
    counted = counted or [0] * len(log)
    is_new = np.array(
        [n >= old for own, old in zip(log, counted, strict=True) for n in range(len(own))], bool
    )
    age = np.where(is_new, is_new.sum() - is_new.cumsum(), -1)
    return counts.add(FlatEvents.of(histories), age, column("weight", torch.float32).numpy())


def counts_of(log):
    return added(Counts.empty(ITEMS, LOG_SIZE), log)


def pairs(counts):
    """[items, partners, channels], as of now."""
    table, decay = np.zeros((ITEMS + 1, ITEMS + 1, kernels.CHANNELS)), counts.scales(ALL)[0]
    for item in ALL:
        row = counts.pairs(ALL[[item]])
        np.add.at(table[item], row.partners, row.values * decay[item])
    return table


def totals(counts):
    return counts.row_totals[ALL] * counts.scales(ALL)[0]


def slow_items(log):
    found, clock, size = np.zeros((ITEMS + 1, columns.BY_TYPE.stop)), 0, sum(map(len, log))
    for history in log:
        for item in {event.item for event in history}:
            found[item, columns.HISTORIES] += 1
        for event in history:
            clock += 1
            own, like = found[event.item], event.liked * event.weight
            if not own[columns.EVENTS]:
                own[columns.FIRST_SEEN] = clock
            own[columns.EVENTS] += 1
            own[columns.LIKES] += like
            own[columns.FADING] += [
                like * math.exp((clock - size) / span / LOG_SIZE) for span in columns.SPANS
            ]
            own[columns.BY_TYPE] += np.arange(columns.TYPES) == event.type
    return found


def slow_pairs(log):
    found, to_come = np.zeros((ITEMS + 1, ITEMS + 1, kernels.CHANNELS)), sum(map(len, log))
    for history in log:
        items = [event.item for event in history]
        for here, there in product(range(len(history)), repeat=2):
            if items[here] == items[there]:
                continue
            own, distance = found[items[here], items[there]], abs(here - there)
            are_first = items.index(items[here]) == here and items.index(items[there]) == there
            if are_first and distance <= kernels.SHARED_REACH:
                own[kernels.SHARED] += 1
                own[kernels.WALK] += 1 / min(len(history), 2 * kernels.SHARED_REACH)
            if distance > kernels.NEAR_REACH:
                continue
            age = to_come - 1 - max(here, there)
            left = {channel: math.exp(-age / span / LOG_SIZE) for channel, span in columns.PAIR_SPANS.items()}
            own[kernels.NEAR] += distance**-0.5
            own[kernels.NEAR_LATELY] += distance**-0.5 * left[kernels.NEAR_LATELY]
            moments = {event.moment for event in history[min(here, there) : max(here, there) + 1]}
            if len(moments) > 1 or UNKNOWN in moments:
                own[kernels.AFTER if there > here else kernels.BEFORE] += 1 / distance
                own[kernels.AFTER_LATELY] += (there > here) / distance * left[kernels.AFTER_LATELY]
        to_come -= len(history)
    return found


@given(LOGS)
@example(plain([0, 1, *[2] * kernels.SHARED_REACH, 3, *[2] * kernels.SHARED_REACH, 0, 4]))
def test_counts_equal_a_count_by_hand(log):
    counts, slow = counts_of(log), slow_pairs(log)
    np.testing.assert_allclose(counts.items[ALL], slow_items(log), **CLOSE)
    np.testing.assert_allclose(pairs(counts), slow, **CLOSE)
    np.testing.assert_allclose(totals(counts), slow.sum(1), **CLOSE)
    assert counts.clock[0] == sum(map(len, log))


@given(st.lists(LOGS, min_size=2, max_size=4), st.booleans())
def test_whole_histories_in_pieces_count_as_they_do_at_once_and_older_counts_stay(pieces, is_large):
    steps = [Counts.empty(ITEMS, LOG_SIZE)]
    with pytest.MonkeyPatch.context() as patch:
        if is_large:
            patch.setattr(patched, "MAX_COPIED_ROWS", 1)
            patch.setattr(patched, "MAX_PATCHED_SHARE", 0.9)
        for piece in pieces:
            added(steps[-1], plain([0, 1, 2]))  # counts that share its pool, and are thrown away
            steps.append(added(steps[-1], piece))
    for done, counts in enumerate(steps):
        whole = counts_of([history for piece in pieces[:done] for history in piece])
        for own in (counts, Counts.of_tensors(counts.tensors())):
            np.testing.assert_allclose(own.items[ALL], whole.items[ALL], **CLOSE)
            np.testing.assert_allclose(pairs(own), pairs(whole), **CLOSE)
            np.testing.assert_allclose(totals(own), totals(whole), **CLOSE)
            np.testing.assert_allclose(own.totals, whole.items[ALL].sum(0), **CLOSE)
            np.testing.assert_allclose(own.rarity[ALL], whole.rarity[ALL], **CLOSE)


@given(st.lists(LOGS.filter(any), min_size=2, max_size=4))
def test_the_leaders_hold_the_most_liked_items_under_each_decay(pieces):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(columns, "LEADERS", 2)
        counts = reduce(added, pieces, Counts.empty(ITEMS, LOG_SIZE))
    best = [np.sort(counts.items[own][:, columns.FADING], 0)[-2:] for own in (counts.leaders, ALL)]
    np.testing.assert_allclose(*best, **CLOSE)


@given(LOGS, st.lists(EVENTS, max_size=16), st.integers(0, 16))
def test_a_history_that_goes_on_counts_as_a_whole_one_but_for_its_length(log, history, edge):
    stored = Counts.of_tensors(counts_of([*log, history[:edge]]).tensors())
    counts, whole = added(stored, [history], [edge]), counts_of([*log, history])
    exact = np.arange(kernels.CHANNELS) != kernels.WALK
    np.testing.assert_allclose(counts.items[ALL], whole.items[ALL], **CLOSE)
    np.testing.assert_allclose(pairs(counts)[..., exact], pairs(whole)[..., exact], **CLOSE)


def test_an_item_keeps_only_its_strongest_partners_and_the_totals_of_all(monkeypatch):
    monkeypatch.setattr(columns, "MIN_PARTNERS", 2)
    monkeypatch.setattr(columns, "MAX_PARTNERS", 2)
    log = plain([0, 1], [0, 2], [0, 3], [0, 1], [0, 1], [0, 3])
    counts, slow = counts_of(log), slow_pairs(log)
    assert pairs(counts)[0].any(1).nonzero()[0].tolist() == [1, 3]
    np.testing.assert_allclose(pairs(counts)[0, [1, 3]], slow[0, [1, 3]], **CLOSE)
    np.testing.assert_allclose(totals(counts), slow.sum(1), **CLOSE)


@given(LOGS.filter(lambda log: slow_pairs(log).any()))
def test_a_unit_is_the_mean_cosine_of_the_pairs_that_have_one(log):
    counts, slow = counts_of(log), slow_pairs(log)[..., kernels.SHARED]
    histories = slow_items(log)[:, columns.HISTORIES].clip(min=1)
    cosines = slow / np.outer(histories, histories) ** 0.5
    assert counts.units[kernels.SHARED] == pytest.approx(cosines[slow > 0].mean(), abs=1e-3)


@given(LOGS, st.lists(st.integers(0, ITEMS), min_size=1, max_size=6))
def test_a_pair_signal_is_a_share_or_a_cosine_of_the_count_by_hand(log, query):
    counts, slow = counts_of(log), slow_pairs(log)
    events = FlatEvents.of(Queries.of(np.array(query), [len(query)]))
    fast = pair_signals(counts, events, events.item < ITEMS, np.array([0, ITEMS]), np.arange(ITEMS))
    fast = dict(zip(PAIR_SIGNALS, fast, strict=True))
    after = slow[query[-1], :ITEMS, kernels.AFTER]
    share = after / (after.sum() + SHRINK[kernels.AFTER])
    np.testing.assert_allclose(fast["sequence.after_last"], np.log1p(share / SHARE_UNIT), **CLOSE)
    histories = slow_items(log)[:, columns.HISTORIES].clip(min=1)
    cosines = slow[..., kernels.NEAR] / np.outer(histories, histories) ** 0.5 / counts.units[kernels.NEAR]
    np.testing.assert_allclose(fast["nearby.cosine"], np.log1p(cosines[query, :ITEMS].sum(0)), **CLOSE)
