"""A generated shop whose visitors keep to one topic, and whose titles tell the topic."""

from functools import cache

import numpy as np
import pandas as pd

from gpan.catalog.models import configure
from gpan.recommender import Recommender
from gpan.training.trainer import fit
from gpan.workflows.request import Request
from tests.toys import SMALL, new_model

TOPICS = ("lego", "doll", "train", "puzzle", "kite", "drum", "paint", "robot")
ITEMS, LATE = 240, 200
"""The items from LATE on arrive one by one, through the last third of the log."""
START = 1_700_000_000
SETTINGS = {
    "gpan": SMALL,
    "topn/gat": {"model.dim": 16, "train.epochs": 1, "train.precision": "fp32", "data.split": "time"},
    "topn/gpan": {"model.dim": 16, "train.epochs": 2, "train.precision": "fp32", "data.split": "time"},
    "gat": {"train.epochs": 1, "data.split": "time"},
}


def topic(item):
    return TOPICS[int(item[1:]) % len(TOPICS)]


def table(first=0, last=ITEMS, seed=0):
    rng, ids = np.random.default_rng(seed), [f"i{number}" for number in range(first, last)]
    adjectives = rng.choice(["red", "big", "wooden", "shiny", "small", "classic"], len(ids))
    return pd.DataFrame(
        {
            "item": ids,
            "title": [f"{word} {topic(item)} set {item}" for word, item in zip(adjectives, ids, strict=True)],
            "category": [
                f"Toys > {('Indoor', 'Outdoor')[n % 2]} > {topic(i)}s" for n, i in enumerate(ids, first)
            ],
            "price": rng.integers(100, 6000, len(ids)) / 100,
        }
    )


def log(visits=900, owner="session", people=None):
    """Each visit has four clicks. A person, if there are any, has one topic for good."""
    rng, rows = np.random.default_rng(0), []
    for visit in range(visits):
        who = rng.integers(people) if people else visit
        on_sale = np.arange(
            who % len(TOPICS), LATE + max(0, 3 * visit / visits - 2) * (ITEMS - LATE), len(TOPICS)
        )
        appeal = np.where(on_sale >= LATE, 8.0, 1.0)
        clicked = rng.choice(on_sale.astype(int), 4, replace=False, p=appeal / appeal.sum())
        rows += [(f"u{who}", f"i{item}", START + 600 * visit + 20 * n) for n, item in enumerate(clicked)]
    return pd.DataFrame(rows, columns=[owner, "item", "time"])


def log_for(name):
    if name == "gpan":
        return log()
    events = log(700, "user", people=400)
    return (
        events.assign(rating=np.random.default_rng(0).choice([2, 4, 5, 5], len(events)))
        if name == "gat"
        else events
    )


def source_of(name, items, events=None, **overrides):
    config = configure(name, SETTINGS.get(name, {}) | overrides)
    events = log_for(name if name in SETTINGS else "gpan") if events is None else events
    return config, Request(name, events, items=items).source(config)


def fitted(name, items, events=None, **overrides):
    """A model that knows nothing of its validation and test parts, and its data."""
    config, source = source_of(name, items, events, **overrides)
    data = source.split(config)
    list(fit(model := new_model(config, data), data))
    items = source.items and source.items.for_items(data.vocabularies["items"])
    return Recommender(model, data.vocabularies, {}, items=items), data


@cache
def with_table(name):
    """Shared by many tests, so none may change it."""
    return fitted(name, table())
