"""Takes one user out of a saved model: their id, their history, and their row of every table.

It goes by two conventions, and so needs no code in any model. A buffer `X_start` of [users + 1] says where
each user's events lie in the other buffers named `X_*`, among them `X_items`. Any other tensor whose length
follows the number of users has the users first.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gpan.core.dataset import UNKNOWN, Vocabulary
from gpan.core.model import Model
from gpan.recommender.recommender import Recommender
from gpan.recommender.record import TrainingRecord
from gpan.training.trainer import build_model

START = "_start"
EVENT_COUNTS = ("events", "ratings")
"""The keys of a model's `sizes` that count the events of all histories."""


def without_user(saved: Recommender, user: str) -> Recommender:
    """A copy to which `user` is unknown. What all users taught the items' weights and counts stays."""
    users = saved.vocabularies["users"]
    number = int(users.encode([user])[0])
    if number == UNKNOWN:
        return saved
    vocabularies = {**saved.vocabularies, "users": Vocabulary(users.ids[users.ids != user])}
    record = saved.record and _record_without(saved.record, saved, number)
    return Recommender(
        _model_without(saved.model, number), vocabularies, saved.trained_on, record, saved.items
    )


def history_prefixes(state: Mapping[str, Tensor]) -> list[str]:
    """The `X_` of each set of buffers that holds users' histories."""
    return [name.removesuffix(START) + "_" for name in state if name.endswith(START)]


def _model_without(model: Model[Any], user: int) -> Model[Any]:
    state = model.state_dict()
    erased: dict[str, Tensor] = {}
    sizes = model.sizes | {"users": model.sizes["users"] - 1}
    for prefix in history_prefixes(state):
        offsets = state[f"{prefix}start"]
        start, end = offsets[user : user + 2].tolist()
        erased |= {
            name: _cut(tensor, start, end) for name, tensor in state.items() if name.startswith(prefix)
        }
        erased[f"{prefix}start"] = torch.cat([offsets[:user], offsets[user + 1 :] - (end - start)])
        sizes |= {key: model.sizes[key] - (end - start) for key in EVENT_COUNTS if key in sizes}
    smaller = build_model(type(model), model.config, sizes)
    for name, blank in smaller.state_dict().items():
        if name not in erased:
            has_user_rows = blank.dim() and len(state[name]) == len(blank) + 1 >= model.sizes["users"]
            erased[name] = _cut(state[name], user, user + 1) if has_user_rows else state[name]
    smaller.load_state_dict(state | erased)
    return smaller


def _record_without(record: TrainingRecord, saved: Recommender, user: int) -> TrainingRecord:
    """It loses its holdout too, whose positions are those of a log with the user in it."""
    baselines = {}
    for name, weights in record.baselines.items():
        if baseline := record.baseline(name, saved.model):
            state = _model_without(baseline, user).state_dict()
            baselines[name] = {key: state[key] for key in weights}
    state = saved.model.state_dict()
    prefix = history_prefixes(state)[0]
    start, end = state[f"{prefix}start"][user : user + 2].tolist()
    items = saved.vocabularies["items"].ids[state[f"{prefix}items"][start:end].unique().numpy()]
    learned = record.learned.without_user(saved.vocabularies["users"].ids[user], items)
    return replace(record, learned=learned, baselines=baselines, holdout=None)


def _cut(tensor: Tensor, start: int, end: int) -> Tensor:
    return torch.cat([tensor[:start], tensor[end:]])
