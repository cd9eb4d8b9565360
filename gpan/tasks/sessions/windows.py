"""Assembles the batches of a causal network, which learns all examples of a window in one pass."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from gpan.core.config import RunConfig
from gpan.core.dataset import Queries
from gpan.core.task import BatchIndices
from gpan.tasks.sessions.batch import SessionBatch
from gpan.tasks.sessions.collate import Candidates, CandidateSampler, SoftmaxBatch
from gpan.tasks.sessions.data import Examples
from gpan.training.padding import padded
from gpan.training.sampling import Integers
from gpan.training.softmax import SoftmaxLayout

CONTEXT = 16
"""The clicks that a window's first example reads, where the window has room for them."""
MAX_SEEN = 2048
"""How many clicks back an item can be left out of the softmax as seen."""


@dataclass(frozen=True)
class WindowBatch(SoftmaxBatch):
    """For a causal network: the `prefixes` are windows, each of which holds several examples."""

    last_clicks: Tensor
    """[examples]: the place of each one's last click among the windows' clicks."""

    def padded(self) -> Self:
        batch = super().padded()
        return replace(batch, last_clicks=padded(self.last_clicks, len(batch.targets)))


class WindowCollator:
    """Turns the indices of a step into a `WindowBatch`. Neighbours from one session share a window.

    With `exclude_seen`, an example's earlier items are no rivals of its target: no list will hold them.
    """

    def __init__(
        self, config: RunConfig, items: int, train: Examples, window: int, *, exclude_seen: bool
    ) -> None:
        self.train, self.window, self.exclude_seen = train, window, exclude_seen
        self.sample = CandidateSampler(config, items, train)

    def __call__(self, indices: BatchIndices) -> WindowBatch:
        prefixes = self.train.prefixes[indices.examples]
        targets = self.train.targets[indices.examples].long().numpy()
        # The windows are cut from the whole batch, so that they do not depend on the number of workers.
        windows, number = cut_windows(prefixes, self.window)
        candidates = self.sample(windows.host_entries()[1], targets, indices.rng)

        prefixes, targets, number = prefixes[indices.share], targets[indices.share], number[indices.share]
        windows, number = windows[int(number[0]) : int(number[-1]) + 1], number - number[0]
        batch = SessionBatch.of(windows)
        last_clicks = ((batch.lengths.cumsum(0) - 1 - windows.end)[number] + prefixes.end).clamp(min=0)
        layout = SoftmaxLayout(
            torch.zeros(len(targets), dtype=torch.long),
            torch.from_numpy(candidates.column[targets, None]),
            candidates.log_weights,
            self.train.weights(indices.examples[indices.share]),
            _seen(prefixes, number, candidates) if self.exclude_seen else None,
        )
        clicks, wanted = candidates.places(batch.item.numpy()), candidates.places(targets)
        return WindowBatch(batch, candidates.items, clicks, wanted, candidates.shared, layout, last_clicks)


def cut_windows(prefixes: Queries, size: int) -> tuple[Queries, Integers]:
    """Windows of at most `size` clicks, and for each prefix the number of the one in which it ends."""
    start, end = prefixes.start.numpy(), prefixes.end.numpy()
    begins_run = (np.diff(start, prepend=-1) != 0) | (np.diff(end, prepend=0) <= 0)
    end_of_run = end[np.roll(begins_run, -1)][begins_run.cumsum() - 1]
    begins = begins_run | (np.diff((end_of_run - end) // size, prepend=0) != 0)
    last = prefixes[torch.from_numpy(np.roll(begins, -1))].last(size)
    earliest = torch.from_numpy(end[begins] - CONTEXT)
    return replace(last, start=last.start.maximum(earliest)), begins.cumsum() - 1


def _seen(prefixes: Queries, window: Integers, candidates: Candidates) -> Tensor:
    """[prefixes, shared]: whether the prefix has the candidate. Each window's session is read once."""
    longest = prefixes[torch.from_numpy(np.diff(window, append=-1) != 0)]
    row, position, _ = longest.last(MAX_SEEN).positions()
    column = candidates.column[prefixes.values.numpy()[position]]
    seen_at = np.full((len(longest), candidates.count + 1), len(prefixes.values), np.int32)
    seen_at[row, column] = position  # the spare last column takes the items that were not drawn
    return torch.from_numpy(seen_at[window, :-1] < prefixes.end.numpy().astype(np.int32)[:, None])
