"""GPAN for one session, written straight from the paper's equations with loops and no tricks."""

import math
from itertools import pairwise

import torch
from torch.nn import functional as F


def relation(i, j, steps):
    """The index of the attention vector for node i's view of node j, or None."""
    if i == j:
        return 0
    return {(True, False): 1, (False, True): 2, (True, True): 3}.get(((i, j) in steps, (j, i) in steps))


def graph_layer(layer, rows, session, directed):
    steps, vectors = set(pairwise(session)), torch.cat(layer.a.chunk(2), dim=1)
    w = {node: layer.w.weight @ rows[node] for node in session}
    out = {}
    for i in w:
        near = [j for j in w if relation(i, j, steps) is not None]
        a = [vectors[relation(i, j, steps) if directed else 0] for j in near]
        f = [
            F.leaky_relu(a_ij @ torch.cat([w[i], w[j]]), 0.2) for a_ij, j in zip(a, near, strict=True)
        ]  # 1-2
        out[i] = sum(beta * w[j] for beta, j in zip(torch.stack(f).softmax(0), near, strict=True))  # 3-4
    return torch.stack([out[item] for item in session])


def block(layer, s, heads):
    dim = s.shape[1]
    q, k, v = ((s @ w.T).chunk(heads, dim=1) for w in layer.qkv.weight.chunk(3))
    f = torch.cat([(q[h] @ k[h].T / math.sqrt(dim)).softmax(1) @ v[h] for h in range(heads)], dim=1)  # 10
    c = layer.w6(layer.w5(f.relu()).relu())  # 11
    w8 = layer.w8.weight
    return c @ w8.T + s @ (torch.eye(dim, dtype=s.dtype) - w8).T  # 13


def scores(model, session):
    config = model.config.model
    session = session[-config.window :]
    rows = F.normalize(model.items.weight, dim=1) if config.cosine else model.items.weight
    h = graph_layer(model.graphs[0], rows, session, directed=True)
    if config.undirected:
        h = h + graph_layer(model.graphs[1], rows, session, directed=False)  # 5
    p = h
    if config.position:
        layer = model.position
        w1 = torch.cat([layer.w1_position.weight, layer.w1_click.weight], dim=1)
        placed = [
            session.count(item) * layer.positions[len(session) - 1 - i] for i, item in enumerate(session)
        ]
        p = torch.tanh(torch.cat([torch.stack(placed), h], dim=1) @ w1.T + layer.w1_click.bias)  # 6
    gate = torch.sigmoid(model.gate.w2(h.mean(0)) + model.gate.w3(p))  # 7-8
    s = (gate @ model.w4.weight.T) * h  # 9
    if config.read_out == "sum_first":
        s = s.sum(0, keepdim=True)
    for layer in model.blocks:  # 14-15
        s = block(layer, s, config.heads)
    query = s[-1] if config.read_out == "last" else s.sum(0)
    query = config.cosine * F.normalize(query, dim=0) if config.cosine else query
    logits = list(rows @ query)  # 16
    if config.repeat_bonus:
        for item, last_click in {item: i for i, item in enumerate(session)}.items():
            logits[item] = logits[item] + model.bonus(gate[last_click])[0]
    return torch.stack(logits)
