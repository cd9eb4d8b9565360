"""The default GPAN against a plain one: python benchmarks/plain.py

The plain one is how this field's code is usually written, at the paper's settings: a NumPy graph for each
example, padding to the batch's longest session, the full softmax, and Adam over the whole item table.
"""

from itertools import pairwise

import numpy as np
import torch
from timing import now, print_table
from torch import Tensor, nn
from torch.nn import functional as F
from training import WARM_UP, examples_per_second

from gpan.catalog.data import load
from gpan.catalog.models import configure
from gpan.sessions.data import Examples

DIM, HEADS, BLOCKS, BATCH = 100, 4, 4, 100


class PlainGPAN(nn.Module):
    def __init__(self, items: int) -> None:
        super().__init__()
        self.items, self.positions = nn.Embedding(items, DIM), nn.Embedding(200, DIM)
        self.w = nn.ModuleList(nn.Linear(DIM, DIM, bias=False) for _ in range(2))
        self.a = nn.Parameter(torch.empty(5, 2 * DIM))
        self.w1, self.w2, self.w3 = nn.Linear(2 * DIM, DIM), nn.Linear(DIM, DIM), nn.Linear(DIM, DIM)
        self.w4 = nn.Linear(DIM, 1)
        self.blocks = nn.ModuleList(
            nn.ModuleList(nn.Linear(DIM, DIM) for _ in range(6)) for _ in range(BLOCKS)
        )
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.1)

    def forward(self, nodes: Tensor, relation: Tensor, alias: Tensor, count: Tensor, back: Tensor) -> Tensor:
        h, real = 0, count > 0
        for w, vectors, kinds in zip(
            self.w, (self.a[:4], self.a[4:]), (relation, relation.clamp(max=1)), strict=True
        ):
            x = w(self.items(nodes))
            f = torch.full(relation.shape, -1e9)
            for kind, a in enumerate(vectors, 1):
                pairs = (x @ a[:DIM])[:, :, None] + (x @ a[DIM:])[:, None, :]
                f = torch.where(kinds == kind, F.leaky_relu(pairs, 0.2), f)
            h = h + f.softmax(2) @ x
        h = h.gather(1, alias[:, :, None].expand(-1, -1, DIM)) * real[:, :, None]
        p = self.w1(torch.cat([count[:, :, None] * self.positions(back), h], 2)).tanh()
        mean = h.sum(1, keepdim=True) / real.sum(1)[:, None, None]
        s = self.w4(torch.sigmoid(self.w2(mean) + self.w3(p))) * h
        for wq, wk, wv, w5, w6, w8 in self.blocks:
            q, k, v = (w(s).unflatten(2, (HEADS, -1)).transpose(1, 2) for w in (wq, wk, wv))
            f = F.scaled_dot_product_attention(q, k, v, real[:, None, None, :], scale=DIM**-0.5)
            s = s + w8(w6(w5(f.transpose(1, 2).flatten(2).relu()).relu()) - s)
        return (s * real[:, :, None]).sum(1) @ self.items.weight.T


def padded(sessions: list[list[int]]) -> list[Tensor]:
    width = max(map(len, sessions))
    nodes, alias, count, back = np.zeros((4, len(sessions), width), np.int64)
    relation = np.zeros((len(sessions), width, width), np.int64)
    for row, session in enumerate(sessions):
        distinct, place, times = np.unique(session, return_inverse=True, return_counts=True)
        out = np.zeros((width, width), np.int64)
        for i, j in pairwise(place):
            out[i, j] = 1
        relation[row] = np.where(out + out.T > 0, 1 + out + 2 * out.T, 0)
        np.fill_diagonal(relation[row], 1)
        nodes[row, : len(distinct)] = distinct
        for array, values in ((alias, place), (count, times[place]), (back, np.arange(len(session))[::-1])):
            array[row, : len(session)] = values
    return [torch.from_numpy(array) for array in (nodes, relation, alias, count, back)]


def plain_speed(train: Examples, items: int, steps: int) -> float:
    model = PlainGPAN(items)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, weight_decay=1e-5)
    clicks, start, end = (
        t.tolist() for t in (train.prefixes.values, train.prefixes.start, train.prefixes.end)
    )
    for step, batch in enumerate(torch.randperm(len(train)).split(BATCH)[: WARM_UP + steps]):
        if step == WARM_UP:
            started = now()
        logits = model(*padded([clicks[start[i] : end[i]] for i in batch.tolist()]))
        optimizer.zero_grad()
        F.cross_entropy(logits, train.targets[batch]).backward()
        optimizer.step()
    return steps * BATCH / (now() - started)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    config = configure("gpan", {"train.precision": "fp32"})
    data = load("diginetica", config).split(config)
    plain = plain_speed(data.train, data.sizes["items"], 50)
    speeds = {
        "plain: padded, full softmax, K=4, batch 100": plain,
        "`--preset paper`: the same model and settings": examples_per_second(
            configure("gpan", {"train.precision": "fp32"}, "paper"), data, 100
        ),
        "default: sampled softmax, K=1, batch 512": examples_per_second(config, data, 150),
    }
    rows = [(name, f"{speed:,.0f}", f"{speed / plain:.1f}") for name, speed in speeds.items()]
    print_table(("Diginetica, one thread, fp32", "examples a second", "against plain"), rows)
