"""Click sessions, and the examples that are cut from them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.dataset import Queries, Split
from gpan.core.sorting import map_chunks, stable_order
from gpan.core.task import Vocabularies
from gpan.events.encoding import details, earlier_events
from gpan.events.events import Events
from gpan.events.splits import are_examples, group_lengths, measurable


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
    prefixes = Queries(
        *map(torch.from_numpy, (values, start, end)), earlier=earlier, **details(sessions, known)
    )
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
