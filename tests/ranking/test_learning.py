"""What the ranker learns from a log, and that a poor log does not break it."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from gpan.ranking.counts import EVENTS
from gpan.recommender import Recommender
from gpan.tasks.sessions.data import sessions_of
from gpan.tasks.sessions.log import SessionLog
from tests.items.shop import START, fitted, log, source_of
from tests.topn.toys import groceries
from tests.toys import new_model, small, trained

ONE_EPOCH = {"train.epochs": 1}


def second_looks(column):
    """Each session ends on one of its first three items: the one in the cart, or seen the longest."""
    rng, rows = np.random.default_rng(0), []
    for session in range(500):
        items, chosen, time = rng.choice(150, 4, replace=False), rng.integers(3), START + 1000 * session
        for place, item in enumerate([*items, items[chosen]]):
            rows.append((session, item, time, "cart" if place == chosen and column == "type" else "view"))
            time += 200 if place == chosen and column == "time" else rng.integers(10, 30)
    return pd.DataFrame(rows, columns=["session", "item", "time", "type"])


def regulars():
    """Each session ends on its visitor's favourite."""
    rng, rows = np.random.default_rng(0), []
    for session in range(900):
        visitor, time = rng.integers(100), START + 1000 * session
        rows += [(session, visitor, 100 + rng.integers(50), time), (session, visitor, visitor, time + 20)]
    return pd.DataFrame(rows, columns=["session", "user", "item", "time"])


@pytest.mark.parametrize(("column", "targets"), [("time", "repeated"), ("type", "repeated"), ("user", "new")])
def test_times_types_and_earlier_sessions_each_raise_accuracy_where_they_matter(column, targets):
    events = regulars() if column == "user" else second_looks(column)
    runs = (fitted("gpan", None, own, **ONE_EPOCH) for own in (events, events.drop(columns=column)))
    with_it, without = (own.model.evaluate(data.test).metrics[f"{targets}_mrr_at_20"] for own, data in runs)
    assert with_it > without + 0.25


def test_no_count_or_edge_that_scores_a_users_held_out_events_holds_them():
    recommender, data = fitted("topn/gat", None, groceries(1500, 60, 80))
    model, train = recommender.model, data.train
    is_out = model.is_held_out(train)
    other = train[torch.arange(len(train))]
    other.item[is_out] = (train.item[is_out] + 1) % model.sizes["items"]
    one, two = (model.held_out(own) for own in (train, other))
    assert is_out.any() and not one.questions.targets.item.equal(two.questions.targets.item)
    known = [
        {
            "counts": own.past.counts(model.sizes["items"], len(train)).tensors(),
            "queries": own.questions.queries.entries(),
            "network": (own.embeddings.items, own.embeddings.bias),
            "popularity": own.popularity,
        }
        for own in (one, two)
    ]
    torch.testing.assert_close(*known, rtol=0, atol=0)
    assert model.counts.value.totals[EVENTS] == len(train)


TINY = {
    "one example": [["a", "b"]],
    "no held-out example": [list("abcdefghijkl")],
    "one item": [["a", "a", "a"]] * 40,
    "all ties": [[one, other] for one in "abcd" for other in "abcd" if one != other] * 5,
    "no item twice": [[f"{n}", f"{n}+"] for n in range(40)],
}


def assert_answers(recommender, queries):
    items = recommender.vocabularies["items"].ids
    rows = recommender.recommend(queries, 99, exclude_seen=False, allow=items, explain=True)
    assert np.isfinite(rows["score"]).all()
    assert rows.groupby("query")["item"].agg(sorted).tolist() == [sorted(items)] * len(queries)


@pytest.mark.filterwarnings("ignore::gpan.core.errors.UnknownIdWarning", "error::RuntimeWarning")
@pytest.mark.parametrize("name", TINY)
def test_a_tiny_log_of_sessions_gives_full_lists(name):
    log = SessionLog.of(name, sessions_of(TINY[name]), sessions_of([]))
    model, data, _ = trained(small(data__validation=0, train__epochs=1), log)
    assert_answers(Recommender(model, data.vocabularies, {}), [TINY[name][0], [], ["nowhere"]])


@pytest.mark.filterwarnings("ignore::gpan.core.errors.UnknownIdWarning", "error::RuntimeWarning")
@pytest.mark.parametrize("has_table", [False, True])
@pytest.mark.parametrize("name", list(TINY)[1:])
def test_a_tiny_log_of_users_gives_full_lists(name, has_table):
    rows = [(f"u{user}", item) for user, items in enumerate(TINY[name]) for item in items]
    events = pd.DataFrame(rows, columns=["user", "item"]).assign(time=START + 4000 * np.arange(len(rows)))
    items = pd.DataFrame({"item": [*events["item"].unique(), "new"], "category": "toys"})
    settings = {"data.validation": 0}
    recommender = fitted("topn/gat", items if has_table else None, events, **settings)[0]
    assert_answers(recommender, ["u0", TINY[name][0], "nobody"])


def test_an_item_that_training_lacks_does_not_head_the_lists_of_users_who_bought_it_once():
    events, rng = groceries(), np.random.default_rng(0)
    in_validation = events["time"].quantile(0.85).round()
    once = pd.DataFrame({"user": np.arange(110), "item": 999, "time": int(in_validation) + np.arange(110)})
    events = pd.concat([events, once]).sort_values("time")
    items = pd.DataFrame({"item": [*range(300), 999], "category": rng.choice(list("abcdefgh"), 301)})
    runs = [fitted("topn/gat", own, events) for own in (items, None)]
    with_table, without = (own.model.evaluate(data.test).metrics["ndcg_at_10"] for own, data in runs)
    assert "999" not in runs[1][0].vocabularies["items"].ids
    assert with_table > without - 0.01
    histories = [[*own, 999] for _, own in events[events["item"] != 999].groupby("user")["item"]]
    assert (runs[0][0].recommend(histories, k=1)["item"] == "999").mean() < 0.02


@pytest.mark.parametrize("name", ["topn/gpan", "topn/sasrec"])
@pytest.mark.parametrize("split", ["time", "random"])
def test_no_example_of_a_sequence_network_reads_a_held_out_event(name, split):
    config, source = source_of(name, None, log(700, "user", people=100), **{"data.split": split})
    data = source.split(config)
    model, train = new_model(config, data), data.train
    is_out = model.is_held_out(train)
    other = train[torch.arange(len(train))]
    other.item[is_out] = marked = model.sizes["items"]
    model.network.sizes["items"] += 1
    model.network.has_fixed_steps = False
    examples = model.collator(other).train
    read = examples.prefixes[model.train_indices(train)].entries()[1]
    assert is_out.any() and len(read) and marked not in read


def test_a_sequence_networks_ranker_weighs_each_users_next_step_most():
    config, source = source_of("topn/sasrec", None, log(100, "user", people=20))
    data = source.split(config)
    targets = replace(
        data.train[torch.arange(5)],
        user=torch.tensor([0, 0, 0, 0, 3]),
        moment=torch.tensor([7, 7, -1, -1, 9]),
    )
    shares = new_model(config, data).target_shares(targets)
    assert shares.tolist() == pytest.approx([0.5**0.5, 0.5**0.5, 1 / 2, 1 / 3, 1])
