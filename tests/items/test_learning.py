"""Every way of training learns from an item table what no event tells: which new item suits whom."""

import numpy as np
import pandas as pd
import pytest

import gpan
from gpan.distributed import cluster
from tests.items.shop import ITEMS, SETTINGS, START, TOPICS, log_for, table, topic

NEVER_SOLD = [f"i{number}" for number in range(ITEMS, ITEMS + 2 * len(TOPICS))]
TABLE = table(0, ITEMS + len(NEVER_SOLD))
ONE_EPOCH = SETTINGS["gpan"] | {"train.epochs": 1}


def arrivals(name):
    """A log in which items arrive steadily, and visitors prefer the five latest of their own topic."""
    rng, rows, visits = np.random.default_rng(0), [], 900 if name == "gpan" else 700
    for visit in range(visits):
        who = visit if name == "gpan" else rng.integers(400)
        arrived = 48 + (ITEMS - 48) * visit // visits
        on_sale = np.arange(who % len(TOPICS), arrived, len(TOPICS))
        appeal = np.where(on_sale >= arrived - 5 * len(TOPICS), 8.0, 1.0)
        clicked = rng.choice(on_sale, 4, replace=False, p=appeal / appeal.sum())
        rows += [(f"u{who}", f"i{item}", START + 600 * visit + 20 * n) for n, item in enumerate(clicked)]
    events = pd.DataFrame(rows, columns=["session" if name == "gpan" else "user", "item", "time"])
    if name == "gat":
        events["rating"] = np.random.default_rng(0).choice([2, 4, 5, 5], len(events))
    return events


def unseen_in_top_20(metrics):
    """The share found of the test's targets that training lacks. A random list would find 0.08."""
    return metrics.get("test/unseen_hit_at_20", metrics.get("test/unseen_recall_at_20"))


def share_on_topic(model, queries, **keywords):
    """The share of recommended items that have their query's topic. By chance it is an eighth."""
    rows = model.recommend(queries, **keywords)
    assert len(rows) == keywords["k"] * len(queries)
    assert not rows["fallback"].any()
    return (rows["item"].map(topic) == [topic(queries[query][0]) for query in rows["query"]]).mean()


def never_sold_on_topic(result):
    """No count and no prior for new items tells these apart: only their features do."""
    queries = [[f"i{number}", f"i{number + len(TOPICS)}"] for number in range(40)]
    return share_on_topic(gpan.load(result.model), queries, k=2, allow=NEVER_SOLD)


@pytest.mark.parametrize("name", SETTINGS)
def test_items_that_arrive_late_are_recommended_and_stand_in_a_query(name):
    result = gpan.train(name, log_for(name), items=table(), overrides=SETTINGS[name], cpus=1)
    assert unseen_in_top_20(result.metrics) > 0.25
    groups = [result.metrics.get(f"test/{group}_targets", 0) for group in ("unseen", "rare", "known")]
    assert sum(groups) == pytest.approx(1)
    model = gpan.load(result.model).with_items(TABLE[ITEMS:])
    assert share_on_topic(model, [[item] for item in NEVER_SOLD], k=5, exclude_seen=True) > 0.95
    assert model.recommend([["i0"]], k=999, exclude_seen=False)["item"].nunique() == len(TABLE)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_shipped_model_tells_new_items_apart(name):
    result = gpan.train(name, arrivals(name), items=TABLE, overrides=SETTINGS[name], cpus=1)
    assert unseen_in_top_20(result.metrics) > 0.4
    assert never_sold_on_topic(result) > 0.95


def test_a_shuffled_table_passes_neither_measure():
    shuffled = TABLE.assign(item=TABLE["item"].sample(frac=1, random_state=0).array)
    result = gpan.train("gpan", arrivals("gpan"), items=shuffled, overrides=ONE_EPOCH, cpus=1)
    assert unseen_in_top_20(result.metrics) < 0.4
    assert never_sold_on_topic(result) < 0.4


def test_a_search_a_study_and_workers_learn_from_the_table():
    options = {"data": arrivals("gpan"), "items": TABLE, "overrides": ONE_EPOCH, "gpus": 0}
    with cluster.connect():
        tuned = gpan.tune("gpan", trials=2, parallel=1, **options)
        (row,) = gpan.study("baselines", only=["gpan"], **options).rows
        on_workers = gpan.train("gpan", workers=2, cpus=0.5, **options)
    assert unseen_in_top_20(row) > 0.4
    for result in (tuned, on_workers):
        assert unseen_in_top_20(result.metrics) > 0.4
        assert never_sold_on_topic(result) > 0.95
