"""`data.event_weights`, on generated logs."""

import numpy as np
import pandas as pd
import pytest
import torch

from gpan.catalog.data import load
from gpan.catalog.models import configure
from gpan.core.distributed_context import SINGLE_PROCESS
from gpan.core.errors import InputError
from gpan.events.cleaning.config import parse_event_weights
from gpan.recommender import Recommender
from gpan.tasks.list_metrics import HeldOutEvents, evaluate_lists
from gpan.tasks.sessions.evaluation import rank_targets
from gpan.training.trainer import fit
from tests.items.shop import SETTINGS, START
from tests.toys import loss_of, new_model


def log(owner):
    """After item n, seven in ten view `view n`, and the others buy `buy n`."""
    rng, rows = np.random.default_rng(0), []
    for visit in range(900):
        first, kind = rng.integers(6), "buy" if rng.random() < 0.3 else "view"
        rows += [(visit, f"item {first}", "view", 0), (visit, f"{kind} {first}", kind.title(), 30)]
    rows = pd.DataFrame(rows, columns=[owner, "item", "event_type", "time"])
    return rows.assign(time=START + 100 * rows[owner] + rows["time"])


def prepared(name, weights, **overrides):
    settings = {"data.split": "random", "train.epochs": 3} if "topn" in name else {}
    config = configure(name, SETTINGS[name] | settings | {"data.event_weights": weights} | overrides)
    data = load(log("user" if "topn" in name else "session"), config).split(config)
    return new_model(config, data), data


@pytest.mark.parametrize("name", ["gpan", "topn/gat", "topn/gpan"])
def test_weighted_purchases_outrank_more_frequent_views(name):
    for weights, expected in (("", "view"), ("buy=8", "buy")):
        model, data = prepared(name, weights)
        list(fit(model, data))
        rows = Recommender(model, data.vocabularies, {}).recommend([[f"item {n}"] for n in range(6)], k=1)
        assert (rows["item"] == [f"{expected} {n}" for n in range(6)]).sum() >= 5


def test_an_example_of_weight_three_has_the_loss_and_the_gradient_of_three():
    plain = {"model.dropout": 0, "train.negatives": 0}
    (model, data), (twin, same) = prepared("gpan", "buy=3", **plain), prepared("gpan", "", **plain)
    examples = torch.arange(20)
    repeated = examples.repeat_interleave(data.train.weights(examples).long())
    losses = loss_of(model, data.train, examples), loss_of(twin, same.train, repeated)
    torch.autograd.backward(losses)
    assert len(repeated) > len(examples)
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(model.items.weight.grad, twin.items.weight.grad, atol=1e-4, rtol=1e-4)


def test_session_metrics_are_weighted_means():
    model, data = prepared("gpan", "buy=3")
    model.fit_statistics(data.train)
    reciprocal = 1 / rank_targets(model.eval(), data.test, SINGLE_PROCESS).ranks.numpy()
    weights = [
        3 if item.startswith("buy") else 1 for item in data.vocabularies["items"].ids[data.test.targets]
    ]
    evaluation, expected = model.evaluate(data.test), pytest.approx(np.average(reciprocal, weights=weights))
    assert (evaluation.metrics["mrr_at_20"], evaluation.per_example["mrr_at_20"].metric) == (
        expected,
        expected,
    )


def test_list_metrics_take_weights_as_graded_gains():
    model, _ = prepared("topn/gat", "")
    item, weight = np.array([0, 1, 1, 15]), np.array([1, 1, 4, 2], np.float32)
    events = HeldOutEvents(0 * item, item, item >= 0, 0 * item, weight)
    metrics = evaluate_lists(events, lambda _: np.arange(20)[None], model).metrics
    assert metrics["recall_at_10"] == pytest.approx(5 / 7)
    assert metrics["ndcg_at_10"] == pytest.approx((1 + 4 / np.log2(3)) / (4 + 2 / np.log2(3) + 1 / 2))


@pytest.mark.parametrize("text", ["Buy=5, cart=2", "buy:5,cart:2", str({"buy": 5, "cart": 2.0})])
def test_the_setting_is_text_or_a_dict(text):
    assert parse_event_weights(text) == {"buy": 5, "cart": 2}


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        *((text, "names each type once") for text in ("buy", "buy=0", "buy=nan", "buy=2,buy=3")),
        ("buys=2", "'buy'"),
    ],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(InputError, match=message):
        prepared("gpan", weights)


def test_weights_need_a_column_of_types():
    with pytest.raises(InputError, match="needs a column of types"):
        load(log("session").drop(columns="event_type"), configure("gpan", {"data.event_weights": "buy=2"}))


def test_a_purchase_in_the_test_part_gives_no_weight_to_an_earlier_view():
    views = pd.DataFrame({"user": np.arange(400) % 20, "item": np.arange(400) // 20, "event_type": "view"})
    events = pd.concat([views, views[:30].assign(event_type="buy")], ignore_index=True)
    config = configure(
        "topn/pop", {"data.event_weights": "buy=5", "data.split": "time", "data.repeats": "drop"}
    )
    data = load(events.assign(time=1_700_000_000 + 600 * events.index), config).split(config)
    assert (data.train.weight.max(), (data.test.weight == 5).sum()) == (1, 30)


def test_weights_do_not_change_how_often_an_item_counts_as_seen():
    counts = []
    for weights in ("", "buy=20"):
        model, data = prepared("gpan", weights)
        model.fit_statistics(data.train)
        counts.append(model.item_counts())
    torch.testing.assert_close(*counts)
