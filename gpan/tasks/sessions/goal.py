"""Examples for `data.goal`: the start of a session, and the items on which it later has that event."""

from dataclasses import replace

import numpy as np
import torch

from gpan.core.dataset import Queries, hash_ids, splitmix64
from gpan.core.scores import Entries, pairs_of
from gpan.core.sorting import ranges
from gpan.events.events import Events
from gpan.events.splits import are_examples, group_starts, measurable
from gpan.tasks.sessions.data import Examples

MAX_PREFIXES = 16
"""About so many of a session's are asked, at most."""
SESSION_WEIGHT = 4.0
"""What a session's prefixes count together, in examples. They are much alike."""


def asked_earlier(examples: Examples, sessions: Events) -> Examples:
    """The `examples` of `sessions`, each with a prefix that ends somewhere before its session's first goal.

    The click just before a purchase gives the item away. The place depends on nothing but the session.
    """
    prefixes, number = examples.prefixes, group_starts(sessions).cumsum()
    goals = np.flatnonzero(measurable(sessions))
    first = goals[number[goals].searchsorted(number[are_examples(sessions)])]
    start = prefixes.start.numpy()
    lengths = (first - start).astype(np.uint64)
    draw = splitmix64(hash_ids(sessions.item_ids)[sessions.items[start]] + lengths) % lengths
    prefixes = replace(prefixes, end=prefixes.start + 1 + torch.from_numpy(draw.astype(np.int32)))
    row, item, _ = prefixes.entries()
    repeated = row[item == examples.targets[row]].bincount(minlength=len(examples)) > 0
    return replace(examples, prefixes=prefixes, repeated=repeated)


def goal_questions(train: Examples, held_out: torch.Tensor) -> tuple[Queries, Entries]:
    """Prefixes of the `held_out` examples' sessions, up to the first goal. Its goals are the targets."""
    assert train.goal is not None
    session, goals = train.session.numpy(), (held_out & train.goal).nonzero()[:, 0].numpy()
    _, first, counts = np.unique(session[goals], return_index=True, return_counts=True)
    lengths = train.prefixes[torch.from_numpy(goals[first])].lengths.numpy()
    own = np.arange(len(first)).repeat(lengths)
    place = ranges(np.zeros_like(lengths), lengths)
    is_asked = place % -(-lengths[own] // MAX_PREFIXES) == 0
    own, place = own[is_asked], place[is_asked]
    asked = goals[first][own] - lengths[own] + 1 + place
    targets = train.targets.numpy()[goals[ranges(first[own], counts[own])]]
    row, item = pairs_of(
        torch.from_numpy(np.unique((np.arange(len(own)).repeat(counts[own]) << 32) + targets))
    )
    weight = SESSION_WEIGHT / torch.from_numpy(np.bincount(own)[own])[row] / row.bincount()[row] ** 0.5
    return train.prefixes[torch.from_numpy(asked)], Entries(row, item, weight.float())
