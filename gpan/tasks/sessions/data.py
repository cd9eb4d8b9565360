"""Click sessions, the examples that are cut from them, and which of those fit the ranker."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.dataset import Queries, Split, hash_ids, splitmix64
from gpan.core.scores import Entries, pairs_of
from gpan.core.sorting import map_chunks, ranges, stable_order
from gpan.core.task import Vocabularies
from gpan.events.encoding import details, earlier_events
from gpan.events.events import Events
from gpan.events.splits import are_examples, group_lengths, group_starts, measurable

EXAMPLES, MAX_SHARE = 30_000, 0.15
"""About so many examples are held out, and at most this share of them."""
MAX_STRIDE = 5
GOAL_SESSIONS, GOAL_SPAN = 5000, 0.6
"""With a goal: at most so many sessions that reach it, from this latest share of those."""
MAX_PREFIXES = 16
"""With a goal: about the most prefixes of one session that the ranker is fitted on."""
SESSION_WEIGHT = 4.0
"""What a session's prefixes count together, in examples. They are much alike."""


@dataclass(frozen=True)
class Examples(Split):
    """Prefixes of sessions, and the click after each. Unknown items are numbered past the catalogue."""

    prefixes: Queries
    targets: Tensor
    repeated: Tensor
    """Whether the target is in its prefix."""
    session: Tensor
    weight: Tensor | None = None
    """How much each example counts (`data.event_weights`), if not 1."""
    goal: Tensor | None = None
    """With `data.goal`: whether the target is `measurable`."""

    numbered = ("prefixes", "targets")

    def __len__(self) -> int:
        return len(self.targets)

    def weights(self, examples: Tensor) -> Tensor | None:
        return None if self.weight is None else self.weight[examples]

    def unrankable(self, catalogue: int, repeats_unknown: bool) -> Tensor:
        """For each example, whether a model has no way to recommend its target."""
        return (self.targets >= catalogue) & ~(self.repeated & repeats_unknown)

    def whole(self) -> Queries:
        """A training split's sessions, oldest first, each with its last click."""
        last = self.prefixes[self.session.unique_consecutive(return_counts=True)[1].cumsum(0) - 1]
        return replace(last, end=last.end + 1)


def sessions_of(lists: Sequence[Sequence[str]], *, last_only: bool = False) -> Events:
    """Lists of ids as sessions. With `last_only`, each is one ready-made example: a prefix and its answer."""
    items, ids = pd.factorize(np.array(list(chain.from_iterable(lists)), dtype=object))
    lengths = np.array([len(own) for own in lists], np.int64)
    sessions = sessions_from(ids, items, lengths)
    if not last_only:
        return sessions
    # A visit's examples stand together, each one click longer or shorter than the one before.
    starts_visit = [one[:-1] != other and other[:-1] != one for one, other in pairwise(lists)]
    is_last = np.diff(sessions.owners, append=-1) != 0
    return sessions.with_columns(example=is_last, visit=np.cumsum([0, *starts_visit])[sessions.owners])


def sessions_from(ids: NDArray[np.object_], items: NDArray[np.integer], lengths: NDArray[np.int64]) -> Events:
    """Sessions of these `lengths`, end to end. `items` are positions in `ids`."""
    session = np.arange(len(lengths), dtype=np.int32).repeat(lengths)
    return Events("", {"session": session, "item": items}, pd.RangeIndex(len(lengths)), ids)


def examples_of(sessions: Events, known: Vocabularies, visits: Sequence[Events] = ()) -> Examples:
    """A (prefix, target) for each click that is an example, built in chunks straight into 32-bit tensors.

    The visitors' earlier events come from `visits`.
    """
    numbering = known["items"].extend(sessions.item_ids)[0].astype(np.int32)
    lengths = group_lengths(sessions)
    starts = lengths.cumsum() - lengths
    is_example = are_examples(sessions)
    before = np.concatenate([[0], np.add.reduceat(is_example, starts, dtype=np.int32).cumsum()])
    values = np.empty(len(sessions), np.int32)
    repeated = np.empty(before[-1], bool)
    start, end, targets, session = (np.empty(before[-1], np.int32) for _ in range(4))

    def fill(some: slice, clicks: slice) -> None:
        own = numbering.take(sessions.items[clicks], out=values[clicks], mode="clip")
        which = np.arange(some.start, some.stop).repeat(lengths[some])
        at = np.flatnonzero(is_example[clicks])
        rows = slice(before[some.start], before[some.stop])
        session[rows] = which[at]
        start[rows] = starts[which[at]]
        end[rows] = clicks.start + at
        targets[rows] = own[at]
        repeated[rows] = _repeats(which * (len(known["items"]) + len(numbering)) + own)[at]

    list(map_chunks(fill, lengths))
    earlier = earlier_events(visits, known, sessions)
    if earlier is not None:
        earlier = earlier[torch.from_numpy(session)]
        is_anonymous = torch.from_numpy(sessions.columns["user"][end - 1] < 0)  # they sign in only later
        earlier = replace(earlier, end=earlier.end.where(~is_anonymous, earlier.start))
    columns = details(sessions, known)
    prefixes = Queries(*map(torch.from_numpy, (values, start, end)), earlier=earlier, **columns)
    visit = sessions.columns["visit"][end] if "visit" in sessions.columns else session
    weight = torch.from_numpy(sessions.columns["weight"][end]) if "weight" in sessions.columns else None
    goal = torch.from_numpy(measurable(sessions)[end]) if "goal" in sessions.columns else None
    return Examples(
        prefixes, torch.from_numpy(targets), torch.from_numpy(repeated), torch.from_numpy(visit), weight, goal
    )


def _repeats(keys: NDArray[np.int64]) -> NDArray[np.bool_]:
    """For each key, whether it has come before."""
    order, repeats = stable_order(keys), np.zeros(len(keys), bool)
    keys = keys[order]
    repeats[order[1:][keys[1:] == keys[:-1]]] = True
    return repeats


def held_out_sessions(train: Examples) -> Tensor:
    """For each session, whether it is kept from the network's training, to fit the ranker on.

    The latest sessions are the most like those to come. But only they show the newest items, so one in every
    few is held out, and the network has the rest.
    """
    sizes: Tensor = train.session.unique_consecutive(return_counts=True)[1]
    if train.goal is not None:
        return _held_out_for_goal(train.goal, sizes)
    wanted = min(EXAMPLES, MAX_SHARE * len(train))
    stride = min(MAX_STRIDE, round(2 * MAX_SHARE * len(train) / wanted))
    is_late = sizes.flip(0).cumsum(0).flip(0) <= stride * wanted
    return is_late & _one_in(stride, torch.arange(len(sizes), device=sizes.device).flip(0))


def _held_out_for_goal(goal: Tensor, sizes: Tensor) -> Tensor:
    """Few sessions reach the goal, and only they teach the ranker. So it gets every other one of them."""
    reaches = goal.cumsum(0)[sizes.cumsum(0) - 1].diff(prepend=sizes.new_zeros(1)) > 0
    following = reaches.flip(0).cumsum(0).flip(0)
    is_late = following <= min(2 * GOAL_SESSIONS, GOAL_SPAN * int(reaches.sum()))
    return reaches & is_late & _one_in(2, following)


def _one_in(stride: int, numbers: Tensor) -> Tensor:
    """Flags one of every `stride` consecutive numbers. A hash says which, since a log may have a rhythm."""
    run, place = np.divmod(numbers.cpu().numpy().astype(np.uint64), np.uint64(stride))
    return torch.from_numpy(splitmix64(run) % np.uint64(stride) == place).to(numbers.device)


def held_out_examples(train: Examples) -> Tensor:
    """For each example, whether its session is held out."""
    session: Tensor = train.session.unique_consecutive(return_inverse=True)[1]
    return held_out_sessions(train)[session]


def asked_earlier(examples: Examples, sessions: Events) -> Examples:
    """The `examples` of `sessions`, each with a prefix that ends at random before its session's first goal.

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
    """The `held_out` sessions' prefixes up to their first goal, with all of their goals as the targets."""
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
    pairs = np.unique((np.arange(len(own)).repeat(counts[own]) << 32) + targets)
    row, item = pairs_of(torch.from_numpy(pairs))
    weight = SESSION_WEIGHT / torch.from_numpy(np.bincount(own)[own])[row] / row.bincount()[row] ** 0.5
    return train.prefixes[torch.from_numpy(asked)], Entries(row, item, weight.float())
