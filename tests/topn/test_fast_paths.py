"""Each sparse or chunked computation against its dense, obvious twin."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import gpan.models.graph.batch as graphs
from gpan.core.dataset import CPU
from gpan.core.distributed_context import DistributedContext
from gpan.core.task import BatchIndices
from gpan.models.graph.batch import Bipartite
from gpan.models.graph.loss import DISLIKE_MARGIN, graph_loss
from gpan.tasks.topn.data import Interactions
from gpan.training.sampling import PopularitySampler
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


@given(SEEDS, st.booleans(), st.sampled_from([1, 2, 7]))
def test_with_every_item_drawn_an_event_competes_with_the_items_that_its_user_lacks(seed, repeats, size):
    torch.manual_seed(seed)
    log, sizes = events(seed, 20), {"users": USERS, "items": ITEMS, "repeats": repeats}
    asked = torch.arange(0, 20, 3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graphs, "GROUP_USERS", 2)
        workers = [
            graphs.GraphCollator(log, torch.ones(20, dtype=torch.bool), sizes, ITEMS, CPU)(
                BatchIndices(asked, slice(0), np.random.default_rng(seed), DistributedContext(rank, size))
            )
            for rank in range(size)
        ]
    shapes = (USERS, 3), (ITEMS, 3), (ITEMS,)
    inputs = users, items, bias = [torch.randn(*shape, requires_grad=True) for shape in shapes]
    logits, is_own = users @ items.T + bias, counts_of(log.histories(USERS), ITEMS) > 0
    others = logits.masked_fill(is_own & (not repeats), -torch.inf).logsumexp(1)
    margins = (logits[log.user, log.item] - others[log.user])[asked]
    plain = F.softplus(torch.where(log.liked[asked], -margins, margins + DISLIKE_MARGIN)).sum()
    ours = sum(graph_loss(users[batch.whole.users], items, bias, batch) for batch in workers)
    gradients = [torch.autograd.grad(loss.sqrt(), inputs) for loss in (ours, plain)]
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
    assert batch.graph().shown.equal((~hidden).float())


@pytest.mark.parametrize("name", ["gat", "gcn"])
def test_an_edge_that_is_not_shown_is_as_good_as_none(name):
    recommender, data = fitted(config_of(name), reviews())[:2]
    model, train = recommender.model, data.train
    is_shown, sizes = torch.arange(len(train)) % 3 > 0, (model.sizes["users"], model.sizes["items"])
    whole, part = (Bipartite.of(own.user, own.item, own.liked, *sizes) for own in (train, train[is_shown]))

    def vectors(graph):
        nodes = model.propagate(graph, model.users.weight, model.items.weight)
        users = model.aggregate(nodes, graph.to_users, graph.liked, graph.shown, torch.arange(sizes[0]))
        return nodes.items, users

    torch.testing.assert_close(vectors(replace(whole, shown=is_shown.float())), vectors(part))


@given(SEEDS, st.integers(1, ITEMS))
def test_a_drawn_item_first_stands_at_its_first_place_or_the_next(seed, draws):
    rng = np.random.default_rng(seed)
    sampler = PopularitySampler(rng.integers(9, size=ITEMS) ** 3, draws, 0.5)
    for row in sampler.rows(20, rng)[0]:
        assert set(row.searchsorted(row) - sampler.first_places()[row]) <= {0, 1}
