"""The sparse paths against dense, obvious twins."""

from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from gpan.models.rating import similarity as similar
from gpan.models.rating.layers import LEAK, SHRINK, Layer, Nodes
from gpan.models.rating.network import Attention, ByDegree
from gpan.tasks.ratings import sparse
from gpan.tasks.ratings.graph import Graph

USERS, ITEMS, LEVELS, DIM = 6, 5, 3, 4
RATINGS = st.dictionaries(
    st.tuples(st.integers(0, USERS - 1), st.integers(USERS, USERS + ITEMS - 1)),
    st.integers(0, LEVELS - 1),
    min_size=1,
).map(lambda given: sorted((*pair, level) for pair, level in given.items()))


def graph_of(ratings, nodes=USERS + ITEMS):
    user, item, level = torch.tensor(ratings, dtype=torch.long).view(-1, 3).T
    return Graph(user, item, level - 1.0, level, nodes, LEVELS)


def nodes_of(around):
    degree = around.counts.sum(1)
    return Nodes(around.nodes < USERS, degree, around.totals / (degree + SHRINK))


def dense_layer(layer, h, ratings, nodes):
    level = torch.full((len(h), len(h)), -1)
    for user, item, value in ratings:
        level[user, item] = level[item, user] = value
    linked, wh = level >= 0, layer.w(h)
    if isinstance(layer.weighting, Attention):
        scores = (wh @ layer.weighting.a[0])[:, None] + wh @ layer.weighting.a[1]
        scores = scores + layer.weighting.level[level] if layer.levels else scores
        a = F.leaky_relu(scores, LEAK).masked_fill(~linked, -1e9).softmax(1) * linked
    else:
        a = linked / (nodes.degree[:, None] * nodes.degree).clamp(min=1).sqrt()
    if not layer.levels:
        return F.leaky_relu(a @ wh, LEAK)
    surprise = level - 1.0 - nodes.mean[:, None] - nodes.mean
    messages = wh + surprise[..., None] * layer.v(h) + layer.level.weight.T[level]
    trust = (nodes.degree / (nodes.degree + SHRINK))[:, None]
    return h + F.leaky_relu(layer.own(h) + trust * (a[..., None] * messages).sum(1), LEAK)


@pytest.fixture(autouse=True, scope="module")
def sparse_products():
    """These graphs are so small that they would all take the plain way."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sparse, "FEW_EDGES", 4)
        yield


@given(RATINGS, st.sampled_from([0, LEVELS]), st.booleans())
def test_a_layer_and_its_gradients_match_the_dense_twin(ratings, levels, attention):
    torch.manual_seed(0)
    layer = Layer(DIM, levels, Attention(DIM, levels) if attention else ByDegree())
    for parameter in layer.parameters():
        parameter.data.normal_(std=0.5)
    whole, h = graph_of(ratings).whole(1), torch.randn(USERS + ITEMS, DIM, requires_grad=True)
    outputs = layer(h, whole.hops[0], nodes_of(whole)), dense_layer(layer, h, ratings, nodes_of(whole))
    fast, slow = ((out, torch.autograd.grad(out.sin().sum(), [h, *layer.parameters()])) for out in outputs)
    torch.testing.assert_close(fast, slow, atol=1e-4, rtol=1e-4)


def test_a_layer_never_makes_an_edges_by_dim_tensor():
    ratings = [(user, 40 + item, (user + item) % LEVELS) for user in range(40) for item in range(40)]
    whole, sizes = graph_of(ratings, 80).whole(1), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            made = out if isinstance(out, tuple) else (out,)
            sizes.extend(t.numel() for t in made if isinstance(t, torch.Tensor) and t.layout == torch.strided)
            return out

    layer, h = Layer(16, LEVELS, Attention(16, LEVELS)), torch.randn(80, 16, requires_grad=True)
    with Watch():
        layer(h, whole.hops[0], nodes_of(whole)).sum().backward()
    assert max(sizes) == 2 * len(ratings)


@given(RATINGS, st.data())
def test_a_neighbourhood_answers_as_the_whole_graph_without_the_hidden_ratings(ratings, data):
    hidden = data.draw(st.lists(st.integers(0, len(ratings) - 1), unique=True, min_size=1))
    asked = torch.tensor(data.draw(st.lists(st.integers(0, USERS + ITEMS - 1), unique=True, min_size=1)))
    torch.manual_seed(0)
    layer, inputs = Layer(DIM, LEVELS, Attention(DIM, LEVELS)), torch.randn(USERS + ITEMS, DIM)

    def encoded(around):
        h = inputs[around.nodes] + around.counts @ inputs[:LEVELS]
        for hop in around.hops:
            h = layer(h, hop, nodes_of(around))
        return h

    graph, rest = graph_of(ratings), graph_of([r for n, r in enumerate(ratings) if n not in hidden])
    graph.around(asked, [1], torch.tensor([0]), key=3)  # an earlier step must leave no trace
    local = encoded(graph.around(asked, [0, 0], torch.tensor(hidden), key=0))
    torch.testing.assert_close(local, encoded(rest.whole(2))[asked], atol=1e-4, rtol=1e-4)


def test_sampling_is_capped_even_and_the_same_in_any_company():
    graph, aggregated = graph_of([(user, 23, 0) for user in range(23)], 24), Counter()

    def drawn(nodes, key):
        around = graph.around(torch.tensor(nodes), [5], torch.tensor([], dtype=torch.long), key)
        edges = around.hops[0].edges
        return around.nodes[edges.source[edges.target == nodes.index(23)]].tolist()

    for key in range(23):
        assert drawn([23], key) == drawn([4, 23, 7], key)
        assert len(set(drawn([23], key))) == 5
        aggregated.update(drawn([23], key))
    assert aggregated == dict.fromkeys(range(23), 5)


def test_timing_is_the_standardised_mean_spread_and_share_of_distinct_days():
    graph = graph_of([(0, 2, 0), (0, 3, 0), (1, 2, 0), (1, 3, 0)], 4)
    by_node = torch.tensor([[10.0, 10], [30, 14], [10, 30], [10, 14]])
    columns = [by_node.mean(1), (by_node.std(1, correction=0) + 1).sqrt(), torch.tensor([0.5, 1, 1, 1])]
    expected = torch.stack([(column - column.mean()) / column.std() for column in columns], 1)
    torch.testing.assert_close(graph.timing(torch.tensor([10, 10, 30, 14], dtype=torch.int32)), expected)
    assert not graph.timing(torch.zeros(4, dtype=torch.int32)).any()


def paths_by_hand(ratings, user, item, *, own_baskets):
    """A rating's level stands for both its day and its residual."""
    baskets = {}
    for who, what, day in ratings:
        for name in ((who, None), (who, day)):
            baskets.setdefault(name, set()).add(what)
    if not own_baskets:
        baskets = {name: held for name, held in baskets.items() if name[0] != user}
    degree, weight, weighted_residual = Counter(what for _, what, _ in ratings), 0.0, 0.0
    for other, residual in [(what, level) for who, what, level in ratings if who == user]:
        if own_baskets or other != item:
            shared = sum(1 / len(held) for held in baskets.values() if {item, other} <= held)
            alike = shared / (max(1, degree[item] - (not own_baskets)) * degree[other]) ** 0.5
            weight, weighted_residual = weight + alike, weighted_residual + alike * residual
    return [weight, weighted_residual]


def similar_of(ratings):
    user, item, level = torch.tensor(ratings).T
    start = F.pad(user.bincount(minlength=USERS).cumsum(0), (1, 0))
    return similar.ItemSimilarity(start, (item - USERS).int(), level.int(), level.float(), ITEMS)


@given(RATINGS)
def test_similar_items_match_paths_counted_by_hand(ratings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(similar, "CHUNK_PAIRS", 7)
        paths, every = similar_of(ratings), torch.cartesian_prod(torch.arange(USERS), torch.arange(ITEMS))
        served = [paths_by_hand(ratings, u, USERS + i, own_baskets=True) for u, i in every.tolist()]
        torch.testing.assert_close(paths.of_pairs(*every.T).T, torch.tensor(served))
        torch.testing.assert_close(paths.of_users(torch.arange(USERS)).flatten(1).T, torch.tensor(served))
        left_out = [paths_by_hand(ratings, u, i, own_baskets=False) for u, i, _ in ratings]
        torch.testing.assert_close(paths.of_training().T, torch.tensor(left_out))


def test_a_busy_user_counts_with_an_even_sample_of_their_ratings(monkeypatch):
    monkeypatch.setattr(similar, "MAX_USER_RATINGS", 2)
    others = [(1, USERS, 1), (1, USERS + 1, 2), (2, USERS + 2, 0), (2, USERS + 4, 1)]
    busy = [(0, USERS + item, item % LEVELS) for item in range(4)]
    capped, sampled = (similar_of(own + others).of_users(torch.arange(USERS)) for own in (busy, busy[::2]))
    torch.testing.assert_close(capped, sampled)
