"""Models that turn a prefix into a vector and score each item by its product with that item's row."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from gpan.core.config import RunConfig, Value
from gpan.core.dataset import CPU, Queries, Tensors
from gpan.core.model import Scorer
from gpan.core.scores import Entries
from gpan.core.task import BatchIndices
from gpan.models.sessions import SessionModel
from gpan.ranking.arrivals import PSEUDO_EVENTS, season_offset
from gpan.ranking.model import HeldOut, RankedModel
from gpan.ranking.network import Bonus, Embeddings
from gpan.ranking.replay import Past, Questions
from gpan.tasks.sessions.batch import SessionBatch
from gpan.tasks.sessions.collate import SessionCollator, SoftmaxBatch, TrainingBatch
from gpan.tasks.sessions.config import NeuralConfig, SessionDataConfig, SoftmaxTrainConfig
from gpan.tasks.sessions.data import Examples, goal_questions, held_out_examples, held_out_sessions
from gpan.training.layers import Dropout, ItemEncoder, unit_length
from gpan.training.softmax import softmax_loss

CONTEXT_OFFSETS = (-3, -2, -1, 1, 2, 3)
RANKER_WINDOW = 200
"""The last clicks of a session that the ranker reads."""


class NeuralSessionModel(RankedModel[Examples], SessionModel):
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
    switch = "blend"
    prior: ClassVar[Mapping[str, float]] = {
        "network.log_probability": 0.6,
        "trends.span_1": 0.3,
        "repeats.own": 1.0,
        "repeats.lately": 0.5,
        "repeats.count": 0.3,
        "nearby.lately": 0.3,
        "nearby.lately_all": 0.1,
        "sequence.after": 0.2,
        "earlier_sessions.lately": 0.5,
    }

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        self.hparams = hparams = cast(NeuralConfig, config.model)
        self.window = max(hparams.window, RANKER_WINDOW) if self.has_ranker else hparams.window
        self.repeats_unknown = hparams.blend and hparams.repeat_unknown
        self.uses_shortlist = hparams.shortlist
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

    def ties_tables(self) -> bool:
        """Whether an item has one vector as a click and as a candidate, or one for each."""
        return True

    @abstractmethod
    def encode(self, clicks: Tensor, batch: SessionBatch) -> tuple[Tensor, Tensor | None]:
        """Turn the vectors of a batch's clicks, [clicks, dim], into one for each prefix, [prefixes, dim].

        Also returns [clicks] amounts to add to the scores of the clicked items, or None.
        """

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

    def past(self, train: Examples) -> Past:
        clicks, time, weight = len(train.prefixes.values), train.prefixes.time, None
        if train.weight is not None:  # a session's first click is no example, and counts 1
            weight = train.weight.new_ones(clicks).index_copy_(0, train.prefixes.end.long(), train.weight)
        return Past(train.whole(), torch.arange(clicks) if time is None else time, weight)

    def held_out(self, train: Examples) -> HeldOut:
        """With an item table, half of the items that came later than the first of them are new to them.

        The sessions between them have nearly all such items, but no model will have tomorrow's. The other
        half stand for the items that arrived just before a training ended.
        """
        train, past = train.to(CPU), self.past(train.to(CPU))
        sessions, examples = held_out_sessions(train), held_out_examples(train)
        others, in_order = past.histories[~sessions], train.prefixes.values
        clicks, season = others.entries()[1].bincount(minlength=self.sizes["items"]).float(), 0.0
        targets, weights = train.targets[examples].long(), train.weights(examples)
        if self.uses_content and sessions.any():
            before = int(past.histories.start[sessions][0])
            is_late = in_order[:before].bincount(minlength=len(clicks)) == 0
            clicks[::2] *= ~is_late[::2]  # items are numbered in a random order
            late, new = (int(flags[targets].sum()) + PSEUDO_EVENTS for flags in (is_late, clicks == 0))
            season = season_offset(in_order.numpy(), len(in_order) - before) + math.log(max(1, late / new))
        weights = torch.ones(len(targets)) if weights is None else weights / weights.mean()
        questions = Questions(train.prefixes[examples], Entries(torch.arange(len(targets)), targets, weights))
        if train.goal is not None:
            questions = Questions(*goal_questions(train, examples))
        popularity = clicks / clicks.sum().clamp(min=1)
        time = train.prefixes.time
        asked_at = None if time is None else time[questions.queries.end]
        own, past = past.histories[sessions], replace(past, histories=others)
        return HeldOut(questions, own, past, self.embeddings(), popularity, season, asked_at)

    def collator(self, train: Examples) -> Callable[[BatchIndices], Tensors]:
        collate = self._unpadded_collator(train)
        return (lambda indices: collate(indices).padded()) if self.has_fixed_steps else collate

    def _unpadded_collator(self, train: Examples) -> Callable[[BatchIndices], SoftmaxBatch]:
        return SessionCollator(self.config, self.sizes["items"], train)

    def forward(self, batch: TrainingBatch) -> Tensor:
        prefixes = batch.prefixes
        clicked, targets, shared = self.look_up(batch)
        clicks = clicked
        if self.inputs is not None:
            clicks = (self.inputs.all() if batch.items is None else self.inputs(batch.items)).index_select(
                0, batch.clicks
            )
        queries, bonus = self._queries(prefixes, clicks)
        of_clicks, of_targets = (prefixes.broadcast(queries) * clicked).sum(1), (queries * targets).sum(1)
        of_clicks = of_clicks if bonus is None else of_clicks + bonus
        places = prefixes.back.add(prefixes.prefix, alpha=batch.own_bias.shape[1])
        own = (
            batch.own_bias.to(of_clicks.dtype)
            .flatten()
            .index_add(0, places, of_clicks)
            .view(len(queries), -1)
        )
        own[:, -1] += of_targets
        return softmax_loss(queries, shared, own, batch.layout)

    def look_up(self, batch: SoftmaxBatch) -> tuple[Tensor, Tensor, Tensor]:
        """The vectors of a batch's clicks, targets and shared candidates."""
        rows = self.items.all() if batch.items is None else self.items(batch.items)
        # One lookup for all three, so that their gradients are added up in one pass.
        places = [batch.clicks, batch.targets, *([] if batch.shared is None else [batch.shared])]
        clicked, targets, *shared = rows.index_select(0, torch.cat(places)).split([len(p) for p in places])
        return clicked, targets, shared[0] if shared else rows

    def session_scorer(self) -> Scorer:
        return self.network_scorer()

    def embeddings(self) -> Embeddings:
        return Embeddings(self._encode_prefixes, self.items.weight.detach(), normalize=self.items.normalize)

    def _encode_prefixes(self, prefixes: Queries) -> tuple[Tensor, Bonus | None]:
        """The vectors of prefixes that may be empty, and the bonus of their items."""
        prefixes, table = prefixes.last(self.hparams.window), self.inputs or self.items
        if prefixes.is_empty.all():
            return table.weight.new_zeros(len(prefixes), self.hparams.dim), None
        on_host = SessionBatch.of(prefixes)
        batch = on_host.to(table.weight.device)
        vectors, bonus = self._queries(batch, table(batch.item))
        if bonus is None:
            return vectors, None
        keys, latest = (on_host.prefix.numpy() << 32) + on_host.item.numpy(), on_host.latest.numpy()
        return vectors, (keys[latest], bonus.detach().float().cpu().numpy()[latest])

    def _queries(self, batch: SessionBatch, clicks: Tensor) -> tuple[Tensor, Tensor | None]:
        """`encode`, between the input dropout and the cosine's scale."""
        vectors, bonus = self.encode(self.dropped(clicks), batch)
        return self.scaled(vectors), bonus

    def dropped(self, clicks: Tensor) -> Tensor:
        return self.dropout(clicks) if self.hparams.input_dropout else clicks

    def scaled(self, vectors: Tensor) -> Tensor:
        return unit_length(vectors, self.hparams.cosine) if self.hparams.cosine else vectors
