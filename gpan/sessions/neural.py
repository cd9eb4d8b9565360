"""Models that turn a prefix into a vector and score each item by its product with that item's row."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, cast

import numpy as np
import torch
from torch import Tensor

from gpan.core.config import RunConfig, Value
from gpan.core.dataset import CPU, Queries
from gpan.core.dropout import Dropout
from gpan.core.embedding import ItemEncoder, unit_length
from gpan.core.item_matrix import ItemMatrix
from gpan.core.model import Scorer
from gpan.core.ranking import CHUNK_SCORES, chunk_rows
from gpan.core.reasons import Explainer
from gpan.core.scores import Entries, Scores, Shortlist
from gpan.core.softmax import GPU_LOGITS, softmax_loss
from gpan.items.arrivals import season_offset
from gpan.items.content import HeldOut
from gpan.items.model import ReadsFeatures
from gpan.sessions.batch import SessionBatch
from gpan.sessions.blend import Blend, NetworkScores
from gpan.sessions.calibration import (
    as_unknown,
    calibration_set,
    clicks_before_held_out,
    gets_gradient,
    other_clicks,
    targets_of,
)
from gpan.sessions.collate import TrainingBatch
from gpan.sessions.config import NeuralConfig, SessionDataConfig, SoftmaxTrainConfig
from gpan.sessions.data import Examples
from gpan.sessions.model import SessionModel
from gpan.sessions.reasons import session_explainer
from gpan.sessions.signals import SEEN_WINDOW
from gpan.sessions.statistics import ClickStatistics

ENCODE_BATCH_SIZE = 1024
CONTEXT_OFFSETS = (-3, -2, -1, 1, 2, 3)
QUICK_STRIDE, MIN_CALIBRATION = 5, 300
"""Between epochs the blend is fitted on every fifth held-out example, as long as that leaves so many."""
FREQUENT_CLICKS, MIN_SHORTLIST = 5, 8192
BLEND_KEYS = ("model.blend", "model.shortlist", "model.repeat_unknown")


class NeuralSessionModel(ReadsFeatures[Examples], SessionModel):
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
            "model.cosine": 12.0,
            "model.dropout": 0.2,
            "model.blend": True,
        }
    }
    calibrated = ("blend.weights", *ReadsFeatures.calibrated)

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        self.hparams = hparams = cast(NeuralConfig, config.model)
        self.window = max(hparams.window, SEEN_WINDOW) if hparams.blend or self.content else hparams.window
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
        self.inputs = None if self.ties_tables() else encoder()
        self.dropout = Dropout(hparams.dropout)

    @classmethod
    def screening_overrides(cls, searched: Set[str]) -> Mapping[str, Value]:
        return {"model.blend": False} if searched.isdisjoint(BLEND_KEYS) else {}

    def ties_tables(self) -> bool:
        """Whether an item has one vector as a click and as a candidate, or one for each."""
        return True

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

    def calibrate(self, train: Examples, *, quick: bool = False) -> None:
        def stride(examples: int) -> int:
            return min(QUICK_STRIDE, max(1, examples // MIN_CALIBRATION)) if quick else 1

        if self.blend:
            queries, targets = calibration_set(train, self.sizes["items"], self.repeats_unknown)
            if queries := queries[:: (step := stride(len(queries)))]:
                self.blend.fit(self.network_scorer()(queries), queries, targets[::step], train)
        if self.content:
            held_out = self._held_out(train)
            self.fit_content(held_out.every(stride(len(held_out.queries))))

    def forward(self, batch: TrainingBatch) -> Tensor:
        prefixes = batch.prefixes
        rows = self.items.all() if batch.items is None else self.items(batch.items)
        # One lookup for all three, so that their gradients are added up in one pass.
        places = [batch.clicks, batch.targets, *([] if batch.shared is None else [batch.shared])]
        clicked, targets, *shared = rows.index_select(0, torch.cat(places)).split([len(p) for p in places])
        clicks = clicked
        if self.inputs is not None:
            clicks = (self.inputs.all() if batch.items is None else self.inputs(batch.items)).index_select(
                0, batch.clicks
            )
        queries, bonus = self._queries(prefixes, clicks)
        of_clicks, of_targets = (prefixes.broadcast(queries) * clicked).sum(1), (queries * targets).sum(1)
        of_clicks = of_clicks if bonus is None else of_clicks + bonus
        own = batch.own_bias.to(of_clicks.dtype).index_put(
            (prefixes.prefix, prefixes.back), of_clicks, accumulate=True
        )
        own[:, -1] += of_targets
        return softmax_loss(queries, shared[0] if shared else rows, own, batch.layout)

    def session_scorer(self, counts: ClickStatistics | None = None) -> Scorer:
        network, blend = self.network_scorer(), self.blend
        if blend:
            return blend.scorer(network, counts)
        return lambda queries: (chunk.scores for chunk in network(queries))

    def scorer(self) -> Scorer:
        return self.with_content(super().scorer())

    def network_vectors(self) -> Tensor:
        return self.items.all()

    def network_explainer(self) -> Explainer:
        return session_explainer(self.network_scorer(), self.blend)

    def network_scorer(self) -> Callable[[Queries], Iterator[NetworkScores]]:
        """A scorer of the network alone, before the blend."""
        catalogue = self.items.all().detach()
        shortlist = Shortlist.of(self.popularity, self._shortlist_size())
        listed = ItemMatrix(catalogue.index_select(0, shortlist.items) if len(shortlist.rest) else catalogue)
        columns = len(shortlist.items)
        rows = chunk_rows(columns, CHUNK_SCORES if catalogue.is_cpu else GPU_LOGITS)

        @torch.no_grad()
        def score(queries: Queries) -> Iterator[NetworkScores]:
            buffer = catalogue.new_empty(min(rows, ENCODE_BATCH_SIZE, len(queries)), columns)
            known = queries.to(CPU).known(len(catalogue)).last(self.hparams.window)
            for first in range(0, len(queries), ENCODE_BATCH_SIZE):
                vectors, bonus = self._encode_prefixes(known[first : first + ENCODE_BATCH_SIZE], catalogue)
                starts = np.arange(0, len(vectors) + rows, rows)
                edges = bonus.row.cpu().numpy().searchsorted(starts).tolist() if bonus else []
                for number, start in enumerate(starts[:-1].tolist()):
                    own = vectors[start : start + rows]
                    scores = Scores(listed.multiply(own, buffer[: len(own)]), shortlist)
                    if bonus:
                        added = bonus[edges[number] : edges[number + 1]]
                        scores = scores.with_entries(
                            Entries(added.row - start, added.item, added.value), add=True
                        )
                    yield NetworkScores(Scores(scores.dense, shortlist), own, catalogue, scores.extra)

        return score

    def _held_out(self, train: Examples) -> HeldOut:
        """The held-out sessions. To them an item is unseen if it came later than the first of them.

        The sessions between them have nearly all such items, but no model will have tomorrow's.
        """
        items, examples = self.sizes["items"], ~gets_gradient(train)
        in_order, before = train.prefixes.values, clicks_before_held_out(train)
        is_seen, clicks = in_order[:before].bincount(minlength=items) > 0, other_clicks(train, items)
        season = season_offset(in_order.cpu().numpy(), len(in_order) - before)
        score = self.session_scorer(self.blend.other_counts(train) if self.blend else None)
        may_score = torch.cat([is_seen, ~is_seen])

        def without_unseen(queries: Queries) -> Iterator[Scores]:
            queries = as_unknown(queries, is_seen)
            for chunk in score(queries if self.repeats_unknown else queries.known(items)):
                extra = chunk.extra and chunk.extra[may_score[chunk.extra.item]]
                yield replace(chunk, extra=extra and replace(extra, item=extra.item % items))

        targets, popularity = targets_of(train, examples), is_seen * clicks / clicks.sum()
        return HeldOut(train.prefixes[examples], targets, without_unseen, is_seen, popularity, False, season)

    def _encode_prefixes(self, prefixes: Queries, catalogue: Tensor) -> tuple[Tensor, Entries | None]:
        """The vectors of prefixes that may be empty, and the bonus of their items, in order of prefix."""
        if prefixes.is_empty.all():
            return catalogue.new_zeros(len(prefixes), self.hparams.dim), None
        batch = SessionBatch.of(prefixes).to(catalogue.device)
        clicks = catalogue.index_select(0, batch.item) if self.inputs is None else self.inputs(batch.item)
        vectors, bonus = self._queries(batch, clicks)
        return vectors, None if bonus is None else Entries(batch.prefix, batch.item, bonus * batch.latest)

    def _shortlist_size(self) -> int:
        """How many items the network scores for every session. The blend brings in others as they matter."""
        if not (self.blend and self.hparams.shortlist):
            return self.sizes["items"]
        frequent = int((self.item_counts() > FREQUENT_CLICKS - 0.5).sum())
        return max(MIN_SHORTLIST, 2 * frequent)

    def _queries(self, batch: SessionBatch, clicks: Tensor) -> tuple[Tensor, Tensor | None]:
        """`encode`, between the input dropout and the cosine's scale."""
        vectors, bonus = self.encode(self.dropout(clicks) if self.hparams.input_dropout else clicks, batch)
        return unit_length(vectors) * self.hparams.cosine if self.hparams.cosine else vectors, bonus
