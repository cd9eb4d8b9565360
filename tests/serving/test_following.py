"""A server follows its alias in a real MLflow store."""

import shutil
import sys
from importlib import import_module, invalidate_caches
from pathlib import Path

import pytest
import torch

import gpan
from gpan.catalog import plugins
from gpan.catalog.models import configure, model_name
from gpan.recommender.mlflow_layout import SAVED
from gpan.serving.server import follower as following
from gpan.serving.server.follower import RegistryFollower
from gpan.tracking.connection import open_client
from tests.commands import ROOT, until
from tests.servers import register, rows_of, serving, set_champion
from tests.toys import SMALL, recommender, small

QUERIES = [["3", "4"], ["nope"]]


@pytest.fixture(scope="module")
def models():
    return [recommender(small(seed=seed, model__blend=False)) for seed in (1, 2)]


def weights_of(version):
    return next(Path(version.source.removeprefix("file://"), SAVED).glob("weights-*"))


def test_a_server_follows_promotions_rollbacks_and_its_stock_file(models, tmp_path):
    for model in models:
        register("shop", model)
    weights_of(register("shop", models[0])).write_bytes(b"damaged")
    gpan.promote("shop", 1)
    (stock := tmp_path / "sold-out").write_text("5\n")

    def answer(version, exclude):
        rows = rows_of(models[version - 1], QUERIES, exclude=exclude)
        return {"version": version, "rows": rows, "unknown": {"queries": ["nope"]}}

    with serving(tmp_path / "log", "models:/shop@champion", f"--exclude=@{stock}") as server:
        assert server.recommend(QUERIES) == answer(1, ["5"])
        gpan.promote("shop", 2)
        until(lambda: server.health()["version"] == 2)
        assert server.recommend(QUERIES) == answer(2, ["5"]) != answer(1, ["5"]) | {"version": 2}
        assert server.metric("gpan_model_info") == server.metric("gpan_model_info", version="2") == 1
        assert server.metric("gpan_model_age_seconds") > 0

        set_champion("shop", 3)
        health = until(lambda: (health := server.health())["status"] == "degraded" and health)
        assert "Version 3 does not load" in health["problems"]["model"]
        assert server.metric("gpan_problem") == server.metric("gpan_problem", kind="model") == 1
        sold_out = [row["item"] for row in server.recommend(QUERIES)["rows"][:3]]
        stock.write_text("\n".join(sold_out))
        until(lambda: server.recommend(QUERIES) == answer(2, sold_out))

        set_champion("shop", 2)
        gpan.rollback("shop")
        until(
            lambda: server.health() == {"status": "ok", "version": 1, "stock": {"exclude": 3}, "problems": {}}
        )
        assert server.recommend(QUERIES) == answer(1, sold_out)
        server.process.terminate()
        assert server.process.wait(30) == 0


def test_a_restart_takes_the_last_good_model_when_the_champion_is_damaged_or_gone(models):
    register("kept", models[0])
    gpan.promote("kept", 1)
    assert RegistryFollower("models:/kept@champion").model.version == 1
    nan = recommender(small(model__blend=False))
    for weights in nan.model.parameters():
        weights.data.fill_(torch.nan)
    shutil.rmtree(Path(weights_of(register("kept", models[1]))).parent)
    nan.save(weights_of(register("kept", models[1])).parent)
    for version in (2, 3):
        set_champion("kept", version)
        follower = RegistryFollower("models:/kept@champion")
        assert (follower.model.version, f"Version {version}" in follower.errors["model"]) == (1, True)

    open_client().delete_registered_model("kept")
    follower = RegistryFollower("models:/kept@champion")
    assert follower.model.recommender.recommend(QUERIES).equals(models[0].recommend(QUERIES))
    assert "Cannot look up" in follower.errors["registry"]

    assert register("kept", models[1]).version == 1  # the same number, but another model
    gpan.promote("kept", 1)
    assert (follower.refresh(), follower.refresh(), any(follower.errors.values())) == (True, False, False)
    assert follower.model.recommender.recommend(QUERIES).equals(models[1].recommend(QUERIES))


def test_a_version_that_was_mended_is_tried_again(models, monkeypatch):
    monkeypatch.setattr(following, "LONGEST_RETRY_SECONDS", 0)
    register("mended", models[0])
    follower = RegistryFollower("models:/mended/latest")
    weights = weights_of(register("mended", models[1]))
    weights.rename(hidden := weights.with_name("hidden"))
    assert (follower.refresh(), follower.model.version) == (False, 1)
    hidden.rename(weights)
    assert (follower.refresh(), follower.model.version, follower.errors["model"]) == (True, 2, None)


@pytest.fixture
def deploy(tmp_path, monkeypatch):
    """A function that gives a user's class this code, and imports it anew as another process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(plugins, "_registered", {})
    example = (ROOT / "examples/own_model.py").read_text()

    def deployed(last_line):
        (tmp_path / "changing.py").write_text(example.replace("return pooled + ", last_line))
        sys.modules.pop("changing", None)
        invalidate_caches()
        return import_module("changing").MeanPool

    yield deployed
    sys.modules.pop("changing", None)


def test_a_version_whose_class_has_new_code_waits_for_a_restart(deploy):
    def promoted(own):
        model = recommender(configure(model_name(own), SMALL | {"model.blend": False}))
        set_champion("coded", register("coded", model).version)
        return model

    ref = "models:/coded@champion"
    old = deploy("return pooled + ")
    promoted(old)
    follower = RegistryFollower(ref)
    promoted(deploy("# A remark is no new code.\n        return pooled + "))
    plugins.register(old)  # the server has imported the old class
    assert (follower.refresh(), follower.model.version, follower.errors["model"]) == (True, 2, None)

    new = deploy("return -pooled + ")
    latest = promoted(new)
    plugins.register(old)
    assert not follower.refresh()
    for server in (follower, RegistryFollower(ref)):
        assert server.model.version == 2
        assert "Version 3 does not load: It was trained with other code" in server.errors["model"]

    plugins.register(new)
    restarted = RegistryFollower(ref)
    assert (restarted.model.version, restarted.errors["model"]) == (3, None)
    assert restarted.model.recommender.recommend(QUERIES).equals(latest.recommend(QUERIES))
    set_champion("coded", 2)
    assert restarted.refresh()
    assert "Version 2 was trained with other code" in restarted.errors["model"]
