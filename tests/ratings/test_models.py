"""One contract for every rating model."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge

from gpan.catalog.models import configure
from gpan.core.errors import InputError
from gpan.events.events import DAY
from gpan.recommender import Recommender
from gpan.tasks.demos import generated_ratings
from gpan.tasks.ratings.log import RatingLog
from gpan.training.trainer import build_model, fit
from tests.ratings.toys import MODELS, log_of, settings, table, trained, triples
from tests.toys import MODELS as CATALOG

every_model = pytest.mark.parametrize("name", MODELS)


@cache
def served(name, ranking=True):
    config = settings(name)
    model, data, _ = trained(
        config if ranking or name != "gat" else config.override({"model.ranking": False})
    )
    return Recommender(model, data.vocabularies, {}), data


@cache
def demo_rmse(name, preset=None):
    return trained(configure(name, preset=preset), RatingLog.of("demo", generated_ratings()))[2].best.metrics[
        "val/rmse"
    ]


def test_the_contract_covers_the_catalog():
    assert {name for name, kind in CATALOG.items() if kind.task.name == "ratings"} == {*MODELS, "ratings/pop"}


@pytest.mark.parametrize(
    ("name", "preset", "rival"),
    [*((name, None, "bias") for name in MODELS[:4]), ("bias", None, "mean"), ("gat", "paper", "mean")],
)
def test_it_learns_with_its_defaults(name, preset, rival):
    assert demo_rmse(name, preset) < 0.99 * demo_rmse(rival)


@every_model
def test_a_loaded_model_predicts_what_was_measured(name, tmp_path):
    recommender, data = served(name)
    recommender.save(tmp_path)
    loaded = Recommender.load(tmp_path)
    users, items, ratings = zip(*triples(data, data.test), strict=True)
    predicted = loaded.predict([user or "new" for user in users], [item or "new" for item in items])
    measured = recommender.model.evaluate(data.test).metrics
    assert np.sqrt(np.mean((predicted - ratings) ** 2)) == pytest.approx(measured["rmse"])
    assert loaded.model.evaluate(data.test).metrics == measured


@every_model
def test_it_answers_the_same_alone_as_in_a_batch(name):
    recommender, data = served(name)
    users, items = ([*data.vocabularies[side].ids[:4], "new"] for side in ("users", "items"))
    together = recommender.recommend(users, k=5)
    alone = pd.concat([recommender.recommend([user], k=5).assign(query=n) for n, user in enumerate(users)])
    pd.testing.assert_frame_equal(together, alone.reset_index(drop=True), atol=1e-5)
    singly = [recommender.predict([user], [item])[0] for user, item in zip(users, items[::-1], strict=True)]
    assert recommender.predict(users, items[::-1]) == pytest.approx(singly, abs=1e-5)


@every_model
def test_a_list_is_the_unrated_items_by_predicted_rating(name):
    recommender, data = served(name, ranking=False)
    user, items = data.vocabularies["users"].ids[3], data.vocabularies["items"].ids
    rated = {item for who, item, _ in triples(data, data.train) if who == user}
    listed = recommender.recommend([user], k=len(items))
    assert rated and set(listed["item"]) == set(items) - rated
    predicted = recommender.predict([user] * len(listed), listed["item"])
    assert predicted == pytest.approx(listed["score"].clip(1, 5).to_numpy(), abs=1e-5)


@pytest.mark.parametrize("name", MODELS[:-1])
def test_an_unknown_user_gets_well_rated_items_marked_as_a_fallback(name):
    recommender, data = served(name, ranking=False)
    ratings = pd.DataFrame(triples(data, data.train), columns=["user", "item", "rating"])
    listed = recommender.recommend(["new"], k=5)
    assert listed["fallback"].all()
    assert ratings[ratings["item"].isin(listed["item"])]["rating"].mean() > ratings["rating"].mean() + 0.3
    assert recommender.predict(["new"], ["new"]) == pytest.approx([ratings["rating"].mean()])


@every_model
def test_the_scale_changes_only_the_units(name):
    recommender, data = served(name)
    model, wide, _ = trained(
        settings(name), log_of(table().assign(rating=lambda rows: 25 * rows["rating"] - 25))
    )
    predicted = model.predictor()(wide.test.user, wide.test.item)
    assert predicted.min() >= 0 and predicted.max() <= 100
    expected = recommender.model.predictor()(data.test.user, data.test.item)
    torch.testing.assert_close(predicted / 25 + 1, expected, atol=2e-3, rtol=0)


@every_model
def test_changing_test_ratings_changes_no_prediction(name):
    recommender, data = served(name)
    frame = table()
    frame.loc[frame["time"] >= log_of(frame).test.times.min(), "rating"] = 50.0
    model, changed, _ = trained(settings(name), log_of(frame))
    assert (changed.test.rating == 50).all()
    torch.testing.assert_close(model.state_dict(), recommender.model.state_dict(), atol=0, rtol=0)
    pairs = data.test.user, data.test.item
    assert torch.equal(model.predictor()(*pairs), recommender.model.predictor()(*pairs))


@every_model
@pytest.mark.parametrize("shape", [(12, 1), (1, 12), (4, 4)])
def test_tiny_data_with_one_rating_value_trains_and_has_no_auc(name, shape):
    rows = [(f"u{user}", f"i{item}", 5.0) for user in range(shape[0]) for item in range(shape[1])]
    _, _, history = trained(settings(name), log_of(pd.DataFrame(rows, columns=["user", "item", "rating"])))
    assert (history.best.metrics["val/rmse"], history.best.metrics["val/f1"]) == (0, 1)
    assert "val/auc" not in history.best.metrics


def test_choosing_by_an_undefined_metric_is_refused():
    config = settings("bias")
    data = log_of(table().assign(rating=5.0)).split(config)
    with pytest.raises(InputError, match="val/auc is undefined"):
        list(fit(build_model(CATALOG["bias"], config, data.sizes), data, metric="val/auc"))


def test_the_cut_comes_from_validation_reaches_a_refit_and_has_a_sensible_default():
    log = RatingLog.of("demo", generated_ratings())
    model, data, history = trained(configure("bias"), log)
    chosen = model.evaluate(data.test).metrics
    assert model.cut == history.best.metrics["val/cut"]
    refit, *_ = trained(
        configure("bias", {"data.validation": 0} | model.task.refit_overrides(history.best.metrics)), log
    )
    assert refit.cut == model.cut
    plain, data, _ = trained(configure("bias", {"data.validation": 0}), log)
    assert plain.evaluate(data.test).metrics["f1"] == pytest.approx(chosen["f1"], abs=0.02)


def test_bias_is_ridge_regression():
    model, data, _ = trained(settings("bias", model__user_shrink=5, model__item_shrink=5))
    one_hot = torch.eye(model.nodes)
    design = one_hot[data.train.user] + one_hot[data.train.item + model.users]
    ridge = Ridge(5, fit_intercept=False).fit(design, model.standardize(data.train.rating))
    assert model.bias.numpy() == pytest.approx(ridge.coef_, abs=1e-3)


@pytest.mark.parametrize("rank", [3, 500])
def test_svd_is_the_best_low_rank_fit_of_the_residuals(rank):
    model, data, _ = trained(settings("svd", model__dim=rank, model__gain=1))
    matrix = torch.zeros(model.users, data.sizes["items"])
    matrix[data.train.user, data.train.item] = (
        model.standardize(data.train.rating)
        - model.bias[data.train.user]
        - model.bias[data.train.item + model.users]
    )
    u, s, vt = torch.linalg.svd(matrix, full_matrices=False)
    fitted = model.vectors[: model.users] @ model.vectors[model.users :].T
    torch.testing.assert_close(fitted, u[:, :rank] * s[:rank] @ vt[:rank], atol=1e-3, rtol=0)


def fixed_gat():
    rows = [(f"u{n % 17}", f"i{n * n % 23}", 1.0 + n * 7 % 5, n // 9 * DAY) for n in range(150)]
    config = settings("gat")
    data = log_of(pd.DataFrame(rows, columns=["user", "item", "rating", "time"]), order="random").split(
        config
    )
    model = build_model(CATALOG["gat"], config, data.sizes).eval()
    model.fit_statistics(data.train)
    for _, parameter in model.named_parameters():
        parameter.data.copy_(torch.arange(parameter.numel()).square().sin().view_as(parameter) / 5)
    return Recommender(model, data.vocabularies, {}), data.report.fingerprint


def test_the_same_ratings_and_weights_keep_their_meaning():
    """Saved models rebuild their inputs from the ratings. If these figures move, old folders go wrong."""
    recommender, fingerprint = fixed_gat()
    assert fingerprint == "bd985ccd0cda4662"
    assert recommender.predict(["u0", "u5", "u9"], ["i1", "i13", "i4"]) == pytest.approx(
        [3.3563, 3.3282, 3.0405], abs=1e-3
    )
