"""Small data and quick runs for the rating tests."""

import pandas as pd
import torch

from gpan.catalog.benchmarks import ratings_of
from gpan.catalog.models import configure, model_class
from gpan.core.distributed_context import SINGLE_PROCESS
from gpan.events.events import DAY
from gpan.tasks.demos import generated_ratings
from gpan.tasks.ratings.log import RatingLog
from gpan.training.trainer import build_model, fit

MODELS = ("gat", "gcn", "mf", "svd", "bias", "mean")


def table(ratings=1500, users=90, items=60):
    rows = generated_ratings(ratings, users, items)
    columns = {"user": "u" + rows.owner_texts()[rows.owners], "item": "i" + rows.item_ids[rows.items]}
    time = torch.randperm(ratings, generator=torch.Generator().manual_seed(0)).numpy() * (DAY // 200)
    return pd.DataFrame({**columns, "rating": rows.ratings, "time": time})


def log_of(frame, test=None, **options):
    return RatingLog.of("toy", *(ratings_of(own) for own in (frame, test) if own is not None), **options)


def settings(name, preset=None, **overrides):
    quick = {"train.epochs": 2, "train.batch_size": 200} | ({"model.dim": 8} if name in MODELS[:4] else {})
    return configure(
        name, quick | {key.replace("__", "."): value for key, value in overrides.items()}, preset
    )


def trained(config, log=None, group=SINGLE_PROCESS):
    data = (log or log_of(table())).split(config)
    model = build_model(model_class(config.name), config, data.sizes)
    *_, last = fit(model, data, group)
    return model.eval(), data, last.history


def triples(data, part):
    """A part in the user's ids, with None for an unknown one."""
    users, items = ([*data.vocabularies[side].ids, None] for side in ("users", "items"))
    rows = zip(part.user.tolist(), part.item.tolist(), part.rating.tolist(), strict=True)
    return [(users[user], items[item], rating) for user, item, rating in rows]
