"""GPAN's `encode` for a few short prefixes, as one compiled loop.

For one session, torch spends twenty times as long on its hundred calls as on their arithmetic. The modules in
gpan.py define the network: this only reads their weights, and a test holds the two equal.
"""

from typing import NamedTuple

import numpy as np

from gpan.models.sequence.graphs import IN, OUT
from gpan.ranking.kernels import Array, kernel

LEAK = 0.2


class Weights(NamedTuple):
    """A linear layer is [inputs + 1, outputs], with its bias last. A part that is switched off is empty."""

    items: Array
    """[items, dim]"""
    attention: Array
    """[graphs, dim + 1, 8]: a node's score in each relation, as the row's node and then as the column's."""
    graphs: Array
    """[graphs, dim + 1, dim]"""
    positions: Array
    """[window, dim], after their layer"""
    gate: Array
    """[3, dim + 1, dim]: w1 for the click, w2 and w3."""
    of_gate: Array
    """[dim + 1, 2]: w4 and the bonus."""
    blocks: Array
    """[layers, 6, dim + 1, dim]: q with its scale, k, v, w5, w6 and w8."""


@kernel
def encode(
    weights: tuple[Array, ...],
    row: Array,
    item: Array,
    prefixes: int,
    heads: int,
    cosine: float,
    reads_last: bool,
) -> tuple[Array, Array, Array]:
    """The clicks' prefixes and items -> the prefixes' vectors, and the keys and amounts of their `Bonus`."""
    items, attention, graphs, positions, gates, of_gate, blocks = weights
    vectors = np.zeros((prefixes, items.shape[1]), np.float32)
    keys, amounts = np.empty(len(item), np.int64), np.empty(len(item), np.float32)
    end = nodes = 0
    while end < len(item):
        prefix, first = row[end], end
        while end < len(item) and row[end] == prefix:
            end += 1
        own, length = item[first:end], end - first
        clicks = np.empty((length, items.shape[1]), np.float32)
        for click in range(length):
            _add(clicks[click], items[own[click]], 1.0, 0.0)
            _rescale(clicks[click], 1.0 if cosine else 0.0)
        node, count, relation = _graph(own)
        state = np.zeros_like(clicks)
        for graph in range(len(graphs)):
            mixed = _neighbours(clicks, _linear(clicks, attention[graph]), node, relation)
            _add(state.ravel(), _linear(mixed, graphs[graph]).ravel(), 1.0, 1.0)
        factors = _linear(_gate(state, count, positions, gates), of_gate)
        for click in range(length):
            _add(state[click], state[click], factors[click, 0], 0.0)
            if node[click] == click:
                keys[nodes], amounts[nodes] = (prefix << 32) + own[click], factors[click, 1]
                nodes += 1
        for block in blocks:
            _self_attention(state, block, heads)
        for click in range(length - 1 if reads_last else 0, length):
            _add(vectors[prefix], state[click], 1.0, 1.0)
        _rescale(vectors[prefix], cosine)
    return vectors, keys[:nodes], amounts[:nodes]


@kernel
def _graph(item: Array) -> tuple[Array, Array, Array]:
    """For each click, its item's last click and number of clicks; and the relations among the last clicks."""
    node, count = np.empty(len(item), np.int64), np.zeros(len(item), np.float32)
    relation = np.zeros((len(item), len(item)), np.int64)
    for click in range(len(item)):
        for other in range(len(item)):
            if item[other] == item[click]:
                node[click] = other
                count[click] += 1
        if click and item[click - 1] != item[click]:
            relation[node[click - 1], node[click]] |= OUT
            relation[node[click], node[click - 1]] |= IN
    return node, count, relation


@kernel
def _neighbours(clicks: Array, scores: Array, node: Array, relation: Array) -> Array:
    mixed, logits = np.zeros_like(clicks), np.empty(len(clicks), np.float32)
    for click in range(len(clicks)):
        for other, kind in enumerate(relation[node[click]]):
            score = scores[click, kind] + scores[other, 4 + kind]
            logits[other] = max(score, LEAK * score) if kind or other == node[click] else -np.inf
        _add_by_softmax(mixed[click], logits, clicks, 0)
    return mixed


@kernel
def _gate(state: Array, count: Array, positions: Array, layers: Array) -> Array:
    placed, mean = state, np.zeros((1, state.shape[1]), np.float32)
    if len(positions):
        placed = _linear(state, layers[0])
        for click in range(len(state)):
            _add(placed[click], positions[len(state) - 1 - click], count[click], 1.0)
        for place, value in enumerate(placed.flat):
            placed.flat[place] = 2 * _sigmoid(value + value) - 1  # tanh, in a third of the time
    for click in range(len(state)):
        _add(mean[0], state[click], 1 / len(state), 1.0)
    gate, of_mean = _linear(placed, layers[2]), _linear(mean, layers[1])
    for click in range(len(state)):
        for column in range(state.shape[1]):
            gate[click, column] = _sigmoid(gate[click, column] + of_mean[0, column])
    return gate


@kernel
def _self_attention(state: Array, layers: Array, heads: int) -> None:
    """In place."""
    q, k, v = _linear(state, layers[0]), _linear(state, layers[1]), _linear(state, layers[2])
    attended, logits, width = np.zeros_like(state), np.empty(len(state), np.float32), state.shape[1] // heads
    for first in range(0, state.shape[1], width):
        for click in range(len(state)):
            for other in range(len(state)):
                logit = np.float32(0)
                for column in range(np.uint64(first), np.uint64(first + width)):
                    logit += q[click, column] * k[other, column]
                logits[other] = logit
            _add_by_softmax(attended[click, first : first + width], logits, v, first)
    change = _linear(_relu(_linear(_relu(attended), layers[3])), layers[4])
    _add(change.ravel(), state.ravel(), -1.0, 1.0)
    _add(state.ravel(), _linear(change, layers[5]).ravel(), 1.0, 1.0)


@kernel
def _linear(rows: Array, layer: Array) -> Array:
    found = np.empty((len(rows), layer.shape[1]), np.float32)
    for row in range(len(rows)):
        for column in range(layer.shape[1]):
            found[row, column] = layer[-1, column]
        for place in range(rows.shape[1]):
            value = rows[row, place]
            for column in range(layer.shape[1]):
                found[row, column] += value * layer[place, column]
    return found


@kernel
def _add_by_softmax(total: Array, logits: Array, rows: Array, first_column: int) -> None:
    top, mass = logits.max(), np.float32(0)
    for row in range(len(rows)):
        logits[row] = np.exp(logits[row] - top)
        mass += logits[row]
    for row in range(len(rows)):
        _add(total, rows[row, first_column:], logits[row] / mass, 1.0)


@kernel
def _add(total: Array, values: Array, factor: float, kept: float) -> None:
    """total = kept * total + factor * values, where `kept` is 0 or 1"""
    for place in range(len(total)):
        total[place] = np.float32(factor) * values[place] + (total[place] if kept else np.float32(0))


@kernel
def _rescale(vector: Array, length: float) -> None:
    """As `unit_length`, unless `length` is 0."""
    squares = np.float32(0)
    for value in vector:
        squares += value * value
    if length:
        _add(vector, vector, length / max(np.sqrt(squares), 1e-6), 0.0)


@kernel
def _relu(rows: Array) -> Array:
    for place, value in enumerate(rows.flat):
        rows.flat[place] = max(value, np.float32(0))
    return rows


@kernel
def _sigmoid(value: np.float32) -> np.float32:
    return np.float32(1) / (np.float32(1) + np.float32(np.exp(-value)))
