"""Makes the ranker's examples, by asking a model for events that it has not learned."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from gpan.core.dataset import Queries
from gpan.core.scores import Entries, pair_keys
from gpan.core.sorting import ranges, stable_order
from gpan.ranking.candidates import Candidates
from gpan.ranking.counts import Counts
from gpan.ranking.events import Flags, FlatEvents, Floats, Integers
from gpan.ranking.ranker import Lists
from gpan.ranking.scoring import Ranking
from gpan.ranking.signals import Signals, signals_of
from gpan.training.layers import grouped_softmax

HARD_NEGATIVES, EASY_SHARE = 16, 0.12
"""For each target, about so many of the likeliest candidates are kept, and this share of the others."""
BARE_SHARE = 0.25
"""The share of the examples that are asked as plain lists of ids, since callers may ask so."""
DELAY = 300 * 10**9
MAX_STEPS, MIN_STEP_QUESTIONS = 300, 50
SIMULATED = "replay.simulated"
"""A signal that only examples have: the item is known, and treated as if it were new."""


@dataclass(frozen=True)
class Past:
    """The events to count, as whole sessions or histories."""

    histories: Queries
    position: Tensor | None
    """Beside their `values`: integers that rise with time, if the log has an order of time."""
    weight: Tensor | None

    def before(self, time: int) -> Self:
        """The events before this time."""
        histories = self.histories
        row, at, _ = histories.positions()
        assert histories.time is not None
        lengths = np.bincount(row[histories.time.numpy()[at] < time], minlength=len(histories))
        return replace(self, histories=replace(histories, end=histories.start + torch.from_numpy(lengths)))

    def counts(self, items: int, log_size: int, counted: Flags | None = None) -> Counts:
        """Of all items, or of those that `counted` flags."""
        at = self.histories.positions()[1]
        kept = np.ones(len(at), bool) if counted is None else counted[self.histories.host_entries()[1]]
        at, age = at[kept], np.zeros(kept.sum(), np.int64)
        if self.position is not None:
            age[stable_order(self.position.cpu().numpy()[at])] = np.arange(len(at))[::-1]
        weight = None if self.weight is None else self.weight.cpu().numpy()[at]
        return Counts.empty(items, log_size).add(FlatEvents.of(self.histories.only(kept)), age, weight)


@dataclass(frozen=True)
class Questions:
    """Queries, and the held-out events that answer them."""

    queries: Queries
    targets: Entries
    """Distinct and ascending: each event's query, its item, and how much it counts."""

    def __getitem__(self, rows: Integers) -> Self:
        first, end = (self.targets.row.numpy().searchsorted(rows, side) for side in ("left", "right"))
        targets = self.targets[torch.from_numpy(ranges(first, end - first))]
        targets = replace(targets, row=torch.from_numpy(np.arange(len(rows)).repeat(end - first)))
        return type(self)(self.queries[torch.from_numpy(rows)], targets)


def varied(questions: Questions, rng: np.random.Generator, are_sets: bool) -> Iterator[Questions]:
    """The `questions`, of which some are plain lists: without times, types, moments and earlier sessions.

    For a log whose events mostly `are_sets`, a plain list is one set.
    """
    queries = questions.queries
    has_more = queries.time is not None or queries.type is not None or queries.earlier is not None
    is_bare = rng.random(len(queries)) < BARE_SHARE * (has_more or are_sets)
    moment = torch.zeros(1, dtype=torch.int32).expand(len(queries.values)) if are_sets else None
    bare = replace(questions, queries=replace(queries, time=None, type=None, moment=moment, earlier=None))
    for own, rows in ((questions, np.flatnonzero(~is_bare)), (bare, np.flatnonzero(is_bare))):
        if len(rows):
            yield own[rows]


def delay_for(asked_at: Integers, since: int) -> int:
    """How often a replay counts its events, in nanoseconds: every five minutes, if that is few enough."""
    steps = min(MAX_STEPS, max(1, int((asked_at >= since).sum()) // MIN_STEP_QUESTIONS))
    return max(DELAY, -(-(int(asked_at.max()) - since) // (steps * DELAY)) * DELAY)


def in_order_of_time(
    counts: Counts, past: Past, asked_at: Integers, since: int, delay: int
) -> Iterator[tuple[Counts, Integers]]:
    """Step by step from `since`: the counts so far, and the places in `asked_at` that fall in the next step.

    `counts` hold the events before `since`. After each step of `delay`, they take its events from `past`.
    """
    histories = past.histories
    assert histories.time is not None
    row, at, _ = histories.positions()
    time = histories.time.numpy()[at]
    late = np.flatnonzero(time >= since)
    late = late[stable_order(time[late])]
    asked = np.flatnonzero(asked_at >= since)
    asked = asked[stable_order(asked_at[asked])]
    steps, first = np.unique((asked_at[asked] - since) // delay, return_index=True)
    ends, done = time[late].searchsorted(since + steps * delay), 0
    for rows, end in zip(np.split(asked, first[1:]), ends, strict=True):
        if end > done:
            counts = _with_events(counts, past, row[late[done:end]], at[late[done:end]])
        done = end
        yield counts, rows


def _with_events(counts: Counts, past: Past, row: Integers, at: Integers) -> Counts:
    """Add the events at these positions of `past`, oldest first, each with its history up to then."""
    order = at.argsort()
    last = np.flatnonzero(np.diff(row[order], append=-1))
    touched = past.histories[torch.from_numpy(row[order][last])]
    touched = replace(touched, end=torch.from_numpy(at[order][last] + 1))
    positions = touched.positions()[1]
    age = np.full(len(positions), -1)
    age[positions.searchsorted(at)] = np.arange(len(at))[::-1]
    return counts.add(
        FlatEvents.of(touched), age, None if past.weight is None else past.weight.numpy()[positions]
    )


def examples(
    asked: Iterable[tuple[Ranking, Questions]], simulated: Flags, rng: np.random.Generator
) -> Lists | None:
    """The lists in which a target is among the candidates, in a random order; or None if there is none.

    Most candidates are easy to reject, so a sample of them stands for all.
    """
    parts, columns = [], []
    for ranking, questions in asked:
        wanted, values = (
            pair_keys(questions.targets.row, questions.targets.item).numpy(),
            questions.targets.value,
        )
        done = 0
        for chunk in ranking.chunks(questions.queries):
            candidates = chunk.candidates(with_own=ranking.repeats)
            if not ranking.repeats:
                candidates = Candidates(chunk, candidates.keys[~candidates.is_own])
            own = slice(*wanted.searchsorted([done << 32, done + len(chunk) << 32]))
            target = candidates.own(values[own].numpy(), candidates.places(wanted[own] - (done << 32)))
            hits = np.bincount(candidates.row, target > 0, len(chunk)) * ~chunk.is_empty
            done += len(chunk)
            useful = hits[candidates.row] > 0
            if not useful.any():
                continue
            candidates, target = Candidates(chunk, candidates.keys[useful]), target[useful]
            signals = signals_of(candidates)
            prior = torch.from_numpy(ranking.ranker.scores(signals.stacked(ranking.ranker.names)))
            likely = grouped_softmax(prior, torch.from_numpy(candidates.row), len(chunk)).numpy()
            chance = np.minimum(1, hits[candidates.row] * (HARD_NEGATIVES * likely + EASY_SHARE))
            kept = np.flatnonzero((rng.random(len(chance)) < chance) | (target > 0))
            is_simulated = simulated.take(candidates.item, mode="clip") & ~candidates.is_own
            table = np.insert(signals.table[:, kept], -1, is_simulated[kept], 0)
            parts.append(Signals((*signals, SIMULATED), table))
            number = rng.integers(2**62, size=len(chunk))[candidates.row[kept]]
            columns.append((number, target[kept], -np.log(chance[kept]).astype(np.float32)))
    return _shuffled(parts, *map(np.concatenate, zip(*columns, strict=True))) if parts else None


def _shuffled(parts: list[Signals], number: Integers, target: Floats, offset: Floats) -> Lists:
    """The parts as one, sorted by their lists' random numbers. It empties `parts` as it goes."""
    order = number.argsort(kind="stable")
    names = list(dict.fromkeys(name for part in parts for name in part))
    signals, place = np.empty((len(order), len(names)), np.float32), order.argsort()
    while parts:
        rows = parts.pop().stacked(names).T
        place, own = np.split(place, [len(place) - len(rows)])
        signals[own] = rows
    return Lists(
        names, signals, np.unique(number[order], return_inverse=True)[1], target[order], offset[order]
    )
