"""What every model must do. A model that joins the catalog is tested here without being named."""

import math

import pytest
import torch

from examples.own_model import MeanPool
from gpan.catalog.data import load
from gpan.catalog.models import configure, in_task, model_class, model_name
from gpan.catalog.names import CLASSES, MODELS
from gpan.core.distributed_context import SINGLE_PROCESS
from gpan.recommender import Recommender
from gpan.tasks.demos import generated_ratings
from gpan.tasks.ratings.log import RatingLog
from gpan.tasks.sessions.evaluation import rank_targets
from gpan.testing import ModelContract
from gpan.workflows.tune.space import read_space
from tests.topn.toys import config_of, groceries, purchases
from tests.toys import loss_of, new_model, toy_log, walks

NAMES = list(CLASSES)
SESSION_MODELS = list(MODELS["sessions"])
NEURAL = [name for name in SESSION_MODELS if "train.negatives" in configure(name).flat()]
EXAMPLES = [(s[:i], s[i]) for s in walks(40, seed=1) for i in range(1, len(s))]
QUICK = {"model.dim": 16, "train.batch_size": 128, "train.lr": 0.02, "train.negatives": 50}


def contract(name):
    task, keys = model_class(name).task.name, configure(name).flat()
    if task == "topn":
        config = config_of(name)
        log, quick = load(groceries() if name == "personal" else purchases(), config), config.flat()
    else:
        log = (
            toy_log(1200)
            if task == "sessions"
            else RatingLog.of("generated", generated_ratings(3000, 150, 60))
        )
        quick = {key: value for key, value in QUICK.items() if task == "sessions" and key in keys}
    return type(
        name, (ModelContract,), {"model": name, "overrides": quick, "log": classmethod(lambda _: log)}
    )


CONTRACTS = {name: contract(name) for name in NAMES}
globals().update({f"Test_{name}": tests for name, tests in CONTRACTS.items()})


class TestTheExample(ModelContract):
    model = MeanPool


def test_the_contract_fails_a_model_with_an_unused_parameter():
    class Wasteful(MeanPool):
        def __init__(self, config, sizes):
            super().__init__(config, sizes)
            self.spare = torch.nn.Linear(2, 2)

    with pytest.raises(AssertionError):
        contract(model_name(Wasteful))().test_a_step_uses_every_parameter()


@pytest.mark.parametrize("name", [name for name in NAMES if configure(name).name not in ("pop", "mean")])
def test_it_learns(name):
    task = model_class(name).task
    trivial = in_task(task.baselines[0], task.name)
    ours, trivial = (
        model.evaluate(data.test).metrics for model, data in (CONTRACTS[n].fitted() for n in (name, trivial))
    )
    if task.name == "topn":
        assert ours["recall_at_20"] > 0.6 > 0.3 > trivial["recall_at_20"]
    elif name not in SESSION_MODELS:
        assert ours["rmse"] < 0.95 * trivial["rmse"]
    elif name == "recent":
        assert ours["repeated_hit_at_20"] == 1 > trivial["repeated_hit_at_20"]
    else:
        assert ours["new_hit_at_20"] > 0.8 > 0.2 > trivial["new_hit_at_20"]


@pytest.mark.parametrize("name", SESSION_MODELS)
def test_an_odd_session_gets_the_same_list_alone_as_in_a_batch(name):
    model, data = CONTRACTS[name].fitted()
    loaded = Recommender(model, data.vocabularies, {})
    asked = [*(prefix for prefix, _ in EXAMPLES[:30]), ["unknown"], [], ["5", "unknown", "6"] * 40]
    together = loaded.recommend(asked, k=5)
    for number, query in enumerate(asked):
        alone, among = loaded.recommend([query], k=5), together[together["query"] == number]
        assert alone["item"].tolist() == among["item"].tolist()


@pytest.mark.parametrize("name", SESSION_MODELS)
def test_what_is_served_is_what_was_measured(name):
    model, data = CONTRACTS[name].fitted()
    answer = Recommender(model, data.vocabularies, {}).recommend([prefix for prefix, _ in EXAMPLES])
    place = {(row.query, row.item): row.rank for row in answer.itertuples()}
    ranks = [place.get((query, target), math.inf) for query, (_, target) in enumerate(EXAMPLES)]
    assert ranks == rank_targets(model, data.test, SINGLE_PROCESS).ranks.tolist()


@pytest.mark.parametrize("name", NEURAL)
@pytest.mark.parametrize("negatives", [0, 20])
def test_a_step_in_bf16_follows_fp32_and_uses_every_parameter(name, negatives):
    config = configure(name, {"model.dim": 16, "train.negatives": negatives})
    data = toy_log().split(config)
    model, losses = new_model(config, data), []
    model.fit_statistics(data.train)
    for low in (False, True):
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16, enabled=low):
            losses.append(loss_of(model, data.train, torch.arange(50)))
    assert losses[1].item() == pytest.approx(losses[0].item(), rel=0.01)
    losses[1].backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)


def test_every_model_with_settings_has_a_search_space():
    settings = {name: configure(name).flat().keys() - {"model.repeat_unknown"} for name in NAMES}
    tunable = [name for name, keys in settings.items() if any(key.startswith("model.") for key in keys)]
    assert set(NAMES) - set(tunable) == {"pop", "recent", "mean", "ratings/pop"}
    assert all(read_space(None, configure(name)) for name in tunable)
