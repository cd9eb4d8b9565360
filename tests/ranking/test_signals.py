"""The compiled groups of signals against their definitions, worked out for one candidate at a time."""

from dataclasses import replace
from itertools import chain

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpan.core.dataset import NO_TIME, Queries
from gpan.ranking.candidates import OWN_FADE
from gpan.ranking.counts import BY_TYPE, EVENTS, FADING, FIRST_SEEN, HISTORIES, LIKES
from gpan.ranking.signals import DAY, UNKNOWN_LOG_PROBABILITY, signals_of
from tests.ranking.test_scoring import trained

EVENT = st.tuples(st.sampled_from([0, 1, 2, 3, 50, 230]), st.none() | st.integers(0, 9 * DAY), st.booleans())
"""An item, the seconds since the last event if it has a time, and whether it begins a moment."""
QUERIES = st.lists(st.lists(EVENT, min_size=1, max_size=7), min_size=1, max_size=3)


def candidates_of(kind, lists):
    item, gap, begins = zip(*chain(*lists), strict=True)
    time = np.where([own is None for own in gap], NO_TIME, np.cumsum([own or 0 for own in gap]) * 10**9)
    queries = Queries.of(np.array(item), map(len, lists))
    queries = replace(queries, time=torch.from_numpy(time), moment=torch.tensor(begins).cumsum(0))
    (chunk,) = trained(kind)[0].model.ranking().chunks(queries)
    return chunk.candidates(with_own=True)


def repeat_rate(counted):
    return (counted[EVENTS] - counted[HISTORIES] + 0.5) / (counted[EVENTS] + 5)


def query(c, row, events, item):
    items, counted = c.events.item[events], c.chunk.sources.counts.items[c.events.item[events]]
    weights = (1.0 + c.events.back[events]) ** -0.5
    return {
        "length": np.log1p(len(items)),
        "steps": np.log1p(c.events.steps_back[events][0]),
        "distinct": len(set(items)) / len(items),
        "unknown": weights[~c.chunk.known[events]].sum() / weights.sum(),
        "last_popularity": np.log1p(counted[-1, EVENTS]),
        "popularity": np.log1p(counted[:, EVENTS]).mean(),
        "last_repeat_rate": repeat_rate(counted[-1]),
    }


def popularity(c, row, events, item):
    sources = c.chunk.sources
    own, usual = (
        sources.counts.items[np.array([item])][0],
        sources.counts.totals / sources.counts.totals[EVENTS],
    )
    second = BY_TYPE.start + 1
    return {
        "share": np.log(sources.shares.take(item, mode="clip") * sources.known_count + 0.1),
        "likes": np.log1p(own[LIKES]),
        "liked_share": np.log((own[LIKES] + 2 * usual[LIKES]) / (own[EVENTS] + 2) + 0.01),
        "repeat_rate": repeat_rate(own),
        "type_1": np.log((own[second] + 1) / (own[EVENTS] * usual[second] + 1)),
    }


def trends(c, row, events, item):
    counts = c.chunk.sources.counts
    own, usual = counts.items[np.array([item])][0], counts.totals[FADING] / counts.totals[LIKES]
    rises = np.log((own[FADING] + 0.5) / (usual * own[LIKES] + 0.5))
    age = np.clip((counts.clock[0] - own[FIRST_SEEN]) / counts.clock[1], 0, 0.5)
    return {f"span_{n}": rise for n, rise in enumerate(rises)} | {
        "age": np.log(age + 1e-4) * (own[EVENTS] > 0)
    }


def repeats(c, row, events, item):
    steps, back, has = c.events.steps_back[events], c.events.back[events], c.events.item[events] == item
    weights = (1.0 + steps) ** -0.5
    return {
        "own": has.any(),
        "count": np.log(max(1, has.sum())),
        "lately": np.log1p(3 * has @ (1 / (1 + steps))),
        "share": has @ weights / weights.sum(),
        **{name: has[steps == n].sum() for n, name in enumerate(["last", "second_last", "third_last"])},
        "first": has[0],
        "fading_by_steps": np.log1p(has @ np.exp(-steps / 8)),
        "fading_fast": np.log1p(has @ np.exp(-back / 30)),
        "fading_slowly": np.log1p(has @ np.exp(-back / OWN_FADE)),
    }


def times(c, row, events, item):
    seconds, has = c.events.seconds[events], c.events.item[events] == item
    timed, ages = np.isfinite(seconds[-1] - seconds), np.nan_to_num(seconds[-1] - seconds)
    since, count = ages[has][-1] if has.any() else 0, (has & timed).sum()
    gap = (ages[has].max(initial=0) - since) / max(1, count - 1)
    return {
        "since": np.log1p(since),
        "usual_gap": np.log1p(gap),
        "overdue": np.log((since + 60) / (gap + 60)).clip(-3, 3) * (count > 1),
        "stay": np.log1p(has[:-1] @ (-np.diff(ages)).clip(0, 600)),
        **{f"{n}_days": np.log1p((has & timed) @ np.exp(-ages / (n * DAY))) for n in (7, 30, 90)},
    }


def network(c, row, events, item):
    (encoded,), own = c.chunk.encoded, c.events.item[events]
    assert encoded.network.items.tolist() == list(range(len(encoded.network.items)))
    logits = encoded.scores.dense[row].numpy()
    vectors = encoded.network.embeddings.vectors(torch.arange(len(logits))).numpy()
    best = np.sort(np.delete(logits, own[own < len(logits)]))[-c.chunk.best[0].logits.shape[1] :]
    total = np.logaddexp.reduce(best)
    found = {"total": total, "spread": total - best[-1], "best": logits.max() * ~c.chunk.is_empty[row]}
    if item >= len(logits):
        unknown = 0 if item in own else UNKNOWN_LOG_PROBABILITY
        return found | {"log_probability": unknown, "like_last": 0, "like_mean": 0, "like_nearest": 0}
    cosines = vectors[own[own < len(logits)]] @ vectors[item]
    return found | {
        "log_probability": logits[item] - total,
        "like_last": cosines[-1] if own[-1] < len(logits) else 0,
        "like_mean": cosines.sum() / max(1, len(cosines)),
        "like_nearest": cosines.max(initial=0),
    }


def content(c, row, events, item):
    table, own = c.chunk.sources.content, c.events.item[events]
    blocks, weights = (
        np.split(table.table / 127, table.edges[1:-1], 1),
        (1.0 + c.events.steps_back[events]) ** -0.5,
    )
    found = {"nearest": max(0, np.mean([block[own] @ block[item] for block in blocks], 0).max())}
    for n, block in enumerate(blocks):
        for name, profile in (("mean", weights @ block[own]), ("last", block[own[-1]])):
            found[f"{name}_{n}"] = profile @ block[item] / (np.linalg.norm(profile) + 1e-9)
    found = {name: value * (item not in own) for name, value in found.items()}
    coldness = c.chunk.unknown_share[row] if c.chunk.sources.known[item] else 1
    unseen = weights[~c.chunk.known[events]].sum() / weights.sum()
    return found | {f"cold_{name}": value * coldness for name, value in found.items()} | {"unseen": unseen}


@pytest.mark.parametrize("slow", [query, popularity, trends, repeats, times, network, content])
@settings(max_examples=12)
@given(QUERIES)
def test_a_group_of_signals_is_its_definition(slow, lists):
    c = candidates_of("new items" if slow is content else "sessions", lists)
    fast = signals_of(c, [slow.__name__])
    for place in np.flatnonzero(c.is_own | (np.arange(len(c)) % 9 == 0)):
        row = c.row[place]
        found = slow(c, row, slice(*c.events.start[row : row + 2]), c.item[place])
        found = {f"{slow.__name__}.{name}": float(value) for name, value in found.items()}
        assert {name: fast[name][place] for name in fast} == pytest.approx(found, abs=1e-3)
