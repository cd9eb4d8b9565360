"""Each baseline against its paper's equations, written for one session with loops."""

import math
from collections import Counter
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from gpan.catalog.models import configure, model_class
from gpan.models.sequence.fgnn import Edges
from gpan.tasks.sessions.batch import SessionBatch
from gpan.training.trainer import build_model
from tests.sessions.test_gpan import ITEMS, SESSIONS, loss_of
from tests.toys import all_scores, numbered, whole


def fpmc(model, session):
    return model.inputs.weight[session].mean(0)


def gru4rec(model, session):
    return model.gru(model.items.weight[session])[0][-1]


def narm(model, session):
    h = model.gru(model.items.weight[session])[0]
    purpose = sum(model.v(torch.sigmoid(model.a1(h[-1]) + model.a2(state))) * state for state in h)
    return model.b(torch.cat([h[-1], purpose]))


def stamp(model, session):
    x = model.items.weight[session]
    context = model.w2(x[-1]) + model.w3(x.mean(0))
    attended = sum(model.w0(torch.sigmoid(model.w1(click) + context)) * click for click in x)
    return model.general(attended).tanh() * model.current(x[-1]).tanh()


def srgnn(model, session):
    steps, h = list(pairwise(session)), {item: model.items.weight[item] for item in session}

    def mean(nodes):
        return sum(
            (h[node] / len(nodes) for node in nodes), torch.zeros(model.hparams.dim, dtype=torch.float64)
        )

    for _ in range(model.steps):
        out = {i: model.outgoing(mean([b for a, b in steps if a == i])) for i in h}
        into = {i: model.incoming(mean([a for a, b in steps if b == i])) for i in h}
        h = {i: model.cell(torch.cat([out[i], into[i]]), h[i]) for i in h}
    last = h[session[-1]]
    overall = sum(model.q(torch.sigmoid(model.w1(last) + model.w2(h[i]))) * h[i] for i in session)
    return model.w3(torch.cat([last, overall]))


def fgnn(model, session):
    x = {item: model.items.weight[item] for item in session}
    edges = {(item, item): 1 for item in session} | Counter(pairwise(session))

    def head(i, w, a, a_count):
        near = [j for j in x if (i, j) in edges]
        scores = [x[i] @ w @ a[:, 0] + x[j] @ w @ a[:, 1] + a_count * edges[i, j] for j in near]
        return F.leaky_relu(torch.stack(scores), 0.2).softmax(0) @ torch.stack([x[j] @ w for j in near])

    for layer in model.layers:
        heads = list(zip(layer.w, layer.a, layer.a_count, strict=True))
        x = {i: torch.stack([head(i, *own) for own in heads]).mean(0) for i in x}
    nodes = torch.stack(list(x.values()))
    query = read = torch.zeros_like(nodes[0])
    for _ in range(model.steps):
        query = model.cell(torch.cat([query, read]), query)
        read = (nodes @ query).softmax(0) @ nodes
    return model.out(torch.cat([query, read]))


PLAIN = {"model.cosine": 0, "model.dim": 6, "model.dropout": 0, "model.init_std": 0.5}
MORE = {
    narm: {"model.output_dropout": 0},
    srgnn: {"model.layers": 2},
    fgnn: {"model.heads": 2, "model.layers": 2},
}


def random_model(twin, negatives=0):
    config = configure(twin.__name__, PLAIN | MORE.get(twin, {}) | {"train.negatives": negatives})
    model = build_model(model_class(config.name), config, {"items": ITEMS}).double()
    for layer in getattr(model, "layers", ()):
        layer.a_count.data.fill_(0.7)
    return model


@pytest.mark.parametrize("twin", [fpmc, gru4rec, narm, stamp, srgnn, fgnn])
@settings(max_examples=10)
@given(SESSIONS)
def test_a_network_equals_its_equations(twin, sessions):
    model = random_model(twin)
    slow = torch.stack(
        [model.items.weight @ twin(model, session[:-1][-model.window :]) for session in sessions]
    )
    slow_loss = F.cross_entropy(slow, torch.tensor([session[-1] for session in sessions]), reduction="sum")
    torch.testing.assert_close(all_scores(model, numbered(sessions, ITEMS).prefixes), slow.detach())
    parameters = list(model.parameters())
    torch.testing.assert_close(
        torch.autograd.grad(loss_of(model, sessions), parameters), torch.autograd.grad(slow_loss, parameters)
    )
    torch.testing.assert_close(loss_of(random_model(twin, negatives=ITEMS), sessions), slow_loss)


def test_a_node_of_fgnn_reads_the_items_clicked_after_it():
    batch = SessionBatch.of(numbered([[0, 1, 0, 1, 2, 3]], ITEMS).prefixes[-1:])
    edges, item = Edges.of(batch), batch.item[batch.latest]
    found = torch.stack([item[edges.node], item[edges.successor], edges.weight.long()], 1).tolist()
    assert sorted(found) == [[0, 0, 1], [0, 1, 2], [1, 0, 1], [1, 1, 1], [1, 2, 1], [2, 2, 1]]


LOGS = st.lists(st.lists(st.integers(0, ITEMS - 2), min_size=2, max_size=6), min_size=1, max_size=25)


def counted(name, log, overrides):
    config = configure(name, overrides)
    model = build_model(model_class(name), config, {"items": ITEMS, "clicks": sum(map(len, log))})
    model.fit_statistics(whole(log, ITEMS))
    return model


def assert_scores(model, sessions, slow):
    for session, fast in zip(sessions, all_scores(model, numbered(sessions, ITEMS).prefixes), strict=True):
        found = slow(session[:-1])
        expected = [
            1 + found[item] if item in found else model.popularity[item].item() for item in range(ITEMS)
        ]
        assert fast.tolist() == pytest.approx(expected, rel=1e-5)


@given(LOGS, SESSIONS)
def test_itemknn_equals_a_count_by_hand(log, sessions):
    def slow(prefix):
        support, last = Counter(item for session in log for item in set(session)), prefix[-1]
        shared = Counter(item for session in log if last in session for item in set(session) - {last})
        similar = {j: n / ((support[last] + 2) ** 0.75 * (support[j] + 2) ** 0.25) for j, n in shared.items()}
        return dict(sorted(similar.items(), key=lambda entry: (-entry[1], entry[0]))[:3])

    model = counted("itemknn", log, {"model.neighbours": 3, "model.shrink": 2, "model.damping": 0.25})
    assert_scores(model, sessions, slow)


@given(LOGS, SESSIONS)
def test_vsknn_equals_a_search_by_hand(log, sessions):
    def slow(prefix):
        position = {item: place for place, item in enumerate(prefix[-5:], 1)}
        sample = [set(session) for session in reversed(log) if set(session) & set(position)][:6]
        votes = Counter()
        for near in sorted(sample, key=lambda near: -sum(position.get(item, 0) for item in near))[:3]:
            shared = [position[item] for item in near if item in position]
            weight = sum(shared) / sum(position.values()) / (len(prefix[-5:]) - max(shared) + 1) ** 2
            for item in near:
                votes[item] += weight * math.log(1 + len(log) / sum(item in session for session in log))
        return votes

    keys = {"model.neighbours": 3, "model.sample": 6, "model.window": 5, "model.decay": 2}
    assert_scores(counted("vsknn", log, keys), sessions, slow)
