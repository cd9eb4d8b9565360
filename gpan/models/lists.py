"""The base class of models that make lists for users."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from gpan.core.config import RunConfig
from gpan.core.dataset import Queries, Tensors
from gpan.core.histories import Histories
from gpan.core.model import ListScorer, Model
from gpan.core.ranking import chunk_rows
from gpan.core.scores import Scores, Shortlist
from gpan.core.task import BatchIndices
from gpan.tasks.topn.data import TREND_SPAN, Interactions
from gpan.tasks.topn.task import TOPN

MAX_CHUNK_ROWS = 128
"""Users scored at once, however small the catalogue: their histories may be long."""
HistoryScorer = Callable[[Histories], Tensor]
"""Takes a chunk of histories, and returns fp32 [histories, items] for the caller to keep or overwrite."""


class ListModel(Model[Interactions]):
    """A top-N model. It stores each user's history, and popularity as the fallback for an empty one."""

    task = TOPN
    bytes_per_example = 300
    constant_buffers = tuple(
        f"history_{name}" for name in ("start", "items", "liked", "time", "type", "moment")
    )
    popularity: Tensor
    """[items]: each one's share of the liked events, lately where the log is split by time."""
    history_start: Tensor
    history_items: Tensor
    history_liked: Tensor
    _users: Tensor

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        """`sizes` has the `users`, `items` and `events`, and `repeats`: 1 if users return to items."""
        super().__init__(config, sizes)
        self.trend_span = TREND_SPAN
        self.register_buffer("popularity", torch.zeros(sizes["items"]))
        self.register_buffer("history_start", torch.zeros(sizes["users"] + 1, dtype=torch.long))
        self.register_buffer("history_items", torch.zeros(sizes["events"], dtype=torch.int32))
        self.register_buffer("history_liked", torch.zeros(sizes["events"], dtype=torch.bool))
        self.register_buffer("_users", torch.arange(sizes["users"]), persistent=False)

    @property
    def exclude_seen(self) -> bool:
        return not self.sizes["repeats"]

    @property
    def histories(self) -> Histories:
        """Those of the training users, by their numbers."""
        start, end = self.history_start[:-1], self.history_start[1:]
        return Histories(self.history_items, start, end, self.history_liked, self._users)

    def item_counts(self) -> Tensor:
        return self.history_items.bincount(minlength=self.sizes["items"])

    def fit_statistics(self, train: Interactions) -> None:
        likes = train.likes(self.sizes["items"], self.trend_span)
        self.popularity.copy_(likes / likes.sum().clamp(min=1e-30))
        self.history_start[1:] = train.histories(self.sizes["users"]).end
        self.history_items.copy_(train.item)
        self.history_liked.copy_(train.liked)

    def train_indices(self, train: Interactions) -> Tensor:
        """For a model with parameters: the events of one epoch, on the CPU."""
        return torch.arange(len(train))

    def update_indices(self, train: Interactions, proposed: Tensor) -> Tensor:
        """The events of an update's epoch. It has `proposed` the new ones and a few of the others."""
        return proposed

    def collator(self, train: Interactions) -> Callable[[BatchIndices], Tensors]:
        """For a model with parameters: a function that assembles what `forward` takes, on the CPU."""
        raise NotImplementedError

    @abstractmethod
    def history_scorer(self) -> HistoryScorer:
        """A scorer for the present weights. Its scores for an empty history are replaced."""

    @torch.no_grad()
    def scorer(self) -> ListScorer:
        score_chunk, everything = self.history_scorer(), Shortlist.of(self.popularity, self.sizes["items"])
        rows = min(MAX_CHUNK_ROWS, chunk_rows(self.sizes["items"]))

        @torch.no_grad()
        def score(queries: Queries) -> Iterator[Scores]:
            assert isinstance(queries, Histories)
            for first in range(0, len(queries), rows):
                chunk = queries[first : first + rows]
                scores = score_chunk(chunk)
                scores[(chunk.lengths == 0).nonzero()[:, 0]] = self.popularity
                yield Scores(scores, everything)

        return score
