"""Each sparse or chunked computation against its dense, obvious twin."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gpan.models.graph.batch as graphs
from gpan.core.task import BatchIndices
from gpan.models.graph.batch import Bipartite
from gpan.models.graph.partition import log_partition
from gpan.tasks.topn.data import Interactions
from tests.topn.toys import config_of, fitted, groceries, reviews

USERS, ITEMS = 9, 12
SEEDS = st.integers(0, 1000)


def events(seed, count=40):
    rng = np.random.default_rng(seed)
    columns = (
        np.sort(rng.integers(USERS, size=count)),
        rng.integers(ITEMS, size=count),
        rng.random(count) < 0.8,
    )
    return Interactions(*map(torch.from_numpy, columns), torch.arange(count), False)


def counts_of(histories, items, weights=1.0):
    user, item, _ = histories.entries()
    return torch.zeros(len(histories), items).index_put_((user, item), torch.ones(len(item)) * weights, True)


@given(SEEDS)
def test_with_every_item_drawn_the_partition_is_that_of_the_items_that_a_user_lacks(seed):
    torch.manual_seed(seed)
    log, sizes = events(seed, 20), {"users": USERS, "items": ITEMS, "repeats": 0}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graphs, "GROUP_USERS", 2)
        collate = graphs.GraphCollator(log, torch.ones(20, dtype=torch.bool), sizes, ITEMS)
        batch = collate(BatchIndices(torch.arange(0, 20, 3), slice(1, 7), np.random.default_rng(seed)))
    shapes = (len(batch.users), 3), (ITEMS, 3), (ITEMS,)
    inputs = users, items, bias = [torch.randn(*shape, requires_grad=True) for shape in shapes]
    has = counts_of(log.histories(USERS), ITEMS)[batch.users] > 0
    ours, plain = (
        log_partition(*inputs, batch.negatives),
        (users @ items.T + bias).masked_fill(has, -torch.inf).logsumexp(1),
    )
    gradients = [torch.autograd.grad(found.sin().sum(), inputs) for found in (ours, plain)]
    torch.testing.assert_close((ours, gradients[0]), (plain, gradients[1]), atol=1e-4, rtol=1e-4)


@given(SEEDS)
def test_the_graphs_products_and_their_gradients(seed):
    torch.manual_seed(seed)
    log = events(seed)
    graph = Bipartite.of_histories(log.histories(USERS), ITEMS)
    inputs = weights, users, items = [
        torch.randn(*s, requires_grad=True) for s in ((40,), (USERS, 3), (ITEMS, 3))
    ]
    matrix = torch.zeros(USERS, ITEMS).index_put((log.user, log.item), weights, accumulate=True)
    ours = (
        graph.to_users.product(weights, items),
        graph.to_items.product(weights[graph.by_item], users),
        graph.to_users.dots(users, items),
    )
    plain = matrix @ items, matrix.T @ users, (users[log.user] * items[log.item]).sum(1)
    gradients = [torch.autograd.grad(sum(t.sin().sum() for t in found), inputs) for found in (ours, plain)]
    torch.testing.assert_close((ours, gradients[0]), (plain, gradients[1]), atol=1e-4, rtol=1e-4)


def test_ease_is_a_ridge_regression_of_each_item_on_the_others():
    model = fitted(config_of("ease", model__user_damping=0, model__damping=0), groceries(600, 40, 30))[
        0
    ].model
    has, l2 = counts_of(model.histories, model.sizes["items"]).clamp(max=1), model.hparams.l2
    others = has[:, 1:]
    weights = torch.linalg.solve(others.T @ others + l2 * torch.eye(others.shape[1]), others.T @ has[:, 0])
    torch.testing.assert_close(model.history_scorer()(model.histories)[:, 0], others @ weights)


def test_lightgcn_is_the_sum_of_the_normalised_graphs_powers():
    model = fitted(config_of("gcn", model__own=1), groceries(600, 40, 30))[0].model
    graph, users = counts_of(model.histories, model.sizes["items"]), model.sizes["users"]
    graph = graph / torch.outer(graph.sum(1), graph.sum(0)).sqrt()
    layers = [(model.users.weight, model.items.weight)]
    for _ in range(model.config.model.layers):
        layers.append((graph @ layers[-1][1], graph.T @ layers[-1][0]))
    users, items = (torch.nn.functional.normalize(sum(side)) for side in zip(*layers, strict=True))
    network = model.embeddings()
    torch.testing.assert_close(
        (network.encode(model.histories)[0] / model.scale, network.items), (users, items)
    )


@pytest.fixture(scope="module")
def rated():
    return fitted(config_of("gat"), reviews())


def test_a_step_sees_neither_its_own_events_nor_the_rankers(rated):
    model, train = rated[0].model, rated[1].train
    examples = model.train_indices(train)[:300]
    batch = model.collator(train)(BatchIndices(examples, slice(0, 300), np.random.default_rng(0)))
    hidden = model.is_held_out(train)
    assert hidden.any() and not hidden[model.train_indices(train)].any()
    hidden[examples] = True
    edges = batch.graph.to_users
    assert edges.target.equal(train.user[~hidden]) and edges.source.equal(train.item[~hidden])
