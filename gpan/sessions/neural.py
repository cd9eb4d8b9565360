"""Models that turn a prefix into a vector and score each item by its product with that item's row."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from gpan.core.config import RunConfig, Section, TrainConfig, setting
from gpan.core.contracts import Scorer, Step
from gpan.core.dataset import Queries
from gpan.core.dropout import Dropout
from gpan.core.optimizer import Table
from gpan.core.ranking import PIECE_SCORES, piece_rows
from gpan.sessions.batch import SessionBatch
from gpan.sessions.data import Examples
from gpan.sessions.softmax import GPU_LOGITS, Bonus, Candidates, softmax_loss
from gpan.sessions.task import SessionModel

ENCODE_AT_ONCE = 1024


@dataclass(frozen=True)
class SoftmaxTrainConfig(TrainConfig):
    negatives: int = setting(2048, at_least=0)


@dataclass(frozen=True)
class NeuralConfig(Section):
    dim: int = setting(100, at_least=1, at_most=4096)
    window: int = setting(30, at_least=1, at_most=512)
    init_std: float = setting(0.05, above=0)
    input_dropout: bool = True
    dropout: float = setting(0.2, at_least=0, below=1)
    cosine: float = setting(12.0, at_least=0)


class NeuralSessionModel(SessionModel):
    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        self.shape = shape = cast(NeuralConfig, config.model)
        self.window = shape.window
        self.negatives = cast(SoftmaxTrainConfig, config.train).negatives
        self.items = Table(sizes["items"], shape.dim, shape.init_std, sparse=self.negatives > 0)
        self.dropout = Dropout(shape.dropout)

    @abstractmethod
    def encode(self, clicks: Tensor, batch: SessionBatch) -> tuple[Tensor, Tensor | None]:
        """[clicks, dim] -> [prefixes, dim], and [clicks] to add to the clicked items' scores, if any."""

    def observe(self, train: Examples) -> None:
        super().observe(train)
        self._host_lengths = train.prefixes.last(self.shape.window).lengths.cpu()

    def forward(self, train: Examples, step: Step) -> Tensor:
        prefixes = train.prefixes[step.examples].last(self.shape.window)
        targets = train.targets[step.examples]
        lengths = prefixes.lengths if step.on_host is None else self._host_lengths[step.on_host]
        batch = SessionBatch.of(prefixes[step.share], lengths[step.share])
        if not self.negatives:
            rows = self._scaled(self.items.weight)
            queries, bonus = self._queries(batch, rows, batch.item)
            return softmax_loss(queries, rows, targets[step.share], bonus, None)
        own = torch.cat(
            [prefixes.entries(int(lengths.sum()))[1], targets]
        )  # of the whole batch, on every worker
        sample = Candidates.draw(own, self.sizes["items"], self.negatives, step.rng)
        rows = self._scaled(self.items.take(sample.items))
        queries, bonus = self._queries(batch, rows, sample.column(batch.item))
        return softmax_loss(queries, rows, sample.column(targets[step.share]), bonus, sample)

    def session_scorer(self) -> Scorer:
        items = self._scaled(self.items.weight.detach())
        rows = piece_rows(len(items), PIECE_SCORES if items.is_cpu else GPU_LOGITS)

        @torch.no_grad()
        def score(queries: Queries) -> Iterator[Tensor]:
            buffer = items.new_empty(min(rows, ENCODE_AT_ONCE, len(queries)), len(items))
            for first in range(0, len(queries), ENCODE_AT_ONCE):
                prefixes = queries[first : first + ENCODE_AT_ONCE].last(self.shape.window)
                vectors, bonus = items.new_zeros(len(prefixes), self.shape.dim), None
                if prefixes.lengths.any():
                    batch = SessionBatch.of(prefixes)
                    vectors, bonus = self._queries(batch, items, batch.item)
                for start in range(0, len(vectors), rows):
                    some = vectors[start : start + rows]
                    piece = torch.mm(some, items.T, out=buffer[: len(some)])
                    if bonus:
                        bonus.add_to(piece, start)
                    yield piece

        return score

    def _scaled(self, rows: Tensor) -> Tensor:
        return _unit(rows) if self.shape.cosine else rows

    def _queries(self, batch: SessionBatch, rows: Tensor, column: Tensor) -> tuple[Tensor, Bonus | None]:
        clicks = rows.index_select(0, column)
        if self.shape.input_dropout:
            clicks = self.dropout(clicks)
        vectors, extra = self.encode(clicks, batch)
        if self.shape.cosine:
            vectors = _unit(vectors) * self.shape.cosine
        return vectors, None if extra is None else Bonus(batch.prefix, column, extra * batch.latest)


def _unit(rows: Tensor) -> Tensor:
    return rows * (rows.square().sum(1, keepdim=True) + 1e-12).rsqrt()
