"""Models that turn a prefix into a vector and score each item by its product with that item's row."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from gpan.core.config import RunConfig, Value
from gpan.core.dataset import Queries
from gpan.core.dropout import Dropout
from gpan.core.embedding import ItemEncoder, unit_length
from gpan.core.model import Scorer
from gpan.core.ranking import CHUNK_SCORES, chunk_rows
from gpan.core.scores import Entries, Scores, Shortlist
from gpan.core.softmax import GPU_LOGITS, Bonus, softmax_loss
from gpan.sessions.batch import SessionBatch
from gpan.sessions.blend import SEEN_WINDOW, Blend, NetworkScores
from gpan.sessions.calibration import calibration_set
from gpan.sessions.collate import TrainingBatch
from gpan.sessions.config import NeuralConfig, SessionDataConfig, SoftmaxTrainConfig
from gpan.sessions.data import Examples
from gpan.sessions.model import SessionModel

ENCODE_BATCH_SIZE = 1024
CONTEXT_OFFSETS = (-3, -2, -1, 1, 2, 3)
FREQUENT_CLICKS, MIN_SHORTLIST = 5, 8192


class NeuralSessionModel(SessionModel):
    """A neural next-item model. A subclass supplies `encode`; embeddings, loss and scoring are here."""

    defaults = RunConfig("neural", NeuralConfig(), SoftmaxTrainConfig(), SessionDataConfig())
    search_space: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "model.dropout": {"low": 0.0, "high": 0.5},
        "train.lr": {"low": 0.001, "high": 0.02, "log": True},
        "train.lr_decay": {"low": 0.003, "high": 0.5, "log": True},
        "train.l2": {"low": 0.001, "high": 0.5, "log": True},
    }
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
        self.hparams = hparams = cast(NeuralConfig, config.model)
        self.window = max(hparams.window, SEEN_WINDOW) if hparams.blend else hparams.window
        self.repeats_unknown = hparams.blend and hparams.repeat_unknown
        self.blend = Blend(sizes["items"], self.repeats_unknown) if hparams.blend else None
        # Adam on the rows in use is not the papers' Adam: a rare item moves less, and is hardly regularised.
        sparse = cast(SoftmaxTrainConfig, config.train).negatives > 0 and config.train.optimizer != "adam"
        encoder = partial(
            ItemEncoder,
            sizes["items"],
            hparams.dim,
            hparams.init_std,
            sparse=sparse,
            normalize=hparams.cosine > 0,
        )
        self.items = encoder()
        self.inputs = None if self.tied else encoder()
        self.dropout = Dropout(hparams.dropout)

    @abstractmethod
    def encode(self, clicks: Tensor, batch: SessionBatch) -> tuple[Tensor, Tensor | None]:
        """Turn the vectors of a batch's clicks, [clicks, dim], into one for each prefix, [prefixes, dim].

        Also returns [clicks] amounts to add to the scores of the clicked items, or None.
        """

    def fit_statistics(self, train: Examples) -> None:
        super().fit_statistics(train)
        if self.blend:
            self.blend.fit_statistics(train)

    @torch.no_grad()
    def initialize_items(self, train: Examples, new: Tensor) -> None:
        """Move each new item's embedding towards those of the known items clicked around it."""
        session, item, _ = train.whole().entries()
        at = new[item].nonzero()
        around = (at + torch.tensor(CONTEXT_OFFSETS)).clamp(0, len(item) - 1)
        linked = (session[around] == session[at]) & ~new[item[around]]
        own, other = item[at].expand_as(around)[linked], item[around][linked]
        closeness = 1 / (around - at)[linked].abs()
        for table in filter(None, (self.items, self.inputs)):
            rows = table.weight
            context_sum = torch.zeros_like(rows).index_add_(
                0, own, unit_length(rows[other]) * closeness[:, None]
            )
            rows[new] = 0.7 * rows[new] + unit_length(context_sum[new]) * rows[new].norm(dim=1, keepdim=True)

    def calibrate(self, train: Examples) -> None:
        if self.blend:
            queries, targets = calibration_set(train, self.sizes["items"], self.repeats_unknown)
            if queries:
                self.blend.fit(self.network_scorer()(queries), queries, targets, train)

    def forward(self, batch: TrainingBatch) -> Tensor:
        prefixes, sample = batch.prefixes, batch.candidates
        if sample is None or batch.clicked is None:
            rows = self.items.all()
            queries, bonus = self._queries(prefixes, self._clicks(prefixes, rows), prefixes.item)
            return softmax_loss(queries, rows, batch.targets, bonus, None)
        rows, column = self.items(sample.items), sample.column(prefixes.item)
        if self.inputs is None:
            clicks = rows.index_select(0, column)
        else:
            distinct = batch.clicked.unique()
            clicks = self.inputs(distinct)[torch.searchsorted(distinct, prefixes.item)]
        queries, bonus = self._queries(prefixes, clicks, column)
        return softmax_loss(queries, rows, sample.column(batch.targets), bonus, sample)

    def session_scorer(self) -> Scorer:
        network, blend = self.network_scorer(), self.blend
        if blend:
            return blend.scorer(network)
        return lambda queries: (chunk.scores for chunk in network(queries))

    def network_scorer(self) -> Callable[[Queries], Iterator[NetworkScores]]:
        """A scorer of the network alone, before the blend."""
        catalogue = self.items.all().detach()
        shortlist = Shortlist.of(self.popularity, self._shortlist_size())
        items = catalogue.index_select(0, shortlist.items) if len(shortlist.rest) else catalogue
        rows = chunk_rows(len(items), CHUNK_SCORES if items.is_cpu else GPU_LOGITS)

        @torch.no_grad()
        def score(queries: Queries) -> Iterator[NetworkScores]:
            buffer = items.new_empty(min(rows, ENCODE_BATCH_SIZE, len(queries)), len(items))
            known = queries.known(len(catalogue))
            for first in range(0, len(queries), ENCODE_BATCH_SIZE):
                prefixes = known[first : first + ENCODE_BATCH_SIZE].last(self.hparams.window)
                vectors, bonus = items.new_zeros(len(prefixes), self.hparams.dim), None
                if prefixes.lengths.any():
                    batch = SessionBatch.of(prefixes)
                    vectors, bonus = self._queries(batch, self._clicks(batch, catalogue), batch.item)
                for start in range(0, len(vectors), rows):
                    chunk_vectors = vectors[start : start + rows]
                    scores = Scores(
                        torch.mm(chunk_vectors, items.T, out=buffer[: len(chunk_vectors)]), shortlist
                    )
                    if bonus:
                        in_chunk = (bonus.row >= start) & (bonus.row < start + rows) & batch.latest
                        added = Entries(bonus.row - start, bonus.column, bonus.value)[in_chunk]
                        scores = scores.with_entries(added, add=True)
                    yield NetworkScores(replace(scores, extra=None), chunk_vectors, catalogue, scores.extra)

        return score

    def _shortlist_size(self) -> int:
        """How many items the network scores for every session. The blend brings in others as they matter."""
        if not (self.blend and self.hparams.shortlist):
            return self.sizes["items"]
        frequent = int((self.popularity * self.sizes["clicks"] > FREQUENT_CLICKS - 0.5).sum())
        return max(MIN_SHORTLIST, 2 * frequent)

    def _clicks(self, batch: SessionBatch, catalogue: Tensor) -> Tensor:
        if self.inputs is None:
            return catalogue.index_select(0, batch.item)
        clicks: Tensor = self.inputs(batch.item)
        return clicks

    def _queries(self, batch: SessionBatch, clicks: Tensor, column: Tensor) -> tuple[Tensor, Bonus | None]:
        if self.hparams.input_dropout:
            clicks = self.dropout(clicks)
        vectors, extra = self.encode(clicks, batch)
        if self.hparams.cosine:
            vectors = unit_length(vectors) * self.hparams.cosine
        return vectors, None if extra is None else Bonus(batch.prefix, column, extra * batch.latest)
