"""Why an item was recommended: which of its signals its score would miss the most."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import gpan.core.reasons as why
from gpan.core.dataset import UNKNOWN, Queries
from gpan.ranking.candidates import Candidates
from gpan.ranking.events import Floats, Integers
from gpan.ranking.kernels import AFTER, NEAR, WALK
from gpan.ranking.pairs import PAIRED, pair_sums
from gpan.ranking.scoring import Ranking
from gpan.ranking.signals import COMPARED, GROUPS, signals_of

MAX_PAIRS = 8192
"""Explained at once, since each is compared with all of its query's events."""


def explain(
    ranking: Ranking, queries: Queries, row: Integers, item: Integers
) -> tuple[NDArray[np.object_], Integers]:
    """An `Explainer`. The query's own items are repeats, and a fallback's others are popular."""
    keys = (row << 32) + item
    order = keys.argsort()
    reasons, sources = np.empty(len(keys), object), np.full(len(keys), UNKNOWN)
    done = 0
    for chunk in ranking.chunks(queries):
        first, end = row[order].searchsorted([done, done + len(chunk)])
        for rows in np.split(order[first:end], range(MAX_PAIRS, end - first, MAX_PAIRS)):
            reasons[rows], sources[rows] = _strongest(ranking, Candidates(chunk, keys[rows] - (done << 32)))
        done += len(chunk)
    return reasons, sources


def _strongest(ranking: Ranking, asked: Candidates) -> tuple[NDArray[np.object_], Integers]:
    chunk, strengths, links = asked.chunk, _strengths(ranking, asked), _links(asked)
    is_known = asked.known | (asked.item_counts[:, 0] > 0 if chunk.sources.counts else False)
    applies = {why.POPULAR: is_known, why.TRENDING: is_known, why.NEW: ~asked.known}
    applies |= {reason: link != UNKNOWN for reason, link in links.items()}
    if earlier := chunk.earlier:
        applies[why.EARLIER] = np.isin(asked.keys, (earlier.row << 32) + earlier.item)
    strengths[why.NEW] = np.zeros(len(asked), np.float32)
    table = [np.where(flags, strengths.get(reason, 0), -np.inf) for reason, flags in applies.items()]
    best = np.array(list(applies), object)[np.argmax(table, 0)]
    best[chunk.is_empty[asked.row]] = why.POPULAR
    best[asked.is_own] = why.REPEAT
    return best, np.select([best == reason for reason in links], list(links.values()), UNKNOWN)


def _strengths(ranking: Ranking, asked: Candidates) -> dict[str, Floats]:
    """By reason: what each score loses if those signals are set to their mean over the query's candidates."""
    ranker, usual = ranking.ranker, asked.chunk.candidates(with_own=False)
    inputs, others = (signals_of(own, ranker.groups).stacked(ranker.names) for own in (asked, usual))
    sums = np.pad(others.cumsum(1, dtype=np.float64), ((0, 0), (1, 0)))[:, usual.start]
    means = (np.diff(sums) / usual.sizes.clip(min=1)).astype(np.float32)[:, asked.row]
    labels = np.array([GROUPS[name.partition(".")[0]].reason or "" for name in ranker.names])
    whole = ranker.scores(inputs)
    return {
        str(reason): whole - ranker.scores(np.where((labels == reason)[:, None], means, inputs))
        for reason in np.unique(labels)
    }


def _links(asked: Candidates) -> dict[str, Integers]:
    """For the reasons that rest on one of the query's items: that item, or UNKNOWN where none is linked."""
    sources, events = asked.chunk.sources, asked.events
    is_compared = asked.chunk.known & (events.back < COMPARED)
    links = {why.BEHAVIOUR: sources.networks[0].likeness(events, is_compared, asked.row, asked.item)[1]}
    links[why.BEHAVIOUR][~asked.known] = UNKNOWN
    if content := sources.content:
        links[why.CONTENT] = content.nearest(events, asked.row, asked.item)[1]
    if sources.counts:
        recency = events.liked / (1 + events.steps_back)
        links[why.WITH] = _most_paired(asked, [NEAR, WALK], recency**0.5)
        links[why.AFTER] = _most_paired(asked, [AFTER], recency)
    return links


def _most_paired(asked: Candidates, channels: list[int], weights: NDArray[Any]) -> Integers:
    """Each event stands as a query of its own, with its query's candidates."""
    counts, events = asked.chunk.sources.counts, asked.events
    assert counts
    used = np.flatnonzero(events.back < PAIRED)
    item, sizes = events.item[used].clip(max=len(counts)), asked.sizes[events.row[used]]
    start = np.append(0, sizes.cumsum())
    place = np.arange(start[-1]) + (asked.start[events.row[used]] - start[:-1]).repeat(sizes)
    scaled = np.outer(weights[used] * counts.inverse_root[item], 1 / counts.units[channels])
    sources = np.arange(len(used) + 1), item, scaled
    sums = pair_sums(counts, sources, channels, (start, asked.item[place])).sum(0)
    order = sums.argsort(kind="stable")[(sums <= 0).sum() :]
    found = np.full(len(asked), UNKNOWN)
    found[place[order]] = item.repeat(sizes)[order]  # of several, the last and strongest stays
    return found
