"""Makes the ranker's examples, by asking a model for events that it has not learned."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from gpan.core.dataset import Queries
from gpan.core.scores import Entries, pair_keys
from gpan.core.segments import grouped_softmax
from gpan.ranking.candidates import Candidates
from gpan.ranking.events import Flags
from gpan.ranking.ranker import Lists, stacked
from gpan.ranking.scoring import Ranking
from gpan.ranking.signals import signals_of

HARD_NEGATIVES, EASY_SHARE = 16, 0.12
"""For each target, about so many of the likeliest candidates are kept, and this share of the others."""
BARE_SHARE = 0.25
"""The share of the examples that are asked as plain lists of ids, since callers may ask so."""
SIMULATED = "replay.simulated"
"""A signal that only examples have: the item is known, and treated as if it were new."""


@dataclass(frozen=True)
class Questions:
    """Queries, and the held-out events that answer them."""

    queries: Queries
    targets: Entries
    """Distinct and ascending: each event's query, its item, and how much it counts."""


def varied(questions: Questions, rng: np.random.Generator) -> Iterator[Questions]:
    """The `questions` in a random order; some without their times, types and earlier sessions."""
    queries, order = questions.queries, torch.from_numpy(rng.permutation(len(questions.queries)))
    has_more = queries.time is not None or queries.type is not None or queries.earlier is not None
    edge = int(BARE_SHARE * len(order)) if has_more else 0
    bare = replace(queries, time=None, type=None, earlier=None)
    for own, rows in ((queries, order[edge:]), (bare, order[:edge])):
        place = torch.full_like(order, -1).index_copy_(0, rows, torch.arange(len(rows)))
        targets = replace(questions.targets, row=place[questions.targets.row])
        targets = targets[targets.row >= 0]
        if len(rows):
            yield Questions(own[rows], targets[pair_keys(targets.row, targets.item).argsort()])


def examples(
    asked: Iterable[tuple[Ranking, Questions]], simulated: Flags, rng: np.random.Generator
) -> Lists | None:
    """The lists in which a target is among the candidates, in a random order; or None if there is none.

    Most candidates are easy to reject, so a sample of them stands for all.
    """
    parts = []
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
            signals[SIMULATED] = simulated.take(candidates.item, mode="clip") & ~candidates.is_own
            prior = torch.from_numpy(ranking.ranker.scores(ranking.ranker.inputs(signals, len(candidates))))
            likely = grouped_softmax(prior, torch.from_numpy(candidates.row), len(chunk)).numpy()
            chance = np.minimum(1, hits[candidates.row] * (HARD_NEGATIVES * likely + EASY_SHARE))
            kept = np.flatnonzero((rng.random(len(chance)) < chance) | (target > 0))
            parts.append({name: values[kept].astype(np.float32) for name, values in signals.items()} | {
                "number": rng.integers(2**62, size=len(chunk))[candidates.row[kept]],
                "target": target[kept],
                "offset": -np.log(chance[kept]).astype(np.float32),
            })  # fmt: skip
    return _shuffled(parts) if parts else None


def _shuffled(parts: list[dict[str, np.ndarray]]) -> Lists:
    """The parts as one, sorted by their lists' random numbers. It empties them as it goes."""
    columns = {
        name: np.concatenate([part.pop(name) for part in parts]) for name in ("number", "target", "offset")
    }
    order = columns["number"].argsort(kind="stable")
    names = list(dict.fromkeys(name for part in parts for name in part))
    signals, place, done = np.empty((len(order), len(names)), np.float32), order.argsort(), 0
    for part in parts:
        size = len(part[SIMULATED])
        signals[place[done : done + size]] = stacked(part, names, size).T
        done += size
        part.clear()
    number = np.unique(columns["number"][order], return_inverse=True)[1]
    return Lists(names, signals, number, columns["target"][order], columns["offset"][order])
