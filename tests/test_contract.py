"""What every model must do. A model that joins the catalog is tested here without being named."""

import math
from functools import cache

import numpy as np
import pytest
import torch

from gpan.catalog.models import MODELS, configure
from gpan.core.contracts import Step
from gpan.core.group import Group
from gpan.ops.search.space import default_file
from gpan.ratings.data import RatingLog
from gpan.ratings.demo import generated
from gpan.recommender import Recommender
from tests.toys import new_model, toy_log, trained, walks

TRIVIAL = {"sessions": "pop", "ratings": "mean"}
SESSION_MODELS = [name for name, kind in MODELS.items() if kind.task.name == "sessions"]
EXAMPLES = [(s[:i], s[i]) for s in walks(40, seed=1) for i in range(1, len(s))]


@cache
def fitted(name):
    if name not in SESSION_MODELS:
        return trained(configure(name), RatingLog.of("generated", generated(3000, 150, 60)))[:2]
    quick = {"model.dim": 16, "train.batch_size": 128, "train.lr": 0.02, "train.negatives": 50}
    keys = MODELS[name].defaults.flat()
    return trained(configure(name, {k: v for k, v in quick.items() if k in keys}), toy_log(1200))[:2]


def queries(name):
    if name in SESSION_MODELS:
        return [*(prefix for prefix, _ in EXAMPLES[:30]), ["unknown"], [], ["5", "unknown", "6"] * 40]
    return [*fitted(name)[1].vocabularies["users"].ids[:30], "unknown"]


@pytest.mark.parametrize("name", [name for name in MODELS if name not in TRIVIAL.values()])
def test_it_learns(name):
    ours, trivial = (
        model.evaluate(data.test, Group())
        for model, data in map(fitted, (name, TRIVIAL[MODELS[name].task.name]))
    )
    if name not in SESSION_MODELS:
        assert ours["rmse"] < 0.95 * trivial["rmse"]
    elif name == "recent":
        assert ours["repeated_hit_at_20"] == 1 > trivial["repeated_hit_at_20"]
    else:
        assert ours["new_hit_at_20"] > 0.8 > 0.2 > trivial["new_hit_at_20"]


@pytest.mark.parametrize("name", MODELS)
def test_it_saves_and_loads_and_answers_the_same_alone_as_in_a_batch(name, tmp_path):
    model, data = fitted(name)
    before = Recommender(model, data.vocabularies, {})
    before.save(tmp_path)
    loaded, asked = Recommender.load(tmp_path), queries(name)
    together = loaded.recommend(asked, k=5)
    assert together.equals(before.recommend(asked, k=5))
    for number, query in enumerate(asked):
        alone, among = loaded.recommend([query], k=5), together[together["query"] == number]
        assert alone["item"].tolist() == among["item"].tolist()
        assert alone["score"].tolist() == pytest.approx(among["score"].tolist(), abs=1e-4)


@pytest.mark.parametrize("name", SESSION_MODELS)
def test_what_is_served_is_what_was_measured(name):
    model, data = fitted(name)
    answer = Recommender(model, data.vocabularies, {}).recommend([prefix for prefix, _ in EXAMPLES])
    place = {(row.query, row.item): row.rank for row in answer.itertuples()}
    ranks = [place.get((query, target), math.inf) for query, (_, target) in enumerate(EXAMPLES)]
    assert ranks == model.rank(data.test, Group()).ranks.tolist()


@pytest.mark.parametrize("name", MODELS)
def test_its_outcomes_add_up_to_its_metrics(name):
    model, data = fitted(name)
    metrics, outcomes = model.examine(data.test)
    assert metrics == model.evaluate(data.test, Group())
    assert len(outcomes) == 2
    assert {key: own.metric for key, own in outcomes.items()} == pytest.approx(
        {k: metrics[k] for k in outcomes}
    )


@pytest.mark.parametrize(
    "name", [n for n in SESSION_MODELS if "train.negatives" in MODELS[n].defaults.flat()]
)
@pytest.mark.parametrize("negatives", [0, 20])
def test_a_step_in_bf16_follows_fp32_and_uses_every_parameter(name, negatives):
    config = configure(name, {"model.dim": 16, "train.negatives": negatives})
    data = toy_log().split(config)
    model, losses = new_model(config, data), []
    for low in (False, True):
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16, enabled=low):
            losses.append(model(data.train, Step(torch.arange(50), slice(None), np.random.default_rng(0))))
    assert losses[1].item() == pytest.approx(losses[0].item(), rel=0.01)
    losses[1].backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)


def test_every_model_with_settings_has_a_search_space():
    settings = {name: kind.defaults.flat().keys() - {"model.repeat_unknown"} for name, kind in MODELS.items()}
    tunable = [name for name, keys in settings.items() if any(key.startswith("model.") for key in keys)]
    assert set(MODELS) - set(tunable) == {"pop", "recent", "mean"}
    assert all(default_file(name).is_file() for name in tunable)
