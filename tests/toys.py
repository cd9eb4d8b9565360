"""Small models and data for tests."""

from dataclasses import replace

import numpy as np
import torch

from gpan.catalog import names
from gpan.catalog.models import configure, model_class
from gpan.core.dataset import ItemFeatures, Vocabulary
from gpan.core.task import BatchIndices
from gpan.recommender import Recommender
from gpan.tasks.sessions.data import examples_of, sessions_of
from gpan.tasks.sessions.log import SessionLog
from gpan.training.trainer import build_model, fit

MODELS = {name: model_class(name) for name in names.CLASSES}
SMALL = {
    "model.dim": 16,
    "train.epochs": 2,
    "train.batch_size": 64,
    "train.negatives": 20,
    "train.precision": "fp32",
}


def small(**overrides):
    """A quick GPAN config; model__layers=2 sets model.layers."""
    return configure("gpan", SMALL | {key.replace("__", "."): value for key, value in overrides.items()})


def walks(count, items=300, seed=0):
    """Sessions that mostly go on to the next number."""
    rng = np.random.default_rng(seed)
    steps = (rng.choice([0, 1, 1, 1, 2], rng.integers(2, 8)) for _ in range(count))
    return [[str(item) for item in (rng.integers(items) + np.cumsum(s)) % items] for s in steps]


def toy_log(count=250, items=300):
    return SessionLog.of("toy", sessions_of(walks(count, items)), sessions_of(walks(40, items, seed=1)))


def numbered(sessions, items):
    """Each session as one example, whose item numbers are its ids."""
    as_text = [[str(item) for item in session] for session in sessions]
    return examples_of(sessions_of(as_text, last_only=True), {"items": Vocabulary(map(str, range(items)))})


def new_model(config, data):
    return build_model(model_class(config.qualified_name), config, data.sizes)


def trained(config, source=None):
    """The model, its data and its history."""
    data = (source or toy_log()).split(config)
    model = new_model(config, data)
    *_, last = fit(model, data)
    return model, data, last.history


def recommender(config, source=None):
    model, data, _ = trained(config, source)
    return Recommender(model, data.vocabularies, {})


def all_scores(model, queries):
    """[queries, catalogue], for a catalogue that is all on the shortlist."""
    return torch.cat([piece.dense.clone() for piece in model.eval().scorer()(queries)])


def whole(sessions, items):
    """As `numbered`, but every click after a session's first is an example."""
    as_text = [[str(item) for item in session] for session in sessions]
    return examples_of(sessions_of(as_text), {"items": Vocabulary(map(str, range(items)))})


def loss_of(model, train, examples, share=slice(None)):
    """One step's loss on these examples."""
    indices = BatchIndices(examples, slice(*share.indices(len(examples))[:2]), np.random.default_rng(0))
    return model(model.task.collator(model, train)(indices))


def with_random_features(data, unseen=30):
    """A dataset with features that need no reader."""
    count = data.sizes["items"] + unseen
    values = torch.randn(count, 2, 8, generator=torch.Generator().manual_seed(0))
    values = torch.nn.functional.normalize(values, dim=2).flatten(1).half()
    features = ItemFeatures(values, (8, 8))
    items = data.vocabularies["items"].followed_by([f"new {number}" for number in range(unseen)])
    assert len(items) == count
    sizes = {**data.sizes, "feature_columns": 2}
    return replace(data, features=features, sizes=sizes, vocabularies={**data.vocabularies, "items": items})
