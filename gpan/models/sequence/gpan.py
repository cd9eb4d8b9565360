"""GPAN: the graph positional attention network of Dong et al. Equation numbers are the paper's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpan.core.config import RunConfig, Value, setting
from gpan.core.dataset import Queries
from gpan.core.errors import InputError
from gpan.models.sequence import compiled
from gpan.models.sequence.base import NeuralSessionModel
from gpan.models.sequence.compiled import LEAK
from gpan.models.sequence.graphs import RELATIONS, SessionGraphs
from gpan.ranking.network import Bonus, Embeddings
from gpan.tasks.sessions.batch import SessionBatch, masked_softmax
from gpan.tasks.sessions.config import NeuralConfig, SessionDataConfig, SoftmaxTrainConfig
from gpan.training.layers import Dropout

MAX_COMPILED_WORK = 300_000
"""Clicks times layers times the square of the width. Up to here, the compiled `encode` is the faster."""
_WIDE: dict[str, Value] = {
    "model.dim": 100,
    "model.heads": 4,
    "model.window": 30,
    "model.dropout": 0.2,
    "model.cosine": 12.0,
    "train.epochs": 3,
    "train.batch_size": 512,
    "train.min_steps": 0,
    "train.lr": 4e-3,
    "train.optimizer": "adamw",
    "train.negatives": 2048,
    "train.sampler": "uniform",
}
"""The size and the training that the neural baselines have."""


@dataclass(frozen=True)
class GPANConfig(NeuralConfig):
    dim: int = setting(32, at_least=1, at_most=4096)
    layers: int = setting(1, at_least=1, at_most=32)
    heads: int = setting(1, at_least=1)
    position: bool = True
    undirected: bool = True
    repeat_bonus: bool = True
    identity_init: bool = True
    read_out: str = setting("sum", choices=("sum", "last", "sum_first"))

    def __post_init__(self) -> None:
        if self.dim % self.heads:
            raise InputError(f"model.dim ({self.dim}) must be a multiple of model.heads ({self.heads}).")


class GraphAttention(nn.Module):
    """Each node becomes a weighted sum of its neighbours, with an attention vector a relation (eq. 1-5)."""

    def __init__(self, dim: int, relations: int) -> None:
        super().__init__()
        self.w = nn.Linear(dim, dim, bias=False)
        self.a = nn.Parameter(torch.empty(2 * relations, dim))  # the halves for node i, then for node j

    def scores(self, slots: Tensor, graphs: SessionGraphs) -> Tensor:
        """[bins, width, dim] -> [bins, width, width]: of each row for each column (eq. 1-2)"""
        own, other = F.linear(slots, self.a @ self.w.weight).chunk(2, dim=2)
        if own.shape[2] == 1:
            return own + other.mT
        return own.gather(2, graphs.relation) + other.mT.gather(1, graphs.relation)


def attend(layers: Sequence[GraphAttention], clicks: Tensor, batch: SessionBatch) -> Tensor:
    """[clicks, dim] -> [clicks, dim]: the sum of the `layers`' outputs, in one pass (eq. 3-5).

    W is linear, so it is applied last, to real clicks only.
    """
    slots, graphs = batch.pack(clicks), SessionGraphs.of(batch)
    scores = torch.stack([layer.scores(slots, graphs) for layer in layers], 2)
    weights = masked_softmax(F.leaky_relu(scores, LEAK), graphs.linked[:, :, None])
    mixed = torch.bmm(weights.flatten(1, 2), slots).view(*slots.shape[:2], -1)
    return F.linear(batch.unpack(mixed), torch.cat([layer.w.weight for layer in layers], 1))


class PositionLayer(nn.Module):
    """Join each click with how recent and how frequent its item is (eq. 6)."""

    def __init__(self, dim: int, window: int) -> None:
        super().__init__()
        self.positions = nn.Parameter(torch.empty(window, dim))
        self.w1_position = nn.Linear(dim, dim, bias=False)
        self.w1_click = nn.Linear(dim, dim)

    def forward(self, clicks: Tensor, batch: SessionBatch) -> Tensor:
        """[clicks, dim] -> [clicks, dim]"""
        position = self.w1_position(self.positions).index_select(0, batch.back)
        placed = torch.addcmul(self.w1_click(clicks), position, batch.count[:, None].to(position.dtype))
        if not (placed.is_cpu and placed.dtype == torch.float32):
            return placed.tanh_()
        return placed.mul_(2).sigmoid_().mul(2).sub_(1)  # tanh, which on some CPUs takes ten times as long


class Gate(nn.Module):
    """Compare each click with the mean of its session (eq. 7-8)."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.w2 = nn.Linear(dim, dim)
        self.w3 = nn.Linear(dim, dim, bias=False)

    def forward(self, clicks: Tensor, placed: Tensor, batch: SessionBatch) -> Tensor:
        """[clicks, dim] twice -> [clicks, dim], between 0 and 1"""
        return torch.addmm(batch.broadcast(self.w2(batch.mean(clicks))), placed, self.w3.weight.T).sigmoid_()


class SelfAttentionBlock(nn.Module):
    """Attention over the clicks of one prefix, mixed back into its input (eq. 10-13)."""

    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.scale = heads, dim**-0.5
        self.qkv = nn.Linear(dim, 3 * dim, bias=False)
        self.w5, self.w6 = nn.Linear(dim, dim), nn.Linear(dim, dim)
        self.dropout = Dropout(dropout)
        self.w8 = nn.Linear(dim, dim, bias=False)

    def forward(self, clicks: Tensor, batch: SessionBatch, *, summed: bool) -> Tensor:
        """[clicks, dim] -> [clicks, dim]; if `summed`, their sum for each prefix, [prefixes, dim]."""
        slots, (w_q, w_k, w_v) = batch.pack(clicks), self.qkv.weight.chunk(3)
        if self.heads == 1:  # then Q and K fold into one matrix, and V can follow the weighted sum
            weights = masked_softmax(torch.bmm(slots @ (self.scale * w_q.T @ w_k), slots.mT), batch.together)
            attended = F.linear(batch.unpack(torch.bmm(weights, slots)), w_v)
        else:
            q, k, v = (
                F.linear(slots, w).unflatten(2, (self.heads, -1)).transpose(1, 2)
                for w in (self.scale * w_q, w_k, w_v)
            )
            heads = masked_softmax(q @ k.mT, batch.together[:, None]) @ v
            attended = batch.unpack(heads.transpose(1, 2).flatten(2))
        hidden = self.w5(attended.relu_()).relu_()
        if summed:  # the rest is linear, so summing first gives the same for less
            clicks = batch.sum(clicks)
            long_term = F.linear(batch.sum(hidden), self.w6.weight) + batch.lengths[:, None] * self.w6.bias
        else:
            long_term = self.w6(hidden)
        mixed: Tensor = clicks + self.w8(self.dropout(long_term) - clicks)
        return mixed


class GPAN(NeuralSessionModel):
    """Graph attention, a position layer and a gate, then self-attention over the session."""

    defaults = RunConfig("gpan", GPANConfig(), SoftmaxTrainConfig(negatives=512), SessionDataConfig())
    presets: ClassVar[Mapping[str, Mapping[str, Value]]] = {
        "wide": _WIDE,
        "paper": {
            **_WIDE,
            "model.layers": 4,
            "model.window": 200,
            "model.init_std": 0.1,
            "model.identity_init": False,
            "model.input_dropout": False,
            "model.dropout": 0.0,
            "model.cosine": 0.0,
            "model.repeat_bonus": False,
            "model.blend": False,
            "train.epochs": 10,
            "train.batch_size": 100,
            "train.negatives": 0,
            "train.optimizer": "adam",
            "train.lr": 1e-3,
            "train.table_rate": 1.0,
            "train.schedule": "step",
            "train.lr_decay": 0.1,
            "train.l2": 1e-5,
            "train.patience": 3,
        },
    }

    def __init__(self, config: RunConfig, sizes: Mapping[str, int]) -> None:
        super().__init__(config, sizes)
        hparams = cast(GPANConfig, config.model)
        dim, self.read_out = hparams.dim, hparams.read_out
        self.has_fixed_steps = type(self) is GPAN and self.read_out != "sum_first"
        graphs = [GraphAttention(dim, n) for n in (len(RELATIONS), 1)[: 1 + hparams.undirected]]
        blocks = [SelfAttentionBlock(dim, hparams.heads, hparams.dropout) for _ in range(hparams.layers)]
        self.graphs = nn.ModuleList(graphs)
        self.position = PositionLayer(dim, hparams.window) if hparams.position else None
        self.gate = Gate(dim)
        self.w4 = nn.Linear(dim, 1, bias=False)
        self.blocks = nn.ModuleList(blocks)
        self.bonus = nn.Linear(dim, 1) if hparams.repeat_bonus else None
        with torch.no_grad():
            for name, parameter in self.named_parameters():
                if name.endswith("bias"):
                    parameter.zero_()
                elif parameter is not self.items.weight:
                    parameter.normal_(std=hparams.init_std)
            if hparams.identity_init:
                for graph in graphs:
                    graph.w.weight.copy_(torch.eye(dim) / len(graphs))
                for block in blocks:
                    block.w8.weight.zero_()
                self.w4.weight.add_(2 / dim)  # z starts near 1, never near 0 or below it

    def encode(self, clicks: Tensor, batch: SessionBatch) -> tuple[Tensor, Tensor | None]:
        h = attend(cast(Sequence[GraphAttention], self.graphs), clicks, batch)
        gate = self.gate(h, self.position(h, batch) if self.position else h, batch)
        state = self.w4(gate) * h  # eq. 8-9
        bonus = self.bonus(gate)[:, 0] if self.bonus else None
        if self.read_out == "sum_first":  # as if each prefix were one click
            rows = torch.arange(len(batch.lengths))
            state, batch = batch.sum(state), SessionBatch.of(Queries(rows, rows, rows + 1)).to(clicks.device)
        for number, block in enumerate(self.blocks, 1):  # eq. 14-15
            state = block(state, batch, summed=number == len(self.blocks) and self.read_out != "last")
        return batch.last(state) if self.read_out == "last" else state, bonus

    def embeddings(self) -> Embeddings:
        network, hparams = super().embeddings(), cast(GPANConfig, self.hparams)
        if not (self.has_fixed_steps and network.items.is_cpu and network.items.dtype == torch.float32):
            return network
        weights, most = (
            tuple(self._compiled_weights()),
            MAX_COMPILED_WORK // (hparams.layers * hparams.dim**2),
        )

        def encode(prefixes: Queries) -> tuple[Tensor, Bonus | None]:
            if len(prefixes) <= most:
                prefix, item, _ = prefixes.last(hparams.window).host_entries()
                if len(item) <= most:
                    settings = hparams.heads, float(hparams.cosine), hparams.read_out == "last"
                    vectors, *bonus = compiled.encode(weights, prefix, item, len(prefixes), *settings)
                    return torch.from_numpy(vectors), (bonus[0], bonus[1])
            return network.encode(prefixes)

        return replace(network, encode=encode)

    @torch.no_grad()
    def _compiled_weights(self) -> compiled.Weights:
        def layer(weight: Tensor, bias: Tensor | None = None) -> Tensor:
            return torch.cat([weight.T, (weight.new_zeros(len(weight)) if bias is None else bias)[None]])

        def of(module: nn.Linear) -> Tensor:
            return layer(module.weight, module.bias)

        def of_block(block: SelfAttentionBlock) -> Tensor:
            q, k, v = map(layer, block.qkv.weight.chunk(3))
            return torch.stack([block.scale * q, k, v, of(block.w5), of(block.w6), of(block.w8)])

        graphs, position = cast(Sequence[GraphAttention], self.graphs), self.position
        halves = [
            (own.a @ own.w.weight).repeat_interleave(2 * len(RELATIONS) // len(own.a), 0) for own in graphs
        ]
        parts = (
            self.items.weight.detach(),
            torch.stack([layer(own) for own in halves]),
            torch.stack([of(own.w) for own in graphs]),
            position.w1_position(position.positions) if position else torch.zeros(0, 0),
            torch.stack(
                [of(position.w1_click if position else self.gate.w2), of(self.gate.w2), of(self.gate.w3)]
            ),
            torch.cat([of(self.w4), of(self.bonus) if self.bonus else 0 * of(self.w4)], 1),
            torch.stack([of_block(cast(SelfAttentionBlock, own)) for own in self.blocks]),
        )
        return compiled.Weights(*(own.contiguous().numpy() for own in parts))
