"""A model with further networks under its ranker trains, updates, saves and answers as any other."""

import json

import pytest
import torch

import gpan
from gpan.catalog.data import load
from gpan.catalog.models import configure, with_members
from gpan.recommender.erasure import without_user
from gpan.training.trainer import fit
from tests.logs import day, days
from tests.topn.toys import purchases
from tests.toys import SMALL, new_model

QUICK = SMALL | {"train.epochs": 1, "train.batch_size": 512}
GRU = {"model": "gru4rec", "model.blend": True, "seed": 1} | QUICK
GRAPH = {"model": "gat", "task": "topn", "model.dim": 8, "train.epochs": 1, "train.passes": 1}


def fitted(config, data):
    model = new_model(config, data)
    list(fit(model, data))
    return model


@pytest.mark.parametrize(("name", "member"), [("gpan", GRU), ("topn/gpan", GRAPH)])
def test_members_trained_inside_a_model_are_those_trained_apart(name, member):
    alone = [configure(name, QUICK | {"data.validation": 0}), configure(member["model"], member)]
    config = with_members(alone[0], alone[1:])
    assert configure(name, config.flat()) == config
    data = load(day(0) if name == "gpan" else purchases(), config).split(config)
    joined = new_model(config, data).eval()
    joined.take_networks([fitted(own, data).state_dict() for own in alone])
    with torch.no_grad():
        joined.fit_ranker(data.train)
    whole = fitted(config, data)
    torch.testing.assert_close(whole.state_dict(), joined.state_dict())
    assert whole.ranker.value.slope("network.log_probability_1") != 0
    assert (whole.members[0].counts.value, whole.members[0].ranker.value) == (None, None)


def test_it_is_updated_saved_explained_and_retrained_with_its_members():
    settings = QUICK | {"members": json.dumps([GRU])}
    result = gpan.train("gpan", days(2), overrides=settings, cpus=1)
    saved = gpan.load(result.model)
    assert result.update["shipped"] != "nothing"
    assert [member.config.name for member in saved.model.members] == ["gru4rec"]
    query = [saved.vocabularies["items"].ids[:3].tolist()]
    answer = saved.recommend(query, explain=True)
    assert answer["reason"].notna().all()
    other = gpan.load(result.model)
    other.model.members[0].items.weight.neg_()
    assert other.recommend(query)["score"].tolist() != answer["score"].tolist()
    gpan.retrain("pair", days(2), model="gpan", overrides=settings, cpus=1)
    later = gpan.retrain("pair", days(3), cpus=1)
    members = gpan.load(f"models:/pair/{later.version}").model.members
    assert [member.config.seed for member in members] == [1]


def test_a_forgotten_user_leaves_the_members_too(tmp_path):
    settings = QUICK | {"members": json.dumps([GRAPH])}
    saved = gpan.load(gpan.train("gpan", purchases(), task="topn", overrides=settings, cpus=1).model)
    gone, *others = saved.vocabularies["users"].ids
    without_user(saved, gone).save(tmp_path)
    erased = gpan.load(tmp_path)
    assert torch.equal(erased.model.members[0].history_items, erased.model.history_items)
    assert len(erased.model.history_items) < len(saved.model.history_items)
    assert len(erased.recommend(others[:2], 5)) == 10


@pytest.mark.parametrize(
    ("name", "members", "message"),
    [
        ("itemknn", [GRU], "has no ranker"),
        ("gpan", [{"model": "pop"}], "both need a ranker"),
        ("gpan", [GRU | {"model.blend": False}], "both need a ranker"),
        ("gpan", [GRAPH], "not a model for sessions"),
        ("gpan", ["gru4rec"], "JSON list of settings"),
    ],
)
def test_what_cannot_be_combined_is_refused(name, members, message):
    with pytest.raises(gpan.InputError, match=message):
        gpan.train(name, day(0), overrides={"members": json.dumps(members)}, cpus=1)
