"""Models that turn a prefix into a vector and score each item by its product with that item's row."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, cast

import torch
from torch import Tensor

from gpan.core.config import RunConfig, Section, TrainConfig, Value, setting
from gpan.core.contracts import Scorer, Step
from gpan.core.dataset import Queries
from gpan.core.dropout import Dropout
from gpan.core.optimizer import Table
from gpan.core.ranking import PIECE_SCORES, piece_rows
from gpan.core.scores import Entries, Scores, Shortlist
from gpan.sessions.batch import SessionBatch
from gpan.sessions.blend import SEEN_WINDOW, Blend, NetworkScores, exam, lessons
from gpan.sessions.data import Examples
from gpan.sessions.softmax import GPU_LOGITS, Bonus, Candidates, softmax_loss
from gpan.sessions.task import SessionModel

ENCODE_AT_ONCE = 1024
AROUND = (-3, -2, -1, 1, 2, 3)
FREQUENT_CLICKS, SMALLEST_SHORTLIST = 5, 8192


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
    blend: bool = True
    repeat_unknown: bool = True
    shortlist: bool = True


@dataclass(frozen=True)
class PlainConfig(NeuralConfig):
    """As the baselines' papers have it: plain products, and no dropout unless a model says so."""

    dropout: float = setting(0.0, at_least=0, below=1)
    cosine: float = setting(0.0, at_least=0)
    blend: bool = False


class NeuralSessionModel(SessionModel):
    presets: ClassVar[Mapping[str, Mapping[str, Value]]] = {
        "recipe": {
            "model.cosine": NeuralConfig.cosine,
            "model.dropout": NeuralConfig.dropout,
            "model.blend": True,
        }
    }
    calibrated = ("blend.weights",)
    tied: ClassVar[bool] = True
    """Whether an item has one row as a click and as a candidate, or one for each."""

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        self.shape = shape = cast(NeuralConfig, config.model)
        self.window = max(shape.window, SEEN_WINDOW) if shape.blend else shape.window
        self.repeats_unknown = shape.blend and shape.repeat_unknown
        self.blend = Blend(sizes["items"], self.repeats_unknown) if shape.blend else None
        self.negatives = cast(SoftmaxTrainConfig, config.train).negatives
        # Adam on the rows in use is not the papers' Adam: a rare item moves less, and hardly meets the L2.
        sparse = self.negatives > 0 and config.train.optimizer != "adam"
        self.items = Table(sizes["items"], shape.dim, shape.init_std, sparse=sparse)
        self.inputs = None if self.tied else Table(sizes["items"], shape.dim, shape.init_std, sparse=sparse)
        self.dropout = Dropout(shape.dropout)

    @abstractmethod
    def encode(self, clicks: Tensor, batch: SessionBatch) -> tuple[Tensor, Tensor | None]:
        """[clicks, dim] -> [prefixes, dim], and [clicks] to add to the clicked items' scores, if any."""

    def observe(self, train: Examples) -> None:
        super().observe(train)
        self._host_lengths = train.prefixes.last(self.shape.window).lengths.cpu()
        if self.blend:
            self.blend.observe(train)

    def lessons(self, train: Examples) -> Tensor:
        return lessons(train).nonzero()[:, 0].cpu() if self.blend else super().lessons(train)

    @torch.no_grad()
    def initialize_items(self, train: Examples, new: Tensor) -> None:
        """Each moves towards the known items that were clicked around it."""
        session, item, _ = train.whole().entries()
        at = new[item].nonzero()
        around = (at + torch.tensor(AROUND)).clamp(0, len(item) - 1)
        linked = (session[around] == session[at]) & ~new[item[around]]
        own, other = item[at].expand_as(around)[linked], item[around][linked]
        closeness = 1 / (around - at)[linked].abs()
        for table in filter(None, (self.items, self.inputs)):
            rows = table.weight
            pulls = torch.zeros_like(rows).index_add_(0, own, _unit(rows[other]) * closeness[:, None])
            rows[new] = 0.7 * rows[new] + _unit(pulls[new]) * rows[new].norm(dim=1, keepdim=True)

    def calibrate(self, train: Examples) -> None:
        if self.blend:
            queries, targets = exam(train, self.sizes["items"], self.repeats_unknown)
            if queries:
                self.blend.fit(self.network_scorer()(queries), queries, targets, train)

    def forward(self, train: Examples, step: Step) -> Tensor:
        prefixes = train.prefixes[step.examples].last(self.shape.window)
        targets = train.targets[step.examples].long()
        lengths = prefixes.lengths if step.on_host is None else self._host_lengths[step.on_host]
        batch = SessionBatch.of(prefixes[step.share], lengths[step.share])
        if not self.negatives:
            rows = self._scaled(self.items.weight)
            queries, bonus = self._queries(batch, self._clicks(batch, rows), batch.item)
            return softmax_loss(queries, rows, targets[step.share], bonus, None)
        clicked = prefixes.entries(int(lengths.sum()))[1]  # of the whole batch, on every worker
        sample = Candidates.draw(torch.cat([clicked, targets]), self.sizes["items"], self.negatives, step.rng)
        rows = self._scaled(self.items.take(sample.items))
        column = sample.column(batch.item)
        if self.inputs is None:
            clicks = rows.index_select(0, column)
        else:
            distinct = clicked.unique()
            clicks = self._scaled(self.inputs.take(distinct))[torch.searchsorted(distinct, batch.item)]
        queries, bonus = self._queries(batch, clicks, column)
        return softmax_loss(queries, rows, sample.column(targets[step.share]), bonus, sample)

    def session_scorer(self) -> Scorer:
        network, blend = self.network_scorer(), self.blend
        if blend:
            return blend.scorer(network)
        return lambda queries: (piece.scores for piece in network(queries))

    def network_scorer(self) -> Callable[[Queries], Iterator[NetworkScores]]:
        catalogue = self._scaled(self.items.weight.detach())
        shortlist = Shortlist.of(self.popularity, self._shortlist_size())
        items = catalogue.index_select(0, shortlist.items) if len(shortlist.rest) else catalogue
        rows = piece_rows(len(items), PIECE_SCORES if items.is_cpu else GPU_LOGITS)

        @torch.no_grad()
        def score(queries: Queries) -> Iterator[NetworkScores]:
            buffer = items.new_empty(min(rows, ENCODE_AT_ONCE, len(queries)), len(items))
            known = queries.known(len(catalogue))
            for first in range(0, len(queries), ENCODE_AT_ONCE):
                prefixes = known[first : first + ENCODE_AT_ONCE].last(self.shape.window)
                vectors, bonus = items.new_zeros(len(prefixes), self.shape.dim), None
                if prefixes.lengths.any():
                    batch = SessionBatch.of(prefixes)
                    vectors, bonus = self._queries(batch, self._clicks(batch, catalogue), batch.item)
                for start in range(0, len(vectors), rows):
                    some = vectors[start : start + rows]
                    scores = Scores(torch.mm(some, items.T, out=buffer[: len(some)]), shortlist)
                    if bonus:
                        mine = (bonus.row >= start) & (bonus.row < start + rows) & batch.latest
                        added = Entries(bonus.row - start, bonus.column, bonus.value)[mine]
                        scores = scores.with_entries(added, add=True)
                    yield NetworkScores(replace(scores, extra=None), some, catalogue, scores.extra)

        return score

    def _shortlist_size(self) -> int:
        """How many items the network scores for every session. The blend brings in others as they matter."""
        if not (self.blend and self.shape.shortlist):
            return self.sizes["items"]
        frequent = int((self.popularity * self.sizes["clicks"] > FREQUENT_CLICKS - 0.5).sum())
        return max(SMALLEST_SHORTLIST, 2 * frequent)

    def _scaled(self, rows: Tensor) -> Tensor:
        return _unit(rows) if self.shape.cosine else rows

    def _clicks(self, batch: SessionBatch, catalogue: Tensor) -> Tensor:
        if self.inputs is None:
            return catalogue.index_select(0, batch.item)
        return self._scaled(self.inputs.weight.index_select(0, batch.item))

    def _queries(self, batch: SessionBatch, clicks: Tensor, column: Tensor) -> tuple[Tensor, Bonus | None]:
        if self.shape.input_dropout:
            clicks = self.dropout(clicks)
        vectors, extra = self.encode(clicks, batch)
        if self.shape.cosine:
            vectors = _unit(vectors) * self.shape.cosine
        return vectors, None if extra is None else Bonus(batch.prefix, column, extra * batch.latest)


def _unit(rows: Tensor) -> Tensor:
    return rows * (rows.square().sum(1, keepdim=True) + 1e-12).rsqrt()
