"""Small logs of users' events, and models fitted on them."""

import numpy as np
import pandas as pd

from gpan.catalog.data import load
from gpan.catalog.models import configure
from gpan.recommender import Recommender
from gpan.tasks.demos import generated_purchases
from tests.toys import trained

QUICK = {"model.dim": 16, "train.epochs": 2, "train.passes": 3, "train.min_steps": 12}


def config_of(name, **overrides):
    """A quick config; data__split="user" sets data.split."""
    quick = {key: value for key, value in QUICK.items() if key in configure(name, {"task": "topn"}).flat()}
    given = {key.replace("__", "."): value for key, value in overrides.items()}
    return configure(name, {"task": "topn"} | (quick if "model.dim" in quick else {}) | given)


def purchases(events=3000, users=250, items=200, seed=0):
    """Each user buys through one topic of 25 items, and no item twice. Times are seconds."""
    rows = generated_purchases(events, users, items, seed)
    columns = {
        "user": rows.owner_texts()[rows.owners],
        "item": rows.item_ids[rows.items],
        "time": rows.times // 10**9 + 7,
    }
    return pd.DataFrame(columns).drop_duplicates(["user", "item"]).reset_index(drop=True)


def groceries(events=4000, users=150, items=300, seed=0):
    """Each user mostly buys five staples of their own again."""
    rng = np.random.default_rng(seed)
    user, staples = rng.integers(users, size=events), rng.integers(items, size=(users, 5))
    item = np.where(
        rng.random(events) < 0.7,
        staples[user, rng.integers(5, size=events)],
        rng.integers(items, size=events),
    )
    return pd.DataFrame({"user": user, "item": item, "time": 1_700_000_001 + 601 * np.arange(events)})


def reviews(seed=0):
    """`purchases` with stars. Everyone dislikes the items whose number is a multiple of five."""
    table = purchases(seed=seed)
    return table.assign(rating=np.where(is_bad(table["item"]), 1, 5))


def is_bad(items):
    return items.str[1:].astype(int) % 5 == 0


def fitted(config, table):
    """The recommender and its data."""
    model, data, _ = trained(config, load(table, config))
    return Recommender(model, data.vocabularies, {}), data
