"""SASRec of Kang and McAuley (2018): a causal transformer, here with relative positions and a softmax."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpan.core.config import RunConfig, setting
from gpan.core.errors import InputError
from gpan.models.sequence.base import NeuralSessionModel
from gpan.tasks.sessions.batch import SessionBatch
from gpan.tasks.sessions.config import NeuralConfig, SessionDataConfig, SoftmaxTrainConfig
from gpan.tasks.sessions.data import Examples
from gpan.tasks.sessions.windows import WindowBatch, WindowCollator
from gpan.training.layers import Dropout
from gpan.training.softmax import FAR_BELOW, product_type, softmax_loss

DISTANCES = 32
"""Attention has a bias for so many ranges of distance, which grow with it."""
MAX_PASSES, EPOCH_EXAMPLES = 10, 7_000_000


@dataclass(frozen=True)
class SASRecConfig(NeuralConfig):
    dim: int = setting(64, at_least=1, at_most=4096)
    window: int = setting(16, at_least=1, at_most=512)
    layers: int = setting(2, at_least=1, at_most=32)
    heads: int = setting(2, at_least=1)
    dropout: float = setting(0.2, at_least=0, below=1)

    def __post_init__(self) -> None:
        if self.dim % self.heads:
            raise InputError(f"model.heads ({self.heads}) must divide model.dim ({self.dim}).")


@dataclass(frozen=True)
class CausalTrainConfig(SoftmaxTrainConfig):
    """Adds how often an epoch goes through the examples. 0 leaves that to `default_passes`."""

    passes: int = setting(0, at_least=0, at_most=1000)
    min_bf16_dim: ClassVar[int] = 64


def default_passes(events: int, items: int) -> int:
    """Many events for each item bear a long training; few are soon memorised. A large log needs one pass."""
    return max(1, min(round((events / items) ** 0.5 / 2), MAX_PASSES, EPOCH_EXAMPLES // events))


class Block(nn.Module):
    """Causal self-attention, then a feed-forward layer. Each normalises its input, and adds to it."""

    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.project = nn.Linear(dim, 3 * dim, bias=False)
        self.merge = nn.Linear(dim, dim, bias=False)
        self.feed_forward = nn.Sequential(
            nn.Linear(dim, 2 * dim), nn.ReLU(), nn.Linear(2 * dim, dim, bias=False)
        )
        self.distance_bias = nn.Parameter(torch.zeros(heads, DISTANCES))
        self.dropout = Dropout(dropout)

    def forward(
        self, states: Tensor, batch: SessionBatch, mask: Tensor, rows: Tensor | None = None
    ) -> Tensor:
        """[clicks, dim] -> the new states of the clicks `rows`, or of all."""
        heads, dim = len(self.distance_bias), states.shape[1]
        projected = batch.pack(self.project(F.layer_norm(states, (dim,))))
        query, key, value = (
            part.transpose(1, 2) for part in projected.unflatten(2, (3, heads, -1)).unbind(2)
        )
        scores = (query * query.shape[-1] ** -0.5) @ key.mT
        scores = scores.add_(self._bias(mask.shape[-1]).to(scores.dtype)).add_(mask)
        slots = batch.slot if rows is None else batch.slot.index_select(0, rows)
        attended = (scores.softmax(-1) @ value).transpose(1, 2).reshape(-1, dim).index_select(0, slots)
        states = states if rows is None else states.index_select(0, rows)
        states = states + self.dropout(self.merge(attended))
        return cast(Tensor, states + self.dropout(self.feed_forward(F.layer_norm(states, (dim,)))))

    def _bias(self, width: int) -> Tensor:
        """[heads, width, width]. Before any training, attention falls with the distance."""
        places = torch.arange(width, device=self.distance_bias.device)
        log_distance = places.log1p()
        ranges = (5 * log_distance).long().clamp(max=DISTANCES - 1)
        by_distance = self.distance_bias.index_select(1, ranges) - log_distance
        return by_distance.index_select(1, (places[:, None] - places).clamp(min=0).flatten()).view(
            -1, width, width
        )


class SASRec(NeuralSessionModel):
    """Each click's state depends on earlier clicks alone, so one pass learns all examples of a window."""

    defaults = RunConfig("sasrec", SASRecConfig(), CausalTrainConfig(lr=0.005), SessionDataConfig())

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        own = cast(SASRecConfig, config.model)
        self.blocks = nn.ModuleList(Block(own.dim, own.heads, own.dropout) for _ in range(own.layers))
        self.norm = nn.LayerNorm(own.dim)
        self.run_length, self.has_fixed_steps = own.window, type(self) is SASRec
        self.passes = cast(CausalTrainConfig, config.train).passes or default_passes(
            sizes["clicks"], sizes["items"]
        )

    def _unpadded_collator(self, train: Examples) -> WindowCollator:
        exclude_seen = not self.sizes.get("repeats", True)
        return WindowCollator(
            self.config, self.sizes["items"], train, self.hparams.window, exclude_seen=exclude_seen
        )

    def forward(self, batch: WindowBatch) -> Tensor:  # type: ignore[override]
        clicks, targets, shared = self.look_up(batch)
        queries = self.scaled(self.states(self.dropped(clicks), batch.prefixes, batch.last_clicks))
        return softmax_loss(queries, shared, (queries * targets).sum(1, keepdim=True), batch.layout)

    def encode(self, clicks: Tensor, batch: SessionBatch) -> tuple[Tensor, None]:
        return self.states(clicks, batch, (batch.lengths.cumsum(0) - 1).clamp(min=0)), None

    def states(self, clicks: Tensor, batch: SessionBatch, wanted: Tensor) -> Tensor:
        """[clicks, dim] -> [wanted, dim]: the last block's output at some of the clicks."""
        dtype = product_type(clicks)
        mask = batch.together.tril()[:, None].logical_not_().to(dtype).mul_(FAR_BELOW)
        states = (clicks * clicks.shape[1] ** 0.5).to(dtype)
        for block in self.blocks[:-1]:
            states = block(states, batch, mask)
        states = self.blocks[-1](states, batch, mask, wanted)
        return cast(Tensor, self.norm(states.to(clicks.dtype)))
