"""The causal transformer: its one pass over a window against a pass for each prefix."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpan.catalog.data import load
from gpan.catalog.models import configure, model_class
from gpan.core.errors import InputError
from gpan.core.task import BatchIndices
from gpan.models.sequence.sasrec import default_passes
from gpan.tasks.sessions.data import held_out_examples
from gpan.tasks.sessions.windows import CONTEXT, cut_windows
from gpan.training.trainer import build_model, fit, shuffled
from tests.topn.toys import config_of, groceries, purchases, reviews
from tests.toys import loss_of, new_model, toy_log, whole

ITEMS = 90
RNG = np.random.default_rng(0)
SESSIONS = [RNG.integers(ITEMS, size=length).tolist() for length in (2, 9, 3, 70, 2, 17, 5, 41, 4)]
TRAIN = whole(SESSIONS, ITEMS)
PLAIN = {"model.dim": 8, "model.dropout": 0, "train.negatives": 0, "train.precision": "fp32"}


def network(overrides=None, **sizes):
    """With random weights throughout, since some start at 0."""
    config = configure("sasrec", PLAIN | (overrides or {}))
    model = build_model(model_class("sasrec"), config, {"items": ITEMS, "clicks": 153, **sizes})
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.4, generator=generator)
    return model


def slow_vector(model, items):
    """One prefix, one click and one head at a time."""
    states = model.items.all()[items] * 8**0.5
    for block in model.blocks:
        query, key, value = block.project(torch.layer_norm(states, (8,))).view(-1, 3, 2, 4).unbind(1)
        attended = torch.zeros_like(query)
        for at in range(len(items)):
            log_distance = torch.arange(at, -1, -1).log1p()
            for head in range(2):
                bias = block.distance_bias[head, (5 * log_distance).long()] - log_distance
                weights = (key[: at + 1, head] @ query[at, head] / 2 + bias).softmax(0)
                attended[at, head] = weights @ value[: at + 1, head]
        states = states + block.merge(attended.flatten(1))
        states = states + block.feed_forward(torch.layer_norm(states, (8,)))
    return model.scaled(model.norm(states[-1:]))[0]


@torch.no_grad()
def test_a_packed_query_is_encoded_as_it_is_alone():
    model = network().eval()
    sessions = TRAIN.whole()
    expected = torch.stack([slow_vector(model, session[-16:]) for session in SESSIONS])
    torch.testing.assert_close(model.embeddings().encode(sessions)[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("repeats", [0, 1])
@pytest.mark.parametrize("negatives", [0, ITEMS])
def test_one_pass_gives_the_loss_of_each_prefix_alone(repeats, negatives):
    train = whole([RNG.permutation(ITEMS)[: len(session)] for session in SESSIONS], ITEMS)
    train = replace(train, weight=torch.linspace(0.5, 2, len(train)))
    model = network({"model.window": 70, "train.negatives": negatives}, repeats=repeats)
    logits = model.embeddings().encode(train.prefixes)[0] @ model.items.all().T
    if not repeats:
        logits[train.prefixes.entries()[:2]] = -torch.inf
    losses = torch.nn.functional.cross_entropy(logits, train.targets.long(), reduction="none")
    torch.testing.assert_close(loss_of(model, train, torch.arange(len(train))), losses @ train.weight)


@settings(max_examples=40, deadline=None)
@given(st.lists(st.integers(0, len(TRAIN) - 1), min_size=1), st.booleans(), st.integers(1, 40))
def test_each_example_ends_in_a_window_of_its_own_session(examples, ascending, size):
    prefixes = TRAIN.prefixes[torch.tensor(sorted(examples) if ascending else examples)]
    windows, number = cut_windows(prefixes, size)
    own = windows[torch.from_numpy(number)]
    assert ((prefixes.start <= own.start) & (own.start < prefixes.end) & (prefixes.end <= own.end)).all()
    has_context = prefixes.end - own.start >= prefixes.lengths.clamp(max=CONTEXT)
    assert (own.lengths <= size).all() and (has_context | (own.lengths == size)).all()


def test_the_workers_shares_add_up_to_the_batch():
    model = network({"train.negatives": 20}, repeats=0)
    train = whole([RNG.permutation(ITEMS)[: len(session)] for session in SESSIONS], ITEMS)
    examples = shuffled(torch.arange(len(train)), 16, np.random.default_rng(1))[:100]
    losses, taken = [], []
    for share in (slice(None), slice(0, 33), slice(33, 34), slice(34, 100)):
        losses.append(loss_of(model, train, examples, share))
        taken.append(model.items.taken[0].tolist())
    torch.testing.assert_close(losses[0], sum(losses[1:]))
    assert taken[0] == taken[1] == taken[2] == taken[3]


def test_short_sessions_share_rows():
    train = whole([[1, 2, 3]] * 200 + [list(range(17))], ITEMS)
    examples = shuffled(torch.arange(len(train)), 16, np.random.default_rng(0))
    (model := network()).has_fixed_steps = False
    batch = model.collator(train)(BatchIndices(examples, slice(0, len(train)), np.random.default_rng(0)))
    assert len(train) <= len(batch.clicks) <= batch.prefixes.click.numel() < 1.1 * len(train)


def test_runs_stay_together_and_are_cut_anew():
    indices, rng = torch.randperm(400)[:300], np.random.default_rng(0)
    starts = set()
    for _ in range(5):
        order = shuffled(indices, 20, rng)
        assert order.sort().values.equal(indices.sort().values)
        breaks = order[1:][(order.diff() < 0) | (order.diff() >= 20)]
        assert 5 < len(breaks) <= 21
        starts |= set(breaks.tolist())
    assert len(starts) > 40


def test_held_out_sessions_get_no_gradient():
    config = configure("sasrec", PLAIN | {"train.epochs": 1, "train.passes": 2})
    data = replace(toy_log().split(config), val=None)
    train, hidden = data.train, held_out_examples(data.train)
    values = train.prefixes.values.clone()
    values[train.prefixes.end[hidden].long()] = values[train.prefixes.start[hidden].long()] = 0
    blanked = replace(train, prefixes=replace(train.prefixes, values=values), targets=train.targets * ~hidden)
    models = [new_model(config, data) for _ in range(2)]
    for model, split in zip(models, (train, blanked), strict=True):
        *_, last = fit(model, replace(data, train=split))
    assert hidden.any() and last.history.best.examples == 2 * (~hidden).sum()
    torch.testing.assert_close(*(dict(model.named_parameters()) for model in models), atol=0, rtol=0)


def test_a_users_held_out_events_and_dislikes_get_no_gradient():
    config = config_of("sasrec", model__dropout=0, train__negatives=0)
    data = load(reviews(), config).split(config)
    model, train = new_model(config, data), data.train
    examples, hidden = model.train_indices(train), model.is_held_out(train)
    assert hidden.any() and not (hidden | ~train.liked)[examples].any()
    blanked = replace(train, item=train.item * ~hidden)
    assert loss_of(model, train, examples).equal(loss_of(model, blanked, examples))


@pytest.mark.parametrize(("table", "excludes"), [(purchases, True), (groceries, False)])
def test_seen_items_are_no_rivals_unless_users_return_to_them(table, excludes):
    config = config_of("sasrec")
    data = load(table(), config).split(config)
    indices = BatchIndices(torch.arange(1, 5), slice(0, 4), np.random.default_rng(0))
    assert (new_model(config, data).collator(data.train)(indices).layout.excluded is not None) == excludes


def test_the_defaults_follow_the_log():
    def of(events, users, items, overrides=None):
        sizes = {"events": events, "users": users, "items": items, "repeats": 0}
        model = build_model(model_class("topn/sasrec"), configure("topn/sasrec", overrides), sizes)
        return model.network.window, model.passes

    assert of(800_000, 6000, 3400) == (64, 8)
    assert of(160_000, 22_000, 12_000) == (16, 2)
    assert of(160_000, 22_000, 12_000, {"model.window": 50, "train.passes": 3}) == (50, 3)
    assert default_passes(50_000_000, 20_000) == default_passes(10, 10) == 1


@pytest.mark.parametrize("name", ["sasrec", "topn/sasrec"])
def test_the_heads_must_divide_the_width(name):
    with pytest.raises(InputError, match="must divide"):
        configure(name, {"model.heads": 3})
