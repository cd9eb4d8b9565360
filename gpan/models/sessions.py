"""The base class of session models."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from gpan.core.config import RunConfig
from gpan.core.dataset import Queries, Tensors
from gpan.core.model import ListScorer, Model, Scorer
from gpan.core.scores import Scores
from gpan.core.task import BatchIndices
from gpan.tasks.sessions.collate import SessionCollator
from gpan.tasks.sessions.data import Examples
from gpan.tasks.sessions.task import SESSIONS


class SessionModel(Model[Examples]):
    """A next-item model. It counts popularity, the fallback for a session with no known item."""

    task = SESSIONS
    popularity: Tensor
    click_counts: Tensor | None
    """Where events have weights, which `popularity` follows."""

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        self.register_buffer("popularity", torch.zeros(sizes["items"]))
        self.register_buffer("click_counts", torch.zeros(sizes["items"]) if sizes.get("weighted") else None)

    def fit_statistics(self, train: Examples) -> None:
        counts = train.prefixes.values.bincount(minlength=len(self.popularity))
        if self.click_counts is not None:
            self.click_counts.copy_(counts)
        if train.weight is not None:  # a session's first click is no example, and counts 1
            counts = counts + train.targets.bincount(train.weight - 1, len(counts))
        self.popularity.copy_(counts / counts.sum().clamp(min=1e-30))

    def item_counts(self) -> Tensor:
        return self.popularity * self.sizes["clicks"] if self.click_counts is None else self.click_counts

    def collator(self, train: Examples) -> Callable[[BatchIndices], Tensors]:
        """For a model with parameters: a function that assembles what `forward` takes, on the CPU."""
        return SessionCollator(self.config, self.sizes["items"], train)

    @abstractmethod
    def session_scorer(self) -> Scorer:
        """As `scorer`, but the catalogue's scores for a session with no known item are replaced.

        Its queries hold unknown items only if the model `repeats_unknown`.
        """

    def scorer(self) -> ListScorer:
        return self.with_fallback(self.session_scorer())

    def with_fallback(self, scorer: Scorer) -> Scorer:
        """`scorer`, with what is popular for a session that has no known item."""

        def score(queries: Queries) -> Iterator[Scores]:
            known, done = queries.known(self.sizes["items"]), 0
            is_empty = known.is_empty
            for chunk in scorer(queries if self.repeats_unknown else known):
                if is_empty[done : done + len(chunk)].any():
                    empty = torch.from_numpy(is_empty[done : done + len(chunk)]).to(chunk.dense.device)
                    chunk.dense[empty.nonzero()[:, 0]] = self.popularity[chunk.shortlist.items]
                    if own := chunk.extra:  # such a session's own items come first, in the model's order
                        own.value.copy_(torch.where(empty[own.row], 2 + F.softsign(own.value), own.value))
                done += len(chunk)
                yield chunk

        return score
